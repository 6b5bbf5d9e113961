"""The CPU back end: a plan's kernels compiled by Numba, and a threaded driver that runs them."""
