"""Summing over MPI ranks, and keeping the ranks together."""
