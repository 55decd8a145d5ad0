"""The key and the fallback directory of the on-disk cache of compiled kernels."""

import hashlib
import inspect
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from numba import types

#: Their functions are identified by name. Numba discards its cache when its own version changes.
_COMPILER_PACKAGES = ("numba", "llvmlite", "numpy")


def compute_kernel_digest(function: Callable[..., Any], target: str) -> str:
    """Hashes the bytecode of `function`, and every helper, intrinsic and constant that it refers to, recursively.

    `target` describes the CPU that the kernel is compiled for.
    It reads the loaded objects and no source file, because an upgrade can replace the files under a running server.
    """
    digest = hashlib.sha256(target.encode())
    for token in _serialize_value(function, (), set()):
        digest.update(f"{len(token)}:{token}".encode())
    return digest.hexdigest()[:32]


def _serialize_value(value: Any, attribute_names: tuple[str, ...], visited: set[FunctionType]) -> Iterator[str]:
    """`attribute_names` are the names that the referring function may look up in `value`, if that is a namespace."""
    if isinstance(value, np.ndarray):
        yield f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, tuple):
        yield f"tuple of {len(value)}"
        for item in value:
            yield from _serialize_value(item, attribute_names, visited)
    elif isinstance(value, CodeType):
        yield repr((value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames))
        yield from _serialize_value(value.co_consts, (), visited)
    elif isinstance(value, types.ExternalFunction):
        yield f"{value.symbol} {value.sig}"
    elif inspect.ismodule(value) or inspect.isclass(value):
        yield value.__name__
        if not _is_from_compiler(value):
            members = tuple(vars(value)[name] for name in attribute_names if name in vars(value))
            yield from _serialize_value(members, (), visited)
    elif isinstance(function := inspect.unwrap(value), FunctionType):
        yield f"{function.__module__}.{function.__qualname__} {getattr(value, 'targetoptions', '')}"
        if function not in visited and not _is_from_compiler(function):
            visited.add(function)
            names = _get_referenced_names(function.__code__)
            global_values = tuple(function.__globals__[name] for name in names if name in function.__globals__)
            closure_values = tuple(cell.cell_contents for cell in function.__closure__ or ())
            parts = function.__code__, function.__defaults__, global_values, closure_values
            yield from _serialize_value(parts, names, visited)
    else:
        yield repr(value)


def _is_from_compiler(definition: Any) -> bool:
    module_name = definition.__name__ if inspect.ismodule(definition) else definition.__module__
    return module_name.partition(".")[0] in _COMPILER_PACKAGES


def _get_referenced_names(code: CodeType) -> tuple[str, ...]:
    nested_names = (_get_referenced_names(value) for value in code.co_consts if isinstance(value, CodeType))
    return sum(nested_names, code.co_names)


@cache
def find_private_directory() -> Path | None:
    """A writable directory that no other user can modify: loading a cached kernel executes the file's contents."""
    get_parents: tuple[Callable[[], str | Path], ...] = (
        lambda: os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache",
        tempfile.gettempdir,
    )
    for get_parent in get_parents:
        with suppress(OSError, RuntimeError):  # Path.home() raises RuntimeError for a user without a home.
            directory = Path(get_parent()).resolve() / f"feedline-kernels-{os.geteuid()}"
            directory.parent.mkdir(0o700, exist_ok=True)
            directory.mkdir(0o700, exist_ok=True)
            if _is_private(directory) and os.access(directory, os.W_OK):
                return directory
    return None


def _is_private(directory: Path) -> bool:
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        return False
    trusted_uids = os.geteuid(), os.stat("/").st_uid  # In a user namespace, root's files have another uid than 0.
    return all(
        parent.st_uid in trusted_uids and (parent.st_mode & stat.S_ISVTX or not parent.st_mode & 0o022)
        for parent in map(os.stat, directory.parents)
    )
