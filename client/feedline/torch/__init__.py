"""Feedline datasets for PyTorch."""

from feedline.torch.feed import Feed
from feedline.torch.tensors import to_torch

__all__ = ["Feed", "to_torch"]
