"""Training on several processes at once, over MPI. It imports without mpi4py."""

from optrules.distributed.wrappers import data_parallel, local_sgd

__all__ = ["data_parallel", "local_sgd"]
