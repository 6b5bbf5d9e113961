"""`Tensor`. PyTensor does not annotate its operators, so tensor.pyi describes them to mypy."""

from pytensor.tensor.variable import TensorVariable

Tensor = TensorVariable
