"""Adapters for Hugging Face: `Trainer` and `TrainerMixin` for transformers and TRL, and `prepare` for Accelerate."""

import importlib
from typing import TYPE_CHECKING, Any

from feedline.hf.checkpoints import find_last_checkpoint
from feedline.hf.prepared_feed import PreparedFeed, prepare

if TYPE_CHECKING:
    from feedline.hf.trainer import Trainer, TrainerMixin

__all__ = ["PreparedFeed", "Trainer", "TrainerMixin", "find_last_checkpoint", "prepare"]


def __getattr__(name: str) -> Any:
    """Imports transformers on first use, because `prepare` does not need it."""
    if name in ("Trainer", "TrainerMixin"):
        return getattr(importlib.import_module("feedline.hf.trainer"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
