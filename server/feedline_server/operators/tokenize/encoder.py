"""Encodes texts with either release line of `tokenizers`. transformers needs 0.23; 1.x is several times as fast."""

import json
import operator
import os
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, Tokenizer

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import InvalidArgumentError
from feedline.schema import Array
from feedline_server.kernels.jit import Int64Array

IS_VERSION_0 = tokenizers.__version__.startswith("0.")

# The stage executor parallelizes the work, within the CPU quota.
if IS_VERSION_0:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
else:
    tokenizers.set_max_threads(1)


class EncodingError(Exception):
    """The tokenizer has failed on a text."""


class Encoder:
    """A tokenizer with fixed options, and without the padding and truncation of its file. It is thread-safe."""

    def __init__(
        self,
        tokenizer_json: bytes,
        *,
        add_special_tokens: bool = False,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        added_tokens: Sequence[dict[str, Any]] = (),
    ) -> None:
        """Each of `added_tokens` holds the arguments of an AddedToken. It is added unless the file has it."""
        self._options: dict[str, Any] = {"add_special_tokens": add_special_tokens}
        try:
            tokenizer = Tokenizer.from_str(tokenizer_json.decode("utf-8-sig"))
            #: The content of tokenizer.json, without the model's tables.
            self.config: dict[str, Any] = json.loads(tokenizer_json)
            if self.config.pop("model").get("dropout"):
                raise ValueError("its model has dropout, so a resume would give other tokens; set dropout to null")
            contents = {token["content"] for token in self.config.get("added_tokens", ())}
            missing = {token["content"]: token for token in added_tokens if token["content"] not in contents}
            tokenizer.add_tokens([AddedToken(**token) for token in missing.values()])
            configure = self._configure_version_0 if IS_VERSION_0 else self._configure_version_1
            #: For looking up tokens; its encoding methods differ between the lines.
            self.tokenizer = configure(tokenizer, split_special_tokens, max_length)
        except Exception as error:  # 0.23 raises the base class.
            raise InvalidArgumentError(f"the file is not a usable tokenizer.json: {error!s:.300}") from None
        self.added_tokens: dict[int, AddedToken] = (
            self.tokenizer.get_added_tokens_decoder() if IS_VERSION_0 else self.tokenizer.added_tokens
        )

    def _configure_version_0(self, tokenizer: Any, split_special_tokens: bool, max_length: int | None) -> Any:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = split_special_tokens
        if max_length is not None:
            tokenizer.enable_truncation(max_length)
        return tokenizer

    def _configure_version_1(self, tokenizer: Any, split_special_tokens: bool, max_length: int | None) -> Any:
        tokenizer.padding = None
        tokenizer.truncation = None if max_length is None else tokenizers.Truncation(max_length)
        self._options["encode_special_tokens"] = split_special_tokens
        return tokenizer.compile()

    def encode_texts(self, texts: Sequence[str], end_id: int | None = None) -> tuple[Int64Array, Array]:
        """Returns the offsets of each text's ids, and all ids as int64. `end_id` is appended to each text's ids."""
        encodings = self._encode_batch(texts)
        end_ids = [] if end_id is None else [end_id]
        offsets = lengths_to_offsets(np.fromiter(map(len, encodings), np.int64, len(encodings)) + len(end_ids))
        if IS_VERSION_0:
            ids = chain.from_iterable(encoding.ids + end_ids for encoding in encodings)
            return offsets, np.fromiter(ids, np.int64, offsets[-1])
        arrays = map(np.from_dlpack, map(operator.attrgetter("ids_dlpack"), encodings))
        # np.concatenate would release and reacquire the GIL for each text.
        return offsets, np.frombuffer(np.array(end_ids, np.int64).tobytes().join([*arrays, b""]), np.int64)

    def encode_without_affixes(self, texts: Sequence[str]) -> list[Int64Array]:
        """Returns each text's ids, without the post-processor's special tokens. It requires tokenizers 1.x."""
        encodings = self._encode_batch(texts, add_special_tokens=False)
        return [np.from_dlpack(encoding.ids_dlpack).view(np.int64) for encoding in encodings]

    def _encode_batch(self, texts: Sequence[str], **options: bool) -> Any:
        encode = self.tokenizer.encode_batch_fast if IS_VERSION_0 else self.tokenizer.encode_batch
        try:
            return encode(texts, **self._options | options)
        except Exception as error:
            raise EncodingError(f"{error!s:.300}") from None
