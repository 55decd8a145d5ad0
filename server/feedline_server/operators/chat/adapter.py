"""Converts messages to the forms that one template accepts.

A form that the template renders correctly is left as it is. For another form, many templates silently write nothing, or
Python's repr of the value, or JSON inside JSON.
"""

import functools
import json
from typing import Any

from feedline_server.operators.chat import probes
from feedline_server.operators.chat.errors import ConversationError
from feedline_server.operators.chat.messages import STANDARD_ROLES, is_content_parts, parse_json
from feedline_server.operators.chat.probes import ARGUMENT, ASSISTANT_MESSAGE, CONTENT, USER_MESSAGE
from feedline_server.operators.chat.template import Message

_KNOWN_ROLES = (*STANDARD_ROLES, "developer", "tool", "ipython")
_CONTENT_FORMS = {
    "text": CONTENT * 2,
    "parts": [{"type": "text", "text": CONTENT}] * 2,
    "value": {"first": CONTENT, "second": CONTENT},
}
_JSON_ARGUMENTS = json.dumps({"key": ARGUMENT})
_TEMPLATE_HINT = "give template= a template that supports them"


class MessageAdapter:
    def __init__(self, render: probes.Renderer, source: str) -> None:
        self._render, self._source = render, source
        self._get_content_forms = functools.lru_cache(maxsize=64)(self._find_content_forms)

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        get_forms = self._get_content_forms
        return [
            message
            if type(message.get("content")) is str
            and "tool_calls" not in message
            and "text" in get_forms(message["role"])
            else self._adapt_message(message)
            for message in messages
        ]

    def create_tool_exchange(self) -> list[Message]:
        """Returns a probe in which the assistant calls a tool, or only answers if the template cannot write calls."""
        arguments = _JSON_ARGUMENTS if self._argument_types == {str} else json.loads(_JSON_ARGUMENTS)
        return [USER_MESSAGE, probes.create_call_message(arguments) if self._argument_types else ASSISTANT_MESSAGE]

    def _adapt_message(self, message: Message) -> Message:
        message, role = dict(message), message["role"]
        if role == "developer" and not self._get_content_forms(role):
            message["role"] = role = "system"
        if not (forms := self._get_content_forms(role)):
            raise ConversationError(f"the chat template omits messages of the role {role!r}; {_TEMPLATE_HINT}")
        if "tool_calls" in message:
            message["tool_calls"] = [*map(self._adapt_tool_call, message["tool_calls"])]
            if "content" not in message and not self._accepts_missing_content:
                message["content"] = ""
        content = message.get("content")
        form = "text" if isinstance(content, str) else "parts" if content and is_content_parts(content) else "value"
        if content is not None and form not in forms:
            if form == "parts":
                content = "".join(part["text"] for part in content)
            elif form == "value":
                content = json.dumps(content, ensure_ascii=False)
            message["content"] = content if "text" in forms else [{"type": "text", "text": content}]
        elif form == "parts":
            message["content"] = [part | {"type": "text"} for part in content]  # type: ignore[union-attr]
        return message

    def _adapt_tool_call(self, call: dict[str, Any]) -> dict[str, Any]:
        if not self._argument_types:
            raise ConversationError(f"the chat template omits tool calls; {_TEMPLATE_HINT}")
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str) and str not in self._argument_types:
            arguments = parse_json(arguments or "{}", "the argument list of a tool call")
        elif not isinstance(arguments, str) and dict not in self._argument_types:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _try_render(self, messages: list[Message]) -> str | None:
        try:
            return self._render(messages).text
        except ConversationError:
            return None

    def _find_content_forms(self, role: str) -> set[str]:
        """Returns the keys of `_CONTENT_FORMS` that the template renders for `role`."""
        if role not in _KNOWN_ROLES and f"'{role}'" not in self._source and f'"{role}"' not in self._source:
            raise ConversationError(f"the role {role!r:.60} is unknown; the roles are {', '.join(_KNOWN_ROLES)}")
        texts = {form: self._try_render(self._create_probe(role, content)) for form, content in _CONTENT_FORMS.items()}
        forms = {
            form
            for form, text in texts.items()
            if text and text.count(CONTENT) >= 2 and f"'{CONTENT}'" not in text
            if form != "parts" or f'"text": "{CONTENT}"' not in text
        }
        # If the template rejects the role, its error for the real conversation says why.
        return (forms - {"value"} and forms) or ({"text"} if texts["text"] is None else set())

    def _create_probe(self, role: str, content: Any) -> list[Message]:
        message = {"role": role, "content": content}
        if role in ("system", "developer"):
            return [message, *self.adapt_messages([USER_MESSAGE, ASSISTANT_MESSAGE])]
        if role == "user":
            return [message]
        if role == "assistant":
            return [*self.adapt_messages([USER_MESSAGE]), message]
        return [*self.adapt_messages(self.create_tool_exchange()), probes.create_result_message(role, content)]

    @functools.cached_property
    def _argument_types(self) -> set[type]:
        """Whether the template renders arguments that are a dict, and arguments that are JSON text."""
        as_dict, as_text = (
            self._try_render([*self.adapt_messages([USER_MESSAGE]), probes.create_call_message(arguments)]) or ""
            for arguments in (json.loads(_JSON_ARGUMENTS), _JSON_ARGUMENTS)
        )
        if ARGUMENT in as_dict and f"{{'key': '{ARGUMENT}'}}" not in as_dict:
            return {dict, str} if as_text == as_dict else {dict}
        return {str} if _JSON_ARGUMENTS in as_text else set()

    @functools.cached_property
    def _accepts_missing_content(self) -> bool:
        question, call = self.create_tool_exchange()
        del call["content"]
        return self._try_render([*self.adapt_messages([question]), call]) is not None
