"""Finalizers that run no bytecode.

Python discards an exception that is raised in a finalizer. So a Ctrl-C whose handler runs inside `weakref.finalize`
is lost, and so is the cleanup.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

_references: dict[object, weakref.ref[Any]] = {}


def finalize_atomically(target: object, function: Callable[..., object], *arguments: object) -> None:
    """Calls `function(*arguments)` when `target` is collected. `function` must be implemented in C."""
    key = object()
    lazy_calls = zip(map(_references.pop, [key]), itertools.starmap(function, [arguments]), strict=True)
    # The callback's argument, the dead reference, becomes the unused default of next().
    _references[key] = weakref.ref(target, functools.partial(next, lazy_calls))
