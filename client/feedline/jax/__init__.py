"""Feedline datasets for JAX."""

from feedline.jax.feed import Feed

__all__ = ["Feed"]
