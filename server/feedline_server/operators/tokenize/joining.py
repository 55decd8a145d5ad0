"""Encodes many texts as one, with a separator token between them.

tokenizers 1.x takes a `str` and returns an object for each text, and converting those is most of the work that holds
the GIL. A tokenizer splits its input at added tokens first, so most give the same ids either way.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from feedline.schema import Array
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, OutInt64Array, kernel
from feedline_server.kernels.memory import as_bytes, copy_bytes
from feedline_server.operators.tokenize.encoder import Encoder, EncodingError

#: It is ASCII, has neither whitespace nor word characters, and cannot overlap itself.
SEPARATOR = "\0\1\2\3"
_SEPARATOR_BYTES = np.frombuffer(SEPARATOR.encode(), np.uint8)
#: They reveal a tokenizer that treats the start or end of its input differently, as Metaspace's "first" scheme does.
_PROBES = ("a b", "a", " a ", "", "\n", "1.\n\n", "A", "é", "é ")


class JoiningEncoder:
    """For tokenizers 1.x, without truncation. It is thread-safe."""

    def __init__(self, tokenizer_json: bytes, **options: Any) -> None:
        """`options` are those of Encoder."""
        self.encoder = Encoder(tokenizer_json, added_tokens=[{"content": SEPARATOR, "normalized": False}], **options)
        self._separator_id = self.encoder.tokenizer.token_to_id(SEPARATOR)
        #: The ids that the post-processor adds before and after a text. None if texts cannot be joined.
        self.affixes: tuple[list[int], list[int]] | None = None
        with suppress(EncodingError):  # A vocabulary without an unknown token may reject the probes.
            offsets, expected_ids = self.encoder.encode_texts(_PROBES)
            affix_ids = self.encoder.encode_texts([""])[1].tolist()
            probes = BinaryColumn.from_values([probe.encode() for probe in _PROBES])
            for size in range(len(affix_ids) + 1):
                result = self._encode_joined(probes, affix_ids[:size], affix_ids[size:])
                if result and all(map(np.array_equal, result, (np.diff(offsets), expected_ids), strict=True)):
                    self.affixes = affix_ids[:size], affix_ids[size:]

    def encode_column(self, texts: BinaryColumn, end_id: int | None) -> tuple[Int64Array, Array] | None:
        """Returns each text's number of ids, and all ids as int32.

        Returns None if joining would change the ids, or if a text is invalid. A plain Encoder must then take the texts.
        """
        if self.affixes is None:
            return None
        prefix, suffix = self.affixes
        return self._encode_joined(texts, prefix, suffix if end_id is None else [*suffix, end_id])

    def _encode_joined(
        self, texts: BinaryColumn, prefix: list[int], suffix: list[int]
    ) -> tuple[Int64Array, Array] | None:
        # One other character would make Python and the tokenizer convert a whole string, so ASCII is joined separately.
        is_ascii, joined = np.empty(len(texts), np.uint8), np.empty(_count_joined_bytes(texts), np.uint8)
        starts, lengths = np.ascontiguousarray(texts.starts), np.ascontiguousarray(texts.lengths)
        ascii_bytes = _join_texts(texts.data, starts, lengths, _SEPARATOR_BYTES, is_ascii, joined)
        try:
            groups = [str(joined.data[:ascii_bytes], "ascii"), str(joined.data[ascii_bytes:], "utf-8")]
            ascii_ids, other_ids = self.encoder.encode_without_affixes(groups)
        except UnicodeDecodeError, EncodingError:
            return None
        affixes, counts = np.array(prefix + suffix, np.int64), np.empty(len(texts), np.int64)
        ids = np.empty(max(len(ascii_ids) + len(other_ids) + (len(affixes) - 1) * len(texts), 0), np.int32)
        arguments = ascii_ids, other_ids, is_ascii, self._separator_id, affixes, len(prefix), counts, as_bytes(ids)
        return (counts, ids) if _split_ids(*arguments) else None


def _count_joined_bytes(texts: BinaryColumn) -> int:
    return int(texts.lengths.sum()) + len(SEPARATOR) * len(texts)


@kernel
def _join_texts(
    data: ByteArray,
    starts: Int64Array,
    lengths: Int64Array,
    separator: ByteArray,
    is_ascii: OutByteArray,
    out: OutByteArray,
) -> int:
    """Writes the ASCII texts and then the others, each followed by `separator`. Returns the size of the first group."""
    for row in range(len(starts)):
        text, bits = data[starts[row] : starts[row] + lengths[row]], np.uint8(0)
        for i in range(len(text)):
            bits = np.uint8(bits | text[i])
        is_ascii[row] = bits < 128
    offset = ascii_bytes = 0
    for group in (1, 0):
        ascii_bytes = offset
        for row in range(len(starts)):
            if is_ascii[row] == group:
                copy_bytes(data, starts[row], out, offset, lengths[row])
                copy_bytes(separator, 0, out, offset + lengths[row], len(separator))
                offset += lengths[row] + len(separator)
    return ascii_bytes


@kernel
def _split_ids(
    ascii_ids: Int64Array,
    other_ids: Int64Array,
    is_ascii: ByteArray,
    separator_id: int,
    affixes: Int64Array,
    prefix_length: int,
    counts: OutInt64Array,
    out_bytes: OutByteArray,
) -> bool:
    """Writes each text's ids between the affixes, as int32. Returns False unless there is one separator for each."""
    out, offset, ascii_start, other_start = out_bytes.view(np.int32), 0, 0, 0
    for row in range(len(counts)):
        ids, length = ascii_ids[ascii_start:] if is_ascii[row] else other_ids[other_start:], 0
        while length < len(ids) and ids[length] != separator_id:
            length += 1
        counts[row] = length + len(affixes)
        target = out[offset + prefix_length :]
        if length == len(ids) or offset + counts[row] > len(out) or length > len(target):
            return False
        for i in range(length):
            target[i] = ids[i]
        for i in range(len(affixes)):
            out[offset + i + (length if i >= prefix_length else 0)] = affixes[i]
        offset += counts[row]
        ascii_start += length + 1 if is_ascii[row] else 0
        other_start += 0 if is_ascii[row] else length + 1
    return ascii_start == len(ascii_ids) and other_start == len(other_ids)
