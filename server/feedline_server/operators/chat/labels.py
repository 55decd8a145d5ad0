"""Encodes formatted conversations, and labels every token that overlaps the text that is in the loss.

tokenizers 1.x reports no offsets. They follow from the bytes that each token stands for, on both release lines.
"""

import json
import re
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

import numpy as np

from feedline._builder.labels import IGNORE_INDEX
from feedline._wire.frames import lengths_to_offsets
from feedline.schema import Array
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.chat.protocol import FormattedChat
from feedline_server.operators.tokenize.encoder import Encoder

_WHITESPACE = b" \t\n\r\x0b\x0c"
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
#: A byte-level vocabulary writes these bytes as the characters from U+0100 on, and any other as the same code point.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]


class TokenLabeler:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self._token_bytes = encoder, _build_token_bytes(encoder)

    def label_tokens(self, chats: Sequence[FormattedChat]) -> tuple[Int64Array, Array, Array, list[int]]:
        """Returns the offsets of each chat's tokens, the tokens, the labels, and the chats that cannot be labeled."""
        offsets, tokens = self.encoder.encode_texts([chat.text for chat in chats])
        decoded, byte_offsets = self._decode_tokens(tokens)
        bounds: list[int] = []
        failed_indices = []
        for index, (start, stop) in enumerate(pairwise(byte_offsets[offsets].tolist())):
            if (chat_bounds := self._find_byte_bounds(chats[index], decoded[start:stop])) is None:
                failed_indices.append(index)
            else:
                bounds += [start + bound for bound in chat_bounds]
        first_tokens = np.searchsorted(byte_offsets[1:], bounds[::2], side="right")
        stop_tokens = np.searchsorted(byte_offsets[:-1], bounds[1::2], side="left")
        labels = np.full(len(tokens), IGNORE_INDEX, np.int64)
        for first, stop in zip(first_tokens.tolist(), stop_tokens.tolist(), strict=True):
            labels[first:stop] = tokens[first:stop]
        return offsets, tokens, labels, failed_indices

    def _decode_tokens(self, tokens: Array) -> tuple[bytes, Int64Array]:
        """Returns the bytes of all tokens, and the offsets of each token's bytes."""
        values = self._token_bytes.take(tokens)
        return values.concat_values().tobytes(), lengths_to_offsets(values.lengths)

    def _find_byte_bounds(self, chat: FormattedChat, decoded: bytes) -> list[int] | None:
        """Returns the start and stop of each span, alternating, as offsets in the bytes of the chat's tokens."""
        text, bounds = chat.text, [*chain.from_iterable(chat.spans)]
        is_lossless = text.encode() == decoded
        if is_lossless and len(decoded) == len(text):
            return bounds
        bounds = [*accumulate(bounds, max)]
        pieces = [text[start:stop] for start, stop in pairwise([0, *bounds, len(text)])]
        if is_lossless:
            return [*accumulate(len(piece.encode()) for piece in pieces[:-1])]
        return self._align_pieces(pieces, decoded)

    def _align_pieces(self, pieces: list[str], decoded: bytes) -> list[int] | None:
        """For a tokenizer that changes the text. Returns where each piece but the last ends in `decoded`.

        Normalization and unknown characters have the same effect on the pieces as on the whole text. Only whitespace
        differs, where the tokenizer adds a prefix space or strips the spaces beside a special token.
        """
        offsets, tokens = self.encoder.encode_texts(pieces)
        data, byte_offsets = self._decode_tokens(tokens)
        if data.translate(None, _WHITESPACE) != decoded.translate(None, _WHITESPACE):
            return None
        is_visible = ~np.isin(np.frombuffer(decoded, np.uint8), np.frombuffer(_WHITESPACE, np.uint8))
        visible_offsets = np.concatenate([[-1], np.flatnonzero(is_visible), [len(decoded)]])
        bounds, visible_count, whitespace_count = [], 0, 0
        for start, stop in pairwise(byte_offsets[offsets[:-1]].tolist()):
            stripped = data[start:stop].rstrip(_WHITESPACE)
            visible_count += len(stripped.translate(None, _WHITESPACE))
            whitespace_count = stop - start - len(stripped) + (0 if stripped else whitespace_count)
            previous, following = visible_offsets[visible_count : visible_count + 2].tolist()
            bounds.append(min(previous + 1 + whitespace_count, following))
        return bounds


def _build_token_bytes(encoder: Encoder) -> BinaryColumn:
    """Returns the bytes that each id stands for."""
    vocabulary: dict[str, int] = encoder.tokenizer.get_vocab(with_added_tokens=False)
    components = {name: value for name, value in encoder.config.items() if name != "added_tokens"}
    if '"ByteLevel"' in json.dumps(components):
        data = "".join(vocabulary).translate(dict(enumerate(_UNPRINTABLE_BYTES, 0x100))).encode("latin-1", "replace")
        lengths = np.fromiter(map(len, vocabulary), np.int64, len(vocabulary))
        pieces = BinaryColumn.from_lengths(lengths, np.frombuffer(data, np.uint8))
    else:
        pieces = BinaryColumn.from_values([*map(_decode_piece, vocabulary)])
    added_tokens = BinaryColumn.from_values([token.content.encode() for token in encoder.added_tokens.values()])
    values = BinaryColumn.concat([pieces, added_tokens])
    rows = np.zeros(max(chain(vocabulary.values(), encoder.added_tokens)) + 1, np.int64)
    rows[[*vocabulary.values()]] = np.arange(len(pieces))
    rows[[*encoder.added_tokens]] = np.arange(len(pieces), len(values))
    return BinaryColumn(values.starts[rows], values.lengths[rows], values.data)


def _decode_piece(token: str) -> bytes:
    """For SentencePiece's notation, which leaves the tokens of other vocabularies as they are."""
    match = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(match[1]) if match else token.replace("▁", " ").encode()
