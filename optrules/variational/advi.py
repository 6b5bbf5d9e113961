"""Pickles from an earlier release look for `advi` here."""

from optrules.advi import advi as advi
