"""The stage that has conversations rendered by a worker process, and then encodes and labels them."""

import datetime
import functools
import hashlib
import json
import os
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline._builder.labels import IGNORE_INDEX
from feedline.errors import InvalidArgumentError
from feedline.v1.chat_pb2 import TokenizeChat
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn, Column, ListColumn, NumericColumn
from feedline_server.execution.skipping import ERROR_COLUMN
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.chat import protocol
from feedline_server.operators.chat.directory import TokenizerDirectory
from feedline_server.operators.chat.errors import ConversationError
from feedline_server.operators.chat.fields import FieldReader
from feedline_server.operators.chat.inputs import (
    FUNCTIONS_COLUMN,
    SYSTEM_COLUMN,
    VARIABLES_COLUMN,
    get_implicit_column,
    get_output_columns,
    get_tools_column,
)
from feedline_server.operators.chat.labels import TokenLabeler
from feedline_server.operators.chat.protocol import FormattedChat, RenderResult, RenderSettings
from feedline_server.operators.tokenize.encoder import Encoder, EncodingError
from feedline_server.runtime.row_error import RowError
from feedline_server.runtime.scheduler import TaskLock
from feedline_server.runtime.stage_executor import format_row_range
from feedline_server.runtime.task_context import get_context
from feedline_server.workers.pool import WorkerPool

#: Conversations are encoded in chunks of this many, so that intermediate results stay in the CPU cache.
_CHUNK_ROWS = 64
#: Each process that runs stages has its own. The workers exit with it.
_workers = WorkerPool("feedline_server.operators.chat.worker", os.process_cpu_count() or 1)
#: Planning waits for a tokenizer that is being preloaded, instead of compiling it again.
_loading_lock = TaskLock()


@functools.lru_cache(maxsize=8)
def _get_labeler(tokenizer_json: bytes, added_tokens_json: str) -> TokenLabeler:
    return TokenLabeler(Encoder(tokenizer_json, added_tokens=json.loads(added_tokens_json)))


def load_tokenizer(directory: TokenizerDirectory) -> tuple[bytes, str]:
    """Compiles the tokenizer unless it is cached, and starts a worker meanwhile. Returns `_get_labeler`'s arguments."""
    arguments = directory.tokenizer_json, json.dumps(directory.added_tokens)
    with _loading_lock:
        _workers.start_worker()
        _get_labeler(*arguments)
    return arguments


