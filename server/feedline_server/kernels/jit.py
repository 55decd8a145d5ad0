"""The `kernel` and `inline` decorators, and the parameter types of kernels.

A kernel is compiled from its annotations when its module is imported (or loaded from the on-disk cache), so no stream
waits for the compiler. Kernels check array bounds and release the GIL.
"""

import inspect
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from feedline_server.kernels.numba_compat import enable_disk_cache, jit_without_allocator

# Arrays are one-dimensional and contiguous. A kernel may write only to the Out types.
type Int64Array = NDArray[np.int64]
type UInt64Array = NDArray[np.uint64]
type ByteArray = NDArray[np.uint8]
type OutInt64Array = Int64Array
type OutUInt64Array = UInt64Array
type OutByteArray = ByteArray
type UInt64 = Any

_NUMBA_TYPES: dict[object, Any] = {
    int: types.int64,
    float: types.float64,
    bool: types.boolean,
    UInt64: types.uint64,
    Int64Array: types.Array(types.int64, 1, "C", readonly=True),
    UInt64Array: types.Array(types.uint64, 1, "C", readonly=True),
    ByteArray: types.Array(types.uint8, 1, "C", readonly=True),
    OutInt64Array: types.Array(types.int64, 1, "C"),
    OutUInt64Array: types.Array(types.uint64, 1, "C"),
    OutByteArray: types.Array(types.uint8, 1, "C"),
}
_dispatchers: list[Any] = []


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compiles a function whose parameters are annotated with int, float, bool or this module's type aliases."""
    parameters = inspect.signature(function).parameters.values()
    dispatcher = numba.njit(nogil=True, boundscheck=True)(function)
    enable_disk_cache(dispatcher)
    dispatcher.compile(tuple(_NUMBA_TYPES[parameter.annotation] for parameter in parameters))
    dispatcher.disable_compile()
    _dispatchers.append(dispatcher)
    return cast(F, dispatcher)


def inline[F: Callable[..., Any]](function: F) -> F:
    """Marks a helper that is compiled into each kernel that calls it. It cannot allocate arrays."""
    return cast(F, jit_without_allocator(function, forceinline=True, boundscheck=True))


def count_cache_misses() -> int:
    """Returns the number of kernels that this process had to compile because they were not in the on-disk cache."""
    return sum(len(dispatcher.stats.cache_misses) for dispatcher in _dispatchers)
