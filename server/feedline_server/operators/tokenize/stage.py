"""The stage that runs a Hugging Face tokenizer."""

import functools
from typing import Any

import numpy as np

from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import Array
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn, ListColumn, NumericColumn
from feedline_server.common.validation import ColumnReplacement, require_at_least
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.tokenize.encoder import IS_VERSION_0, Encoder, EncodingError
from feedline_server.operators.tokenize.joining import JoiningEncoder
from feedline_server.runtime.stage_executor import format_row_range

#: Text is encoded in chunks of about this size, so that intermediate results stay in the CPU cache.
_CHUNK_BYTES = 1 << 20


_get_encoder = functools.lru_cache(maxsize=8)(Encoder)


@functools.lru_cache(maxsize=8)
def _get_joining_encoder(tokenizer_json: bytes, **options: Any) -> JoiningEncoder | None:
    return None if IS_VERSION_0 or "max_length" in options else JoiningEncoder(tokenizer_json, **options)


class TokenizeStage:
    """Holds the tokenizer as JSON, so that it can be pickled. Each process compiles it once."""

    description, tasks_per_thread = "the tokenizer", 4

    def __init__(
        self,
        tokenizer_json: bytes,
        replacement: ColumnReplacement,
        *,
        end_token: str,
        add_special_tokens: bool,
        split_special_tokens: bool,
        max_length: int | None,
    ) -> None:
        self._tokenizer_json, self._replacement = tokenizer_json, replacement
        self._options: dict[str, Any] = {
            "add_special_tokens": add_special_tokens,
            "split_special_tokens": split_special_tokens,
        }
        joining_encoder = _get_joining_encoder(tokenizer_json, **self._options) if max_length is None else None
        encoder = joining_encoder.encoder if joining_encoder else _get_encoder(tokenizer_json, **self._options)
        self._end_id = encoder.tokenizer.token_to_id(end_token) if end_token else None
        if end_token and self._end_id is None:
            special_tokens = [token.content for token in encoder.added_tokens.values() if token.special]
            raise InvalidArgumentError(
                f"end_token {end_token!r} is not in the vocabulary; its first special tokens are {special_tokens[:10]}"
            )
        if max_length is not None:
            special_count = len(encoder.encode_texts([""], self._end_id)[1])
            hint = f", to hold {special_count} special tokens and some text"
            require_at_least(special_count + 1, "max_length", max_length, hint)
            self._options["max_length"] = max_length - bool(end_token)

    def __call__(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        column = block.columns[self._replacement.column]
        assert isinstance(column, BinaryColumn)
        non_null_rows = np.flatnonzero(column.lengths >= 0)
        chunk_starts = np.flatnonzero(np.diff(column.lengths[non_null_rows].cumsum() // _CHUNK_BYTES)) + 1
        counts, chunks = np.zeros(block.row_count, np.int64), [NumericColumn(np.empty(0, np.int32))]
        for rows in filter(len, np.split(non_null_rows, chunk_starts)):
            counts[rows], ids = self._encode_chunk(column.take(rows), indices[rows])
            chunks.append(NumericColumn(ids))
        tokens = ListColumn.from_counts(counts, NumericColumn.concat(chunks))
        return Block(block.row_count, self._replacement.apply(block.columns, tokens))

    def _encode_chunk(self, texts: BinaryColumn, indices: Int64Array) -> tuple[Int64Array, Array]:
        """Returns each text's number of ids, and all ids as int32."""
        joining_encoder = _get_joining_encoder(self._tokenizer_json, **self._options)
        if joining_encoder and (result := joining_encoder.encode_column(texts, self._end_id)):
            return result
        encoder = _get_encoder(self._tokenizer_json, **self._options)
        try:
            offsets, ids = encoder.encode_texts(self._decode_texts(texts, indices), self._end_id)
        except EncodingError as error:
            raise InvalidArgumentError(f"the tokenizer failed on {format_row_range(indices)}: {error}") from None
        return np.diff(offsets), ids.astype(np.int32)

    def _decode_texts(self, column: BinaryColumn, indices: Int64Array) -> list[str]:
        """`indices` identify the rows in errors."""
        data, texts = column.data.data, []
        try:
            for start, stop in zip(column.starts.tolist(), (column.starts + column.lengths).tolist(), strict=True):
                texts.append(str(data[start:stop], "utf-8"))
        except UnicodeDecodeError as error:
            location = f"row {indices[len(texts)]:,} of column {self._replacement.column!r}"
            raise DataLossError(f"{location} is not UTF-8, from byte {error.start} on") from None
        return texts
