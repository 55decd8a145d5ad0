"""Lazy imports of modules that only one of the two environments, Feedline's or the peers', can import."""

import importlib
import sys
from typing import Any

from harness import BENCHMARK_DIRECTORY


class LazyModule:
    """Imports a module on the first access to one of its attributes."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


sys.path.append(str(BENCHMARK_DIRECTORY.parent / "tests"))

fl, tf, ray_data = LazyModule("feedline"), LazyModule("tensorflow"), LazyModule("ray.data")
#: The tests' writers of TFRecord, tar and Megatron files.
writers = LazyModule("support.writers")
bigtable_support = LazyModule("support.bigtable")
