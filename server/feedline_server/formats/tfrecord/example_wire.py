"""Kernels that parse the wire format of tf.train.Example, for many records in one call.

Example {1: Features {1: entries {1: name, 2: Feature {1: bytes list | 2: float list | 3: int64 list}}}}, and each
list has its values in field 1. Fields may come in any order or several times, and unknown ones are skipped.

A SequenceExample has the same field 1, and 2: FeatureLists {1: entries {1: name, 2: FeatureList {1: Feature, ...}}}.
"""

import numpy as np

from feedline.schema import Array
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, OutInt64Array, UInt64, inline, kernel
from feedline_server.kernels.memory import load_word, prefetch
from feedline_server.kernels.random import mix64

BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3
#: The tags of a record's two maps.
FEATURES_TAG, FEATURE_LISTS_TAG = 10, 18
#: Error codes that are stored instead of a count.
ABSENT, MALFORMED, OTHER_KIND = -1, -2, -3


@inline
def _read_varint(data: ByteArray, offset: int, stop: int) -> tuple[int, int]:
    """Returns the value and its end offset, which exceeds `stop` if the varint is malformed."""
    value = shift = 0
    while offset < stop and shift < 70:
        byte = np.int64(data[np.uint64(offset)])
        value |= int(byte & 127) << shift
        offset, shift = offset + 1, shift + 7
        if byte < 128:
            return value, offset
    return 0, stop + 1


@inline
def _read_field(data: ByteArray, offset: int, stop: int) -> tuple[int, int, int]:
    """Returns the tag, or -1 if the field is malformed, and the start and stop of the value."""
    if offset + 2 <= stop:
        tag, size = int(np.int64(data[np.uint64(offset)])), int(np.int64(data[np.uint64(offset + 1)]))
        if tag & 135 == 2 and tag > 7 and size < 128 and offset + 2 + size <= stop:  # The common case.
            return tag, offset + 2, offset + 2 + size
    tag, offset = _read_varint(data, offset, stop)
    wire_type, size = tag & 7, -1
    if wire_type == 0:
        size = _read_varint(data, offset, stop)[1] - offset
    elif wire_type == 2:
        size, offset = _read_varint(data, offset, stop)
    elif wire_type == 1 or wire_type == 5:
        size = 8 if wire_type == 1 else 4
    return (tag, offset, offset + size) if tag > 7 and 0 <= size <= stop - offset else (-1, stop, stop)


@inline
def _hash_name(data: ByteArray, start: int, stop: int) -> UInt64:
    word = np.uint64(stop - start)
    for offset in range(start, stop, 8):
        word = mix64(word ^ load_word(data, offset, stop))
    return word


@kernel
def build_name_table(names: ByteArray, offsets: Int64Array) -> Int64Array:
    """Returns an open-addressing hash table of the indices of the concatenated `names`."""
    size = 8
    while size < 8 * len(offsets):
        size *= 2
    table = np.full(size, -1)
    for name_index in range(len(offsets) - 1):
        slot = np.int64(_hash_name(names, offsets[name_index], offsets[name_index + 1])) & size - 1
        while table[slot] >= 0:
            slot = slot + 1 & size - 1
        table[slot] = name_index
    return table


@inline
def _is_same_name(data: ByteArray, start: int, stop: int, names: ByteArray, name_start: int, name_stop: int) -> bool:
    if name_stop - name_start != stop - start:
        return False
    while start < stop:
        if load_word(data, start, stop) != load_word(names, name_start, name_stop):
            return False
        start, name_start = start + 8, name_start + 8
    return True


@inline
def _find_name(data: ByteArray, start: int, stop: int, names: ByteArray, offsets: Int64Array, table: Int64Array) -> int:
    slot = np.int64(_hash_name(data, start, stop)) & len(table) - 1
    while table[slot] >= 0:
        if _is_same_name(data, start, stop, names, offsets[table[slot]], offsets[table[slot] + 1]):
            return int(table[slot])
        slot = slot + 1 & len(table) - 1
    return -1


