"""The CUDA back end: kernels, launch tables and driver calls."""
