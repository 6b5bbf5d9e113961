"""Notices whether a rule reads `p.name`. If it does, no tensor can stand for another."""

import sys

from pytensor.tensor.variable import TensorVariable

from optrules.graph import Tensor


class _Watched(TensorVariable):
    @property
    def name(self) -> str:
        caller = sys._getframe(1)
        by_pytensor = caller.f_globals["__name__"].startswith("pytensor.")
        if not by_pytensor or caller.f_code.co_name in ("__str__", "__repr__"):
            self.__dict__["name_was_read"] = True
        return self.__dict__["name"]

    @name.setter
    def name(self, value: str) -> None:
        self.__dict__["name"] = value


def watch_name(tensor: Tensor, name: str) -> None:
    tensor.__class__, tensor.name = _Watched, name


def stop_watching(tensor: Tensor) -> bool:
    """Returns whether the name was read."""
    tensor.__class__ = TensorVariable
    return tensor.__dict__.pop("name_was_read", False)
