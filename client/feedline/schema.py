"""Column types and their physical layouts."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline.errors import FailedPreconditionError
from feedline.v1 import tensor_pb2

type Array = NDArray[Any]
type Shape = tuple[int | None, ...] | None
type Layout = Literal["dense", "ragged", "sparse"]

INTEGER_DTYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
BINARY_DTYPES = ("bytes", "string")
DTYPES = ("bool", *INTEGER_DTYPES, *FLOAT_DTYPES, "complex64", "complex128", *BINARY_DTYPES)

_LAYOUTS: dict[Layout, tensor_pb2.Layout] = {
    "dense": tensor_pb2.LAYOUT_DENSE,
    "ragged": tensor_pb2.LAYOUT_RAGGED,
    "sparse": tensor_pb2.LAYOUT_SPARSE,
}


class PhysicalLayout(enum.Enum):
    """How a column is stored in buffers. It is determined by the column's type."""

    FIXED = enum.auto()  #: Every element has the same shape.
    LIST = enum.auto()  #: A length for each element, then the items, which form a child column.
    VARIABLE_SHAPE = enum.auto()  #: Two lists for each element: its dimensions and its flattened values.
    SPARSE = enum.auto()  #: Three lists: dimensions, values and flattened coordinates.


@dataclass(frozen=True)
class ColumnType:
    """The type of a column. Equality compares how values are stored, so it ignores `unit` and `is_filled`.

    Attributes:
        dtype: The name of a NumPy dtype, "bfloat16", "bytes" or "string".
        shape: `()` for a scalar. A dimension that varies is None, and the shape of an unknown rank is None.
        layout: "dense", "ragged" or "sparse".
    """

    dtype: str
    shape: Shape = ()
    layout: Layout = "dense"
    #: The unit of a temporal column's integers, as an Arrow type name: "timestamp[us]", "date32[day]".
    unit: str = field(default="", compare=False)
    #: Whether missing values were replaced by a source's `fill_null` or a feature's `default`.
    is_filled: bool = field(default=False, compare=False)

    def with_shape(self, shape: Shape, layout: Layout = "dense") -> ColumnType:
        """Returns the type of the same values with another shape and layout."""
        return ColumnType(self.dtype, shape, layout, self.unit, self.is_filled)

    @cached_property
    def physical_layout(self) -> PhysicalLayout:
        if self.layout == "sparse":
            return PhysicalLayout.SPARSE
        if self.layout == "ragged":
            return PhysicalLayout.LIST
        if self.shape is None or None in self.shape[1:]:
            return PhysicalLayout.VARIABLE_SHAPE
        return PhysicalLayout.LIST if None in self.shape else PhysicalLayout.FIXED

    @cached_property
    def dims(self) -> tuple[int, ...]:
        """The known dimensions: the whole shape of a FIXED column."""
        return tuple(size for size in self.shape or () if size is not None)

    @cached_property
    def item_type(self) -> ColumnType:
        """The type of a LIST column's items."""
        shape = (self.shape or ())[1:]
        return self.with_shape(shape, "ragged" if None in shape[1:] else "dense")

    @property
    def child_types(self) -> tuple[ColumnType, ...]:
        """The types of the lists that make up a VARIABLE_SHAPE or SPARSE column."""
        integers, values = ColumnType("int64", (None,)), ColumnType(self.dtype, (None,))
        return (integers, values, integers) if self.physical_layout is PhysicalLayout.SPARSE else (integers, values)

    def with_leading_dim(self, size: int | None) -> ColumnType:
        """Returns the type of `size` such elements, stacked along a new first dimension."""
        shape = None if self.shape is None else (size, *self.shape)
        return self.with_shape(shape, "ragged" if self.physical_layout is PhysicalLayout.LIST else self.layout)

    def __str__(self) -> str:
        layout = "" if self.layout == "dense" else f"{self.layout} "
        text = layout + self.dtype + ("" if self.shape == () else format_shape(self.shape))
        return f"{text} ({self.unit})" if self.unit else text


type Schema = dict[str, ColumnType]


def format_shape(shape: Iterable[int | None] | None) -> str:
    if shape is None:
        return "[unknown rank]"
    return "[" + ",".join("?" if size is None else str(size) for size in shape) + "]"


def to_numpy_dtype(name: str) -> np.dtype[Any]:
    """Returns the NumPy dtype for the name of a numeric dtype."""
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise FailedPreconditionError("bfloat16 needs the ml_dtypes package: pip install ml-dtypes") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def schema_to_proto(schema: Schema) -> list[tensor_pb2.Column]:
    return [
        tensor_pb2.Column(
            name=name,
            dtype=column.dtype,
            shape=[-1 if size is None else size for size in column.shape or ()],
            unknown_rank=column.shape is None,
            layout=_LAYOUTS[column.layout],
            unit=column.unit,
            is_filled=column.is_filled,
        )
        for name, column in schema.items()
    ]


def schema_from_proto(columns: Iterable[tensor_pb2.Column]) -> Schema:
    layouts = {number: name for name, number in _LAYOUTS.items()}
    return {
        column.name: ColumnType(
            column.dtype,
            None if column.unknown_rank else tuple(None if size < 0 else size for size in column.shape),
            layouts[column.layout],
            column.unit,
            column.is_filled,
        )
        for column in columns
    }