class ChatStage:
    """Holds the tokenizer as JSON, so that it can be pickled. Each process compiles it once."""

    description = "the chat template"

    def __init__(self, spec: TokenizeChat, directory: TokenizerDirectory, readers: Sequence[FieldReader]) -> None:
        """`spec` has its defaults set."""
        self._spec, self._readers, self._tokenizer = spec, readers, load_tokenizer(directory)
        added_tokens = _get_labeler(*self._tokenizer).encoder.added_tokens.values()
        settings = RenderSettings(
            template=directory.template,
            tool_template=directory.tool_template,
            special_tokens=directory.special_tokens,
            added_tokens=[token.content for token in added_tokens if token.content.strip()],
            conversation_columns=list(spec.columns),
            prompt_column=spec.prompt,
            tools_column=get_tools_column(spec),
            variables_column=VARIABLES_COLUMN,
            system_column=get_implicit_column(spec, SYSTEM_COLUMN),
            functions_column=get_implicit_column(spec, FUNCTIONS_COLUMN),
            tools_json=spec.tools_json,
            variables_json=spec.variables_json,
            train_on=spec.train_on,
            now=datetime.datetime.fromisoformat(spec.date),
            timeout_seconds=protocol.TIMEOUT_SECONDS,
        )
        self._settings = pickle.dumps(settings)
        self._settings_key = hashlib.sha256(self._settings).hexdigest()

    def check_template(self) -> None:
        """Raises if the template is unusable. Even compiling a template runs parts of it, so a worker does that."""
        if error := self._run_worker([], np.zeros(1, np.int64)).fatal_error:
            raise InvalidArgumentError(error)

    def __call__(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        #: The first problem of each row that has one.
        problems: dict[int, str] = {}
        rows = self._render_rows(block, indices, problems)
        input_names = {name for reader in self._readers for name in reader.column_names}
        columns = {name: block.columns[name] for name in block.columns if name not in input_names}
        for names, chats in zip(get_output_columns(self._spec), zip(*rows, strict=True), strict=True):
            columns |= zip(names, self._encode_chats(chats, indices, problems), strict=True)
        if self._spec.on_error == "skip":
            errors: list[bytes | None] = [None] * block.row_count
            for row, problem in problems.items():
                errors[row] = f"row {indices[row]}: {problem}".encode(errors="replace")
            columns[ERROR_COLUMN] = BinaryColumn.from_values(errors)
        elif problems:
            raise RowError(int(indices[min(problems)]), f"{problems[min(problems)]}. on_error='skip' drops such rows")
        return Block(block.row_count, columns)

    def _run_worker(self, rows: list[dict[str, Any]], indices: Int64Array) -> RenderResult:
        poll = get_context().group.raise_if_interrupted
        reply = _workers.run_task(self._settings_key, self._settings, pickle.dumps(rows), indices, poll)
        result: RenderResult = pickle.loads(reply)
        return result

    def _render_rows(self, block: Block, indices: Int64Array, problems: dict[int, str]) -> list[list[FormattedChat]]:
        """Returns each row's chats, which are empty if it has a problem."""
        rows: list[dict[str, Any]] = [{} for _ in range(block.row_count)]
        for reader in self._readers:
            for row, value in enumerate(reader.read_values(block.columns)):
                try:
                    rows[row][reader.name] = reader.decode_value(value)
                except ConversationError as error:
                    rows[row][reader.name] = None
                    problems.setdefault(row, str(error))
        results, fatal_error = self._run_worker(rows, indices)
        if fatal_error:
            raise RowError(int(indices[min(len(results), len(rows) - 1)]), fatal_error)
        for row, result in enumerate(results):
            if isinstance(result, str):
                problems.setdefault(row, result)
        empty_chats = [FormattedChat("", [])] * len(self._spec.columns)
        return [empty_chats if isinstance(result, str) else result for result in results]

    def _encode_chats(
        self, chats: Sequence[FormattedChat], indices: Int64Array, problems: dict[int, str]
    ) -> tuple[Column, Column]:
        """Returns the tokens and the labels."""
        max_length, token_chunks, label_chunks = self._spec.max_length, list[ListColumn](), list[ListColumn]()
        labeler = _get_labeler(*self._tokenizer)
        for first in range(0, len(chats), _CHUNK_ROWS):
            try:
                offsets, ids, labels, failed_indices = labeler.label_tokens(chats[first : first + _CHUNK_ROWS])
            except EncodingError as error:
                rows = format_row_range(indices[first : first + _CHUNK_ROWS])
                raise InvalidArgumentError(f"the tokenizer failed on {rows}: {error}") from None
            for index in failed_indices:
                problems.setdefault(first + index, "the loss mask is doubtful: its tokens do not align with its text")
            starts, counts = offsets[:-1], np.diff(offsets)
            kept_counts = np.minimum(counts, max_length) if max_length else counts
            labeled = np.append(np.flatnonzero(labels != IGNORE_INDEX), len(labels))
            first_labels = labeled[np.searchsorted(labeled, starts)] - starts
            for index in np.flatnonzero(first_labels >= kept_counts).tolist():
                problems.setdefault(first + index, _describe_empty_mask(first_labels[index], counts[index], max_length))
            for chunks, values in ((token_chunks, ids.astype(np.int32)), (label_chunks, labels)):
                column = NumericColumn(values)
                chunks.append(ListColumn.from_counts(kept_counts, column.take_ranges(starts, kept_counts)))
        return ListColumn.concat(token_chunks), ListColumn.concat(label_chunks)


def _describe_empty_mask(first_label: int, token_count: int, max_length: int) -> str:
    if first_label >= token_count:
        return "the loss mask is empty: the chat template marks no token as the assistant's"
    return (
        f"the loss mask is empty: max_length is {max_length}, but the first label is at token {first_label}; raise it"
    )
