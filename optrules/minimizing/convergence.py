"""How a method that runs for a while says where it is, and that it did not get there."""

import sys
import time


class ConvergenceWarning(UserWarning):
    """A fit or a solver ended with a result that may be wrong. The message says what to try."""


class Progress:
    """One line on stderr, which appears only once a run has taken a few seconds."""

    def __init__(self, shown: bool) -> None:
        self._due = time.monotonic() + 2 if shown else float("inf")
        self._shown, self._started = shown, False

    def show(self, text: str, at_once: bool = False) -> None:
        if time.monotonic() >= self._due or (at_once and self._shown):
            print(f"\r{text:<79}", end="", file=sys.stderr, flush=True)
            self._due, self._started = time.monotonic() + 0.25, True

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._started:
            print(file=sys.stderr)


def is_interrupt(error: BaseException | None) -> bool:
    """Numba mode reports Ctrl-C as a `SystemError` that it caused."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or is_interrupt(error.__cause__)
    )
