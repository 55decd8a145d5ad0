"""Converts nested Arrow values to JSON text, with Arrow's vectorized string functions.

A struct has the keys of all rows of its file, so its null fields are omitted. Values of Arrow's JSON type are copied.
"""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._wire.frames import lengths_to_offsets
from feedline_server.formats.arrow.values import get_stored_type, is_list, unwrap_array

_TEXT = pa.large_string()
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_COMMON_ESCAPES, _RARE_ESCAPES = '\\"\n\t\r', [chr(code) for code in range(32) if chr(code) not in "\n\t\r"]


def convert_to_json_text(array: pa.Array) -> pa.Array:
    """A top-level string is returned without quotes, since it is usually JSON text already."""
    if isinstance(array.type, pa.JsonType):
        texts = array.storage.cast(_TEXT)
        if not pc.any(pc.starts_with(texts, '"')).as_py():
            return texts
        return pa.array([json.loads(text) if text and text[0] == '"' else text for text in texts.to_pylist()], _TEXT)
    return unwrap_array(array).cast(_TEXT) if get_stored_type(array.type) in _STRING_TYPES else _encode_values(array)


def _encode_values(array: pa.Array) -> pa.Array:
    """Nulls remain null."""
    if isinstance(array.type, pa.JsonType):
        return array.storage.cast(_TEXT)
    is_map, array = pa.types.is_map(array.type), unwrap_array(array)
    if pa.types.is_struct(array.type):
        members = _create_text("")
        for field, values in zip(array.type, array.flatten(), strict=True):
            members = _concatenate(
                members, _concatenate(f",{json.dumps(field.name)}:", _encode_values(values)).fill_null("")
            )
        return pc.if_else(array.is_valid(), _concatenate("{", pc.utf8_ltrim(members, ","), "}"), None)
    if is_list(array.type):
        items = array.flatten()
        if is_map:
            keys, values = items.flatten()
            items = _concatenate(_quote_strings(keys), ":", _encode_values(values).fill_null("null"))
        else:
            items = _encode_values(items).fill_null("null")
        offsets = lengths_to_offsets(pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64))
        lists = pa.LargeListArray.from_arrays(offsets, items, mask=array.is_null())
        opening, closing = "{}" if is_map else "[]"
        return _concatenate(opening, pc.binary_join(lists, _create_text(",")), closing)
    if pa.types.is_floating(array.type):  # Arrow would write 1.0 as 1.
        return pa.array([None if value is None else json.dumps(value) for value in array.to_pylist()], _TEXT)
    is_literal = pa.types.is_integer(array.type) or pa.types.is_boolean(array.type) or pa.types.is_decimal(array.type)
    return array.cast(_TEXT) if is_literal else _quote_strings(array)


def _quote_strings(array: pa.Array) -> pa.Array:
    array = array.cast(_TEXT)
    for character in _COMMON_ESCAPES:
        array = pc.replace_substring(array, character, json.dumps(character)[1:-1])
    if pc.any(pc.match_substring_regex(array, r"[\x00-\x1f]")).as_py():
        for character in _RARE_ESCAPES:
            array = pc.replace_substring(array, character, json.dumps(character)[1:-1])
    return _concatenate('"', array, '"')


def _create_text(text: str) -> pa.Scalar:
    return pa.scalar(text, _TEXT)


def _concatenate(*parts: pa.Array | pa.Scalar | str) -> pa.Array:
    """The result is null where any part is."""
    return pc.binary_join_element_wise(
        *(_create_text(part) if isinstance(part, str) else part for part in (*parts, ""))
    )
