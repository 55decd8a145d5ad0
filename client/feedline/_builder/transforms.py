"""Operators that compute, rename and regroup columns."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedline._builder.graph import Graph, flatten_column_names
from feedline._builder.labels import IGNORE_INDEX, is_label_name
from feedline.errors import InvalidArgumentError

#: The padding value: one for every column whose shape varies, or a value by column name.
type Pad = float | str | Mapping[str, float | str] | None
#: The length to pad lists to: one for all columns, or a length by column name.
type PadTo = int | Mapping[str, int] | None


class TransformMethods(Graph):
    def map(self, columns: Mapping[str, str]) -> Self:
        """Adds or replaces columns, each with an expression over the input columns: `{"y": "(x - 3.5) / 2"}`."""
        if not isinstance(columns, Mapping) or not all(isinstance(expression, str) for expression in columns.values()):
            raise InvalidArgumentError(
                "map takes a dict of expressions as strings, such as {'y': 'x * 2'}; to run a function, use apply"
            )
        return self._add_node("map", columns=dict(columns))

    def filter(self, expression: str) -> Self:
        """Keeps the elements for which `expression` is true: `"len(tokens) > 16 and lang == 'en'"`."""
        if not isinstance(expression, str):
            raise InvalidArgumentError("filter takes an expression as a string, such as 'x > 0'")
        return self._add_node("filter", expression=expression)

    def rename(self, columns: Mapping[str, str]) -> Self:
        """Renames columns: `{"old": "new"}`."""
        return self._add_node("rename", columns=columns)

    def enumerate(self, column: str = "index", *, start: int = 0) -> Self:
        """Adds the int64 column `column` with each element's index, counted from `start` in each epoch."""
        return self._add_node("enumerate", column=column, start=start)

    def batch(
        self,
        size: int,
        *,
        drop_remainder: bool = False,
        pad: Pad = None,
        pad_to: PadTo = None,
        padding_free: bool = False,
    ) -> Self:
        """Stacks consecutive elements along a new first dimension.

        Args:
            size: The number of elements in a batch.
            drop_remainder: Whether to drop a partial last batch.
            pad: The padding value for every column whose shape varies, or a value by column name. A padded column is
                dense, and its original sizes are in NAME_length or NAME_shape. Without padding, lists become `Ragged`.
            pad_to: The length to pad lists to, or a length by column name (default: the longest in the batch).
            padding_free: Whether to concatenate the documents of packs, or token lists, into one row without padding,
                with the columns that Hugging Face models take: `input_ids`, `labels`, `position_ids` and others.
        """
        return self._add_node(
            "batch",
            size=size,
            drop_remainder=drop_remainder,
            pad=build_pad_fields(pad, pad_to),
            padding_free=padding_free,
        )

    def unbatch(self, *columns: str | Sequence[str]) -> Self:
        """Splits elements along the first dimension of `columns` (all by default), repeating the others."""
        return self._add_node("unbatch", columns=flatten_column_names(columns))

    def to_sparse(self, column: str, size: int, *, values: str | None = None, output: str | None = None) -> Self:
        """Converts a column of indices to a sparse vector.

        Args:
            column: An integer or a list of integers in each element, from 0 to `size` - 1.
            size: The length of the vector.
            values: A column with a value for each index (default: float32 ones).
            output: The name of the sparse column (default: it replaces `column`).
        """
        return self._add_node("to_sparse", column=column, size=size, values=values, output=output)

    def vocabulary(
        self,
        column: str,
        entries: Iterable[str] | Iterable[int] | str | os.PathLike[str],
        *,
        oov_buckets: int | None = None,
        default_id: int | None = None,
        output: str | None = None,
    ) -> Self:
        """Replaces each value with its int64 index in a vocabulary.

        Args:
            column: A column of strings, bytes or integers.
            entries: The vocabulary: a list, or the path of a file on the server with one entry on each line.
            oov_buckets: The number of ids after the last entry that unknown values are hashed to (default 1). With 0,
                an unknown value is an error.
            default_id: The id of every unknown value, instead of `oov_buckets`.
            output: The name of the id column (default: it replaces `column`).
        """
        fields: dict[str, Any]
        if isinstance(entries, str | os.PathLike):
            fields = {"path": os.fspath(entries)}
        elif isinstance(entries, set | frozenset):
            raise InvalidArgumentError("vocabulary: a set has no order, so ids would change between runs; sort it")
        else:
            entry_list = list(entries)
            fields = {"strings" if entry_list and isinstance(entry_list[0], str) else "integers": entry_list}
        return self._add_node(
            "vocabulary", column=column, oov_buckets=oov_buckets, default_id=default_id, output=output, **fields
        )


def build_pad_fields(pad: Pad, pad_to: PadTo = None) -> dict[str, dict[str, Any]] | None:
    """Returns the fields of the Pad messages, by column name, for the arguments of `batch`."""
    if pad is True or pad is False:
        raise InvalidArgumentError(f"pad is {pad}; pass the value to pad with, such as pad=0 or pad={{'tokens': -1}}")
    pad_values = pad if isinstance(pad, Mapping) else {} if pad is None else {"*": pad}
    fields = {name: _build_fill_field(value) for name, value in pad_values.items()}
    if pad_to is not None:
        lengths = pad_to if isinstance(pad_to, Mapping) else dict.fromkeys(fields or ["*"], pad_to)
        for name in filter(is_label_name, lengths.keys() - pad_values.keys()):
            raise InvalidArgumentError(
                f"pad_to names the label column {name!r}, so pad must name it too, with a value that the loss ignores, "
                f"as in pad={{'*': 0, {name!r}: {IGNORE_INDEX}}}"
            )
        fields |= {
            name: {**fields.get(name, fields.get("*", {})), "length": length} for name, length in lengths.items()
        }
    return fields or None


def _build_fill_field(value: Any) -> dict[str, Any]:
    if isinstance(value, numbers.Integral | np.bool_):
        return {"value": int(value)} if value else {}
    return {"text" if isinstance(value, str | bytes) else "real": value}
