"""Compiles kernels at startup."""

import importlib
import pkgutil
from contextlib import suppress

from feedline_server.kernels.jit import count_cache_misses

#: The packages that have kernels in modules that are imported on first use.
_LAZY_PACKAGES = ("fs", "formats", "operators", "vision", "columnar")


def precompile_kernels() -> None:
    """If this startup had to compile, imports the remaining modules, so that no dataset waits for the compiler."""
    if not count_cache_misses():
        return
    for name in _LAZY_PACKAGES:
        package = importlib.import_module(f"feedline_server.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.", onerror=lambda _: None):
            with suppress(ImportError):  # It needs an extra that is not installed.
                importlib.import_module(module.name)
