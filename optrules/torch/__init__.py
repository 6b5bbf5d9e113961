"""Any rule as a `torch.optim.Optimizer`. Importing this imports torch."""

from optrules.torch.optimizer import Optimizer

__all__ = ["Optimizer"]
