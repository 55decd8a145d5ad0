"""Every use of Numba's private APIs. Check this module before raising Numba's upper version bound.

It replaces Numba's own on-disk cache, which is keyed on the kernel's source file alone, and so would keep the stale
machine code of a helper or constant from another module. That cache also fails if no directory is writable.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numba
from numba.core import caching, cgutils, config
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from feedline_server.kernels.cache import compute_kernel_digest, find_private_directory
from feedline_server.kernels.portable import select_portable_target

if select_portable_target():
    config.reload_config()


def jit_without_allocator(function: Callable[..., Any], **options: bool) -> Any:
    """Like `numba.njit`, but without the runtime that allocates arrays and counts their references."""
    return numba.njit(_nrt=False, **options)(function)


def enable_disk_cache(dispatcher: Any) -> None:
    """Makes `dispatcher` load and save its machine code. Does nothing if no cache directory is usable."""
    with suppress(RuntimeError):  # No locator accepted the function.
        dispatcher._cache = _KernelCache(dispatcher)


def has_cpu_feature(context: Any, feature: str) -> bool:
    """Whether an intrinsic's `context` generates code for a CPU with the LLVM `feature`, such as "crc32"."""
    _triple, _cpu_name, features = context.codegen().magic_tuple()
    return f"+{feature}" in features.split(",")


def emit_call(context: Any, builder: Any, function: Callable[..., Any], signature: Any, arguments: Any) -> Any:
    """In an intrinsic, compiles the Python `function` and emits a call to it."""
    return context.compile_internal(builder, function, signature, arguments)


def emit_loop(builder: Any, count: Any) -> Any:
    """In an intrinsic, returns a context manager that emits a loop. Its value's `index` runs from 0 to `count`."""
    return cgutils.for_range(builder, count)


def emit_stack_variable(builder: Any, llvm_type: Any) -> Any:
    """In an intrinsic, returns a pointer to a stack variable that is allocated once per call, even inside a loop."""
    return cgutils.alloca_once(builder, llvm_type)


class _PrivateLocator(caching.UserWideCacheLocator):  # type: ignore[misc]
    def get_cache_path(self) -> str:
        if (directory := find_private_directory()) is None:
            raise PermissionError("no private cache directory is writable")
        return str(directory / self.get_suitable_cache_subpath(self._py_file))


class _PortableLocator(caching.InTreeCacheLocator):  # type: ignore[misc]
    """Its directory may be read-only."""

    def get_cache_path(self) -> str:
        return select_portable_target() or ""

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> Self | None:
        return cls(py_func, py_file) if select_portable_target() else None


class _CacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_PortableLocator, caching.UserProvidedCacheLocator, caching.InTreeCacheLocator, _PrivateLocator)

    def __init__(self, function: Callable[..., Any], digest: str) -> None:
        self._digest = digest
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        # The digest is in the file name, not in the index, so that processes of two versions, or on two CPU types,
        # never write the same file.
        return f"{super().get_filename_base(fullname, abiflags)}.{self._digest}"


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    def __init__(self, dispatcher: Any) -> None:
        target = repr(cpu_target.target_context.codegen().magic_tuple())
        self._impl_class = partial(_CacheImpl, digest=compute_kernel_digest(dispatcher, target))
        super().__init__(dispatcher.py_func)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base class imports the whole compiler, and SciPy, before it loads anything: a third of the start-up time.
        rtsys.initialize(context)
        with suppress(OSError):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(OSError):  # For example, the disk is full.
            super().save_overload(signature, compile_result)
