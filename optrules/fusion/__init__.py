"""Swaps a step's plain graph for Ops that run its plan."""

from optrules.fusion import rewrites as rewrites
