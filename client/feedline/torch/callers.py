"""Finds the training framework that is calling a Feed without an adapter.

Lightning, Accelerate and the Hugging Face Trainer read ahead, shard or skip without notifying the dataset. Only the
call stack reveals that. The adapters in `feedline.hf` need none of this, because they count the trained batches.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any


def find_frames(module_suffix: str) -> Iterator[FrameType]:
    """The frames on this thread's stack whose module name ends in `module_suffix`, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).endswith(module_suffix):
            yield frame


def has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except TypeError:
        return False
