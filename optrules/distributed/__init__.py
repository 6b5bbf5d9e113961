"""Training on several processes at once, over MPI. It imports without mpi4py."""

from typing import TYPE_CHECKING

from optrules.distributed import wrappers
from optrules.ranks.agreement import end_job_on_error

if TYPE_CHECKING:
    from optrules.distributed.wrappers import data_parallel, local_sgd

__all__ = ["data_parallel", "local_sgd"]


def __getattr__(name: str) -> object:
    """A script that imports a wrapper will wait for its ranks, and one may fail before that."""
    if name not in __all__:
        raise AttributeError(f"module 'optrules.distributed' has no attribute {name!r}")
    end_job_on_error()
    return getattr(wrappers, name)
