"""Numba kernels on raw arrays, and the decorators that compile them."""
