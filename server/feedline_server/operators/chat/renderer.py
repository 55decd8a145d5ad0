"""Converts the stored values of one row to its formatted conversations."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from feedline_server.operators.chat.errors import ConversationError
from feedline_server.operators.chat.formatter import ChatFormatter
from feedline_server.operators.chat.messages import parse_json, parse_messages, parse_system_prompt, parse_tools
from feedline_server.operators.chat.protocol import FormattedChat, RenderSettings
from feedline_server.operators.chat.template import ChatTemplate

_SURROGATE = re.compile("[\ud800-\udfff]")
#: Variables that would change what a rendering is.
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


class RowRenderer:
    def __init__(self, settings: RenderSettings) -> None:
        self.settings = settings
        self._get_template = functools.cache(lambda source: ChatTemplate(source, settings.now))
        self._get_formatter = functools.lru_cache(maxsize=256)(self._create_formatter)

    @functools.cached_property
    def _shared_tools(self) -> list[Any] | None:
        return parse_tools(self.settings.tools_json)

    def check_template(self) -> None:
        """Raises ConversationError if the template cannot format a row that has no tools or variables of its own."""
        self._get_formatter(bool(self._shared_tools) or self.settings.template is None, "")

    def render_row(self, values: Mapping[str, Any]) -> list[FormattedChat]:
        """Takes the values by input name. Returns a chat for each conversation column."""
        stored_tools = values.get(self.settings.tools_column) or values.get(self.settings.functions_column)
        tools, system = parse_tools(stored_tools) or self._shared_tools, values.get(self.settings.system_column)
        variables = values.get(self.settings.variables_column) or ""
        formatter = self._get_formatter(bool(tools), variables if isinstance(variables, str) else json.dumps(variables))
        prompt, text_role = [], None
        if prompt_column := self.settings.prompt_column:
            prompt, text_role = parse_messages(values[prompt_column], prompt_column, "user"), "assistant"
        input_size = sum(map(len, [self.settings.tools_json, self.settings.variables_json, *map(str, values.values())]))
        chats = []
        for name in self.settings.conversation_columns:
            messages = parse_messages(values[name], name, text_role)
            system_messages = parse_system_prompt(system, (prompt or messages)[0]) if system else []
            chats.append(formatter.format_chat(system_messages, prompt, messages, tools, input_size))
        return [*map(_replace_surrogates, chats)]

    def _create_formatter(self, has_tools: bool, row_variables: str) -> ChatFormatter:
        source = self.settings.tool_template if has_tools else self.settings.template
        if source is None:
            raise ConversationError("it has no tools, and the tokenizer has no default template; give template=")
        variables: dict[str, Any] = dict(self.settings.special_tokens)
        for description, text in (
            ("variables", self.settings.variables_json),
            (self.settings.variables_column, row_variables),
        ):
            values = parse_json(text or "{}", description)
            if not isinstance(values, dict) or values.keys() & _RESERVED_VARIABLES:
                names = ", ".join(_RESERVED_VARIABLES)
                raise ConversationError(f"{description} is {text:.60}; it must be an object without the keys {names}")
            variables |= values
        return ChatFormatter(
            self._get_template(source), variables, has_tools, self.settings.train_on, self.settings.added_tokens
        )


def _replace_surrogates(chat: FormattedChat) -> FormattedChat:
    """JSON can escape an unpaired surrogate, which has no UTF-8 form. As in read_jsonl, it becomes U+FFFD."""
    try:
        chat.text.encode()
    except UnicodeEncodeError:
        return chat._replace(text=_SURROGATE.sub("\ufffd", chat.text))
    return chat
