"""Recognizes JSON lines that cannot change an inferred structure, several times as fast as the sniffer could tell.

Fingerprints depend on the inferred structure, so any doubt leaves the lines to the sniffer.
"""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from feedline_server.columnar.columns import BinaryColumn, get_numeric_values
from feedline_server.formats.json.fast_path import FastPathDecoder
from feedline_server.formats.json.structure import Structure, get_item_type, iter_leaves
from feedline_server.formats.text.values import ARROW_TYPES, may_be_rounded
from feedline_server.kernels.jit import ByteArray, Int64Array

#: Arrow parses fastest in blocks that fit the CPU cache.
_BLOCK_BYTES = 1 << 20
#: A float column with a larger value may have had an integer that inference widens to another type.
_MAX_FLOAT = float(2**62)


def conforms_to_structure(data: ByteArray, starts: Int64Array, stops: Int64Array, structure: Structure) -> bool:
    """Whether the lines are valid, have only the fields and types of `structure`, and have no NaN or surrogate."""
    if not structure or not (data[starts] == ord("{")).all():
        return False
    return _conforms_by_fast_path(data, starts, stops, structure) or _conforms_by_parser(data, starts, stops, structure)


def _conforms_by_fast_path(data: ByteArray, starts: Int64Array, stops: Int64Array, structure: Structure) -> bool:
    leaves = [*iter_leaves(structure)]
    if not all(get_item_type(structure, leaf.path) for leaf in leaves):  # The decoder would accept strings there.
        return False
    block = FastPathDecoder(leaves, {"*": 0}, {leaf.path for leaf in leaves}).decode(data, starts, stops)
    return block is not None and not any(
        may_be_rounded(get_numeric_values(block.columns[leaf.name])) for leaf in leaves if leaf.type == pa.float64()
    )


def _conforms_by_parser(data: ByteArray, starts: Int64Array, stops: Int64Array, structure: Structure) -> bool:
    lengths = stops - starts
    text = pa.BufferReader(pa.py_buffer(BinaryColumn(starts, lengths, data).concat_values()))
    read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=max(_BLOCK_BYTES, int(lengths.max()) + 1))
    try:
        schema = pa.schema(_to_exact_type(structure))
        table = pyarrow.json.read_json(text, read_options, pyarrow.json.ParseOptions(schema, False, "error"))
        table.validate(full=True)  # It rejects text that is not UTF-8, such as an unpaired surrogate.
    except pa.ArrowException, UnicodeError:
        return False
    arrays = (array for column in table.columns for array in column.chunks)
    return table.num_rows == len(starts) and all(map(_has_ordinary_values, arrays))


def _to_exact_type(structure: Structure) -> pa.DataType:
    """Unlike `to_arrow_type`, it accepts only nulls where only nulls have been seen."""
    if isinstance(structure, dict):
        return pa.struct({key: _to_exact_type(field) for key, field in structure.items()})
    if isinstance(structure, list):
        return pa.list_(_to_exact_type(structure[0]))
    return ARROW_TYPES[structure] if structure else pa.null()


def _has_ordinary_values(array: pa.Array) -> bool:
    if array.null_count == len(array):
        return True
    if pa.types.is_list(array.type):
        return _has_ordinary_values(array.flatten())
    if pa.types.is_struct(array.type):
        # The sniffer reports mixed types for an object whose instances are all empty.
        fields = array.flatten()
        return any(field.null_count < len(field) for field in fields) and all(map(_has_ordinary_values, fields))
    if pa.types.is_floating(array.type):
        return bool(pc.all(pc.less(pc.abs(array), _MAX_FLOAT)).as_py())
    return True
