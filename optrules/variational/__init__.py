"""Variational inference for PyMC models. It imports without PyMC."""

from optrules.variational.fitting import fit as fit
