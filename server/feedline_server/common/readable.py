"""Converts column values to human-readable JSON values."""

import math
import sys
from typing import Any

import numpy as np

from feedline._wire.values import Ragged, Sparse
from feedline.schema import format_shape

_MAX_CELLS = 128
_MAX_CHARACTERS = 256


def to_readable_json(value: Any, max_cells: int = _MAX_CELLS, max_characters: int = _MAX_CHARACTERS) -> Any:
    """Returns `value` with about `max_cells` scalars at most, and with strings truncated to `max_characters`."""
    if isinstance(value, Sparse):
        cell_limit = max(max_cells, _MAX_CELLS)
        return {field: to_readable_json(part, cell_limit, max_characters) for field, part in value._asdict().items()}
    if isinstance(value, np.ndarray | Ragged | tuple):
        # A nested value that does not fit shows a few of its rows, and a part of each.
        is_oversized = _count_cells(value) > max_cells and _count_cells(value[:1]) > 1
        count = min(len(value), max(math.isqrt(max_cells) // 2, 1) if is_oversized else max_cells)
        item_cells = max(max_cells // count, 4) if is_oversized else max_cells
        items = [to_readable_json(value[index], item_cells, max_characters) for index in range(count)]
        return items + [_format_remainder(len(value) - count)] * (count < len(value))
    if isinstance(value, str | bytes):
        prefix = value[:max_characters]
        text = prefix if isinstance(prefix, str) else repr(prefix)
        return text + _format_remainder(len(value) - len(prefix)) if len(prefix) < len(value) else text
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer):
        return int(value) if abs(int(value)) <= 2**53 else str(value)
    if value is None:
        return None
    # Converted via str, so that a float32 shows as 0.1 and not as 0.10000000149.
    return str(value) if np.iscomplexobj(value) or not np.isfinite(value) else float(str(value))


def to_full_json(value: Any) -> Any:
    """Returns `value` without truncation."""
    return to_readable_json(value, sys.maxsize, sys.maxsize)


def to_summary_json(value: Any) -> Any:
    """Returns a large numeric tensor as "uint8[8,128,128,3] min 0, max 255", and other values truncated."""
    values, shape = value, list[int | None]()
    while isinstance(values, Ragged):
        shape.append(None if shape else len(values))
        values = values.values
    if not isinstance(values, np.ndarray) or values.dtype == object or values.size <= _MAX_CELLS:
        return to_readable_json(value)
    shape += [None, *values.shape[1:]] if shape else values.shape
    text = f"{'ragged ' * isinstance(value, Ragged)}{values.dtype.name}{format_shape(shape)}"
    if np.iscomplexobj(values):
        return text
    is_nan = np.isnan(values)
    numbers = values[~is_nan]
    statistics = [f"min {numbers.min()!s}", f"max {numbers.max()!s}"] if numbers.size else []
    if nan_count := np.count_nonzero(is_nan):
        statistics.append(f"{nan_count:,} NaN")
    return f"{text} {', '.join(statistics)}"


def _count_cells(value: Any) -> int:
    return _count_cells(value.values) if isinstance(value, Ragged) else int(np.size(value))


def _format_remainder(count: int) -> str:
    return f"... ({count} more)"
