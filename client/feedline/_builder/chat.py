"""The operator for conversations."""

import datetime
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from feedline._builder.graph import Graph
from feedline.errors import InvalidArgumentError


class ChatMethods(Graph):
    def tokenize_chat(
        self,
        tokenizer: str | os.PathLike[str],
        column: str | Sequence[str] = "messages",
        *,
        tools: str | Sequence[Mapping[str, Any]] | None = None,
        train_on: Literal["assistant", "last", "all"] = "assistant",
        max_length: int | None = None,
        prompt: str | None = None,
        template: str | os.PathLike[str] | None = None,
        variables: Mapping[str, Any] | None = None,
        date: str | datetime.date | None = None,
        on_error: Literal["error", "skip"] = "error",
        max_error_rate: float | None = None,
    ) -> Self:
        """Replaces conversations with `tokens`, and with `labels` that are -100 outside the loss.

        Args:
            tokenizer: The path of a Hugging Face tokenizer directory on the server.
            column: The column of messages. Several, such as ["chosen", "rejected"], give `chosen_tokens` and so on.
            tools: The column of tool definitions (default: "tools", if it exists), or the definitions for all rows.
            train_on: The tokens in the loss: those of each assistant message, of the last one, or all tokens.
            max_length: Truncates the end of each conversation to this many tokens.
            prompt: A column of messages that precede those of `column`, and are not in the loss.
            template: The name of one of the directory's templates, or the path of a .jinja file on the server.
            variables: Further template variables, such as {"enable_thinking": False}.
            date: The date that the template's strftime_now() formats (default 2026-01-01).
            on_error: "skip" drops the rows whose conversation is invalid or has a doubtful or empty mask.
            max_error_rate: The fraction of rows that "skip" may drop (default 0.05).
        """
        return self._add_node(
            "tokenize_chat",
            path=os.fspath(tokenizer),
            columns=[column] if isinstance(column, str) else column,
            tools=tools if isinstance(tools, str) else None,
            tools_json=None if isinstance(tools, str) else _encode_json("tools", tools),
            train_on=train_on,
            max_length=max_length,
            prompt=prompt,
            template=None if template is None else os.fspath(template),
            variables_json=_encode_json("variables", variables),
            date=date.isoformat() if isinstance(date, datetime.date) else date,
            on_error=on_error,
            max_error_rate=max_error_rate,
        )


def _encode_json(name: str, value: object) -> str | None:
    try:
        return None if value is None else json.dumps(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"tokenize_chat: {name} must consist of JSON values: {error}") from None
