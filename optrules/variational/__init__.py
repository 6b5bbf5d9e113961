"""Variational inference for PyMC models. It imports without PyMC."""
