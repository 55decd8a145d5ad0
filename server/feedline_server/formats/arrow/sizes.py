"""The decoded size of Arrow values whose encodings let many rows share the same bytes."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.schema import Array
from feedline_server.formats.arrow.values import is_list


def has_shared_values(arrow_type: pa.DataType) -> bool:
    """Whether the type, or one nested in it, is dictionary-encoded or run-end encoded."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return has_shared_values(arrow_type.storage_type)
    if pa.types.is_dictionary(arrow_type) or pa.types.is_run_end_encoded(arrow_type):
        return True
    return any(has_shared_values(arrow_type.field(index).type) for index in range(arrow_type.num_fields))


def estimate_value_bytes(array: pa.Array, reduce: Callable[[Array], float]) -> float:
    """Returns the decoded size of a value: an estimate if `reduce` is np.mean, and an upper bound if it is np.max."""
    if not len(array) or pa.types.is_null(array.type):
        return 0
    if isinstance(array, pa.ExtensionArray):
        return estimate_value_bytes(array.storage, reduce)
    if pa.types.is_dictionary(array.type):
        return estimate_value_bytes(array.dictionary, reduce)
    if pa.types.is_run_end_encoded(array.type):
        return estimate_value_bytes(array.values, reduce)
    if pa.types.is_struct(array.type):
        return sum(estimate_value_bytes(array.field(index), reduce) for index in range(array.type.num_fields))
    if pa.types.is_map(array.type):
        return reduce(np.diff(array.offsets)) * estimate_value_bytes(array.values, reduce)
    if is_list(array.type):
        return reduce(pc.list_value_length(array).fill_null(0).to_numpy()) * estimate_value_bytes(array.values, reduce)
    if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
        return reduce(np.frombuffer(array.buffers()[1], "<i4", 4 * len(array), 16 * array.offset)[::4])
    if array.type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return reduce(pc.binary_length(array).fill_null(0).to_numpy())
    return float(array.nbytes / len(array))