@kernel
def locate_features(
    data: ByteArray,
    starts: Int64Array,
    sizes: Int64Array,
    map_tag: int,
    names: ByteArray,
    offsets: Int64Array,
    table: Int64Array,
    spans: OutInt64Array,
    unknown: OutInt64Array,
) -> tuple[int, int, bool]:
    """Finds named entries of the map `map_tag`, and writes their values' starts and stops to `spans`.

    `spans` has the shape [names, records, 2], and gets zeros for absent entries. For each other entry, `unknown`
    receives the row and the name's start and stop, until it is full. Returns the first malformed row or -1, the used
    size of `unknown`, and whether any record has feature lists.
    """
    spans.fill(0)
    row_count, unknown_size, has_lists = len(starts), 0, False
    # Writers tend to keep one order, so the name that last followed the previous name is tried first.
    successors = np.full(len(offsets), -1)
    for row in range(row_count):
        offset, stop, name_index = starts[row], starts[row] + sizes[row], -1
        prefetch_row = min(row + 2, row_count - 1)  # After a shuffle, the records are scattered in memory.
        for cache_line in range(0, min(sizes[prefetch_row], 1024), 64):
            prefetch(data, starts[prefetch_row] + cache_line)
        while offset < stop:
            tag, entry, offset = _read_field(data, offset, stop)
            if tag < 0:
                return row, unknown_size, has_lists
            has_lists |= tag == FEATURE_LISTS_TAG
            while tag == map_tag and entry < offset:
                entry_tag, entry_field, entry = _read_field(data, entry, offset)
                if entry_tag < 0:
                    return row, unknown_size, has_lists
                if entry_tag != 10:
                    continue
                name = name_stop = value = value_stop = 0
                while entry_field < entry:
                    field_tag, value_start, entry_field = _read_field(data, entry_field, entry)
                    if field_tag == 10:
                        name, name_stop = value_start, entry_field
                    elif field_tag == 18:
                        value, value_stop = value_start, entry_field
                    elif field_tag < 0:
                        return row, unknown_size, has_lists
                previous, name_index = name_index + 1, successors[name_index + 1]
                if name_index < 0 or not _is_same_name(
                    data, name, name_stop, names, offsets[name_index], offsets[name_index + 1]
                ):
                    name_index = successors[previous] = _find_name(data, name, name_stop, names, offsets, table)
                if name_index >= 0:
                    slot = np.uint64(2 * (name_index * row_count + row))
                    spans[slot], spans[slot + np.uint64(1)] = value, value_stop
                elif unknown_size + 3 <= len(unknown):
                    unknown[unknown_size], unknown[unknown_size + 1], unknown[unknown_size + 2] = row, name, name_stop
                    unknown_size += 3
    return -1, unknown_size, has_lists


@kernel
def split_steps(data: ByteArray, spans: Int64Array, counts: OutInt64Array, out: OutInt64Array) -> int:
    """Writes the start and stop of each Feature of some FeatureLists to `out`. Returns the used size of `out`."""
    out_size = 0
    for row in range(len(counts)):
        offset, stop, count = spans[2 * row], spans[2 * row + 1], 0
        while offset < stop:
            tag, value_start, offset = _read_field(data, offset, stop)
            if tag < 0:
                count = MALFORMED
            elif tag == 10:
                out[out_size], out[out_size + 1] = value_start, offset
                out_size, count = out_size + 2, count + 1
        counts[row] = count
    return out_size


@kernel
def decode_values(data: ByteArray, spans: Int64Array, kind: int, counts: OutInt64Array, out: OutInt64Array) -> int:
    """Decodes one feature's lists into `out`, and returns the used size of `out`.

    A float is stored as its bits, and a byte string as its start and its size. No value takes more elements of `out`
    than it has bytes. A Feature without a kind is absent.
    """
    out_size = 0
    for row in range(len(counts)):
        offset, stop, row_start, count = spans[2 * row], spans[2 * row + 1], out_size, ABSENT
        prefetch(data, spans[min(2 * row + 16, len(spans) - 1)])
        while offset < stop and count != MALFORMED:
            tag, item, offset = _read_field(data, offset, stop)
            if tag < 0:
                count = MALFORMED
            elif tag != 8 * kind + 2:
                if tag == 10 or tag == 18 or tag == 26:
                    count, out_size = OTHER_KIND, row_start
            else:
                count = 0
                while item < offset:
                    tag, value_start, item = _read_field(data, item, offset)
                    if kind == BYTES_LIST and tag == 10:
                        out[out_size], out[out_size + 1] = value_start, item - value_start
                        out_size, value_start = out_size + 2, item
                    elif kind == FLOAT_LIST and (tag == 10 or tag == 13):
                        while value_start + 4 <= item:
                            out[out_size] = load_word(data, value_start, value_start + 4)
                            out_size, value_start = out_size + 1, value_start + 4
                    elif kind == INT64_LIST and (tag == 10 or tag == 8):
                        while value_start < item:
                            out[out_size], value_start = _read_varint(data, value_start, item)
                            out_size += 1
                    else:
                        value_start = item
                    if tag < 0 or value_start != item:
                        count = MALFORMED
        counts[row] = count if count < 0 else (out_size - row_start) >> (kind == BYTES_LIST)
    return out_size


@inline
def _copy_words(words: Int64Array, out: Array) -> None:
    for i in range(min(len(words), len(out))):
        out[i] = words[i]


@kernel
def decode_scalars(
    data: ByteArray, spans: Int64Array, features: Int64Array, kind: int, is_scalar: OutByteArray, out: OutByteArray
) -> None:
    """Decodes numeric `features`, which index the result of `locate_features`, into a row of `out` each.

    `out` has the kind's stored dtype. A feature's row is valid only if every record has exactly one value for it.
    """
    row_count = len(out) // len(features) // (4 if kind == FLOAT_LIST else 8)
    counts, words = np.empty(row_count, np.int64), np.empty(0, np.int64)
    for index, feature in enumerate(features):
        feature_spans, size = spans[2 * row_count * feature : 2 * row_count * (feature + 1)], 0
        for row in range(row_count):
            size += feature_spans[2 * row + 1] - feature_spans[2 * row]
        if size > len(words):
            words = np.empty(size, np.int64)
        is_scalar[index] = decode_values(data, feature_spans, kind, counts, words) == row_count
        for count in counts:
            if count != 1:
                is_scalar[index] = False
        if is_scalar[index] and kind == FLOAT_LIST:
            _copy_words(words, out.view(np.uint32)[index * row_count : (index + 1) * row_count])
        elif is_scalar[index]:
            _copy_words(words, out.view(np.int64)[index * row_count : (index + 1) * row_count])
