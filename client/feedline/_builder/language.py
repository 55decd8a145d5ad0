"""Operators for text and tokens."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, Self

from feedline._builder.graph import Graph, flatten_column_names
from feedline._builder.transforms import Pad, build_pad_fields


class LanguageMethods(Graph):
    def tokenize(
        self,
        tokenizer: str | os.PathLike[str],
        *,
        column: str = "text",
        output: str = "tokens",
        keep: bool = False,
        end_token: str | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
    ) -> Self:
        """Replaces a text column with lists of int32 token ids.

        Args:
            tokenizer: The path of a Hugging Face tokenizer.json on the server.
            column: The text column.
            output: The name of the token id column.
            keep: Whether to keep `column` too.
            end_token: A token to append to each document, such as "<|endoftext|>".
            add_special_tokens: Whether the tokenizer adds its special tokens, such as [CLS] and [SEP].
            split_special_tokens: Whether a special token in the text is encoded as ordinary characters.
            max_length: Truncates each document to this length, which includes the special tokens and `end_token`.
        """
        return self._add_node(
            "tokenize",
            path=os.fspath(tokenizer),
            column=column,
            output=output,
            keep=keep,
            end_token=end_token,
            add_special_tokens=add_special_tokens,
            split_special_tokens=split_special_tokens,
            max_length=max_length,
        )

    def pack(
        self,
        column: str | Sequence[str],
        length: int,
        *,
        mode: Literal["split", "best_fit"] = "split",
        pad: int | Mapping[str, int] | None = None,
        drop_remainder: bool = False,
        window: int | None = None,
        on_overlong: Literal["error", "truncate", "split", "drop"] | None = None,
        segments: Literal["ids", "lengths", "cu_seqlens"] = "ids",
        labels: str | None = None,
        keep: str | Sequence[str] = (),
    ) -> Self:
        """Packs token lists into elements of exactly `length` tokens. Other columns are dropped, unless in `keep`.

        Args:
            column: The list column to pack, or several columns of equal lengths.
            length: The number of tokens in each element.
            mode: "split" concatenates the documents and splits them every `length` tokens. "best_fit" keeps each
                document whole.
            pad: The padding value (default 0), or a value by column name. A label column is padded with -100 unless
                `pad` names it.
            drop_remainder: For "split": whether to drop a partial last element.
            window: For "best_fit": the number of consecutive documents that are packed together (default 10,000).
            on_overlong: For "best_fit": the handling of a document longer than `length` (default "error").
            segments: "ids" adds the columns `segment_ids` and `positions`. "lengths" adds `segment_lengths`.
                "cu_seqlens" is "ids" with positions that count through the padding, `cu_seqlens` and `max_seqlen`.
            labels: The column, such as "labels" or "tokens", from which the int64 column `labels` is made. That has
                -100 at the first token of each segment and in the padding.
            keep: Columns with one value for each document. Each becomes a list with one value for each segment.
        """
        return self._add_node(
            "pack",
            columns=[column] if isinstance(column, str) else column,
            length=length,
            mode=mode,
            pad=pad if pad is None or isinstance(pad, Mapping) else {"*": pad},
            drop_remainder=drop_remainder,
            window=window,
            on_overlong=on_overlong,
            segments=segments,
            labels=labels,
            keep=flatten_column_names([keep]),
        )

    def bucket(
        self,
        column: str | Sequence[str] = (),
        size: int | None = None,
        *,
        max_tokens: int | None = None,
        max_duration: float | None = None,
        by: str | Sequence[str] = (),
        boundaries: Sequence[int] | None = None,
        pad_to_boundary: bool = False,
        window: int | None = None,
        pad: Pad = 0,
        allow_duplicates: bool = False,
    ) -> Self:
        """Groups elements of similar length into padded batches.

        Args:
            column: A list column, or a column of integer lengths or of float durations in seconds. Several share
                `max_tokens`. With `by`, it may be left out.
            size: The maximum number of elements in a batch.
            max_tokens: The maximum product of a batch's element count and padded length.
            max_duration: For durations: the maximum product of a batch's element count and longest duration.
            by: The columns whose values are equal within a batch, such as the size from `probe_image`.
            boundaries: The maximum length of each bucket, ascending. By default each window is sorted by length.
            pad_to_boundary: Whether to pad to the bucket's boundary instead of the batch's longest element.
            window: The number of consecutive elements that are bucketed together (default 100 * size, or 10,000).
            pad: The padding value, as in `batch`.
            allow_duplicates: Whether a batch may contain the same source row from several passes of a `repeat`.
        """
        columns = flatten_column_names([column])
        return self._add_node(
            "bucket",
            column=columns[0] if columns else None,
            more_columns=columns[1:],
            size=size,
            max_tokens=max_tokens,
            max_duration=max_duration,
            by=flatten_column_names([by]),
            boundaries=boundaries,
            pad_to_boundary=pad_to_boundary,
            window=window,
            pad=build_pad_fields(pad),
            allow_duplicates=allow_duplicates,
        )
