"""The files of an export.

The manifest is at the top level. Parts are written into a directory that no source reads, which is renamed at the end.
"""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, Self

from google.protobuf import json_format

from feedline.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from feedline.schema import DTYPES, ColumnType, PhysicalLayout, Schema, schema_from_proto, schema_to_proto
from feedline.v1 import tensor_pb2

UNFINISHED_DIRECTORY, PARTS_DIRECTORY = "_unfinished", "parts"
_FORMAT_VERSION = 1
_COMPLEX_COMPONENT_DTYPES = {"complex64": "float32", "complex128": "float64"}


@dataclass
class Manifest:
    """The field names and their order are those of the JSON file."""

    #: What is being exported: the dataset's fingerprint, the size of its final batch, and the epoch.
    origin: dict[str, Any]
    schema: Schema
    #: The numbers of parts and elements that are durably written, and the stream's state after them.
    parts: int = 0
    elements: int = 0
    state: dict[str, Any] | None = None

    def serialize(self) -> bytes:
        columns = [json_format.MessageToDict(column) for column in schema_to_proto(self.schema)]
        return json.dumps({"format": _FORMAT_VERSION, **vars(self), "schema": columns}, indent=1).encode()

    @classmethod
    def parse(cls, data: bytes, path: str) -> Self:
        """Raises DataLossError, naming `path`, if `data` is not a valid manifest."""
        try:
            fields = json.loads(data)
            if (version := fields["format"]) > _FORMAT_VERSION:
                raise FailedPreconditionError(f"{path} has format {version}; upgrade Feedline to read it")
            columns = (json_format.ParseDict(column, tensor_pb2.Column()) for column in fields["schema"])
            schema = schema_from_proto(columns)
            for name, column_type in schema.items():
                lacks_ragged_axis = column_type.layout == "ragged" and None not in (column_type.shape or ())[1:]
                if column_type.dtype not in DTYPES or lacks_ragged_axis:
                    raise ValueError(f"column {name!r} has an invalid type")
            return cls(dict(fields["origin"]), schema, int(fields["parts"]), int(fields["elements"]), fields["state"])
        except (ValueError, KeyError, TypeError, RecursionError, json_format.ParseError) as error:
            raise DataLossError(f"{path} is corrupt, or is not an export manifest: {error!r:.200}") from None


def get_part_name(part_index: int) -> str:
    return f"part-{part_index:08}.parquet"


def is_decomposed(column_type: ColumnType) -> bool:
    """Whether a column is stored as lists of dimensions, values and coordinates, since Parquet lacks its shape."""
    return column_type.physical_layout in (PhysicalLayout.VARIABLE_SHAPE, PhysicalLayout.SPARSE) or (
        column_type.layout == "dense" and 0 in column_type.dims
    )


def get_stored_columns(name: str, column_type: ColumnType) -> Schema:
    """Returns the Parquet columns for one column. A bfloat16 is stored as a float32, and a complex number as a pair."""
    stored = {name: column_type}
    if is_decomposed(column_type):
        components = dataclasses.replace(column_type, shape=None).child_types
        stored = dict(zip((f"{name}:shape", f"{name}:values", f"{name}:indices"), components, strict=False))
    for stored_name, stored_type in stored.items():
        if dtype := _COMPLEX_COMPONENT_DTYPES.get(stored_type.dtype):
            stored[stored_name] = ColumnType(dtype, (*(stored_type.shape or ()), 2), stored_type.layout)
        elif stored_type.dtype == "bfloat16":
            stored[stored_name] = dataclasses.replace(stored_type, dtype="float32")
    return stored


def require_storable(schema: Schema) -> None:
    for name, column_type in schema.items():
        for stored in sorted((get_stored_columns(name, column_type).keys() - {name}) & schema.keys()):
            raise InvalidArgumentError(f"column {name!r} is stored under {stored!r}, which is a column too; rename one")
        if column_type.layout == "ragged" and 0 in (column_type.shape or ()):
            raise InvalidArgumentError(
                f"column {name!r} is {column_type}, which cannot hold any value; leave it out with select"
            )
