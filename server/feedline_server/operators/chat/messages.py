"""Converts conversations, in the forms in which datasets store them, to OpenAI-style messages."""

import json
import re
from typing import Any

from feedline_server.operators.chat.errors import ConversationError
from feedline_server.operators.chat.template import Message

STANDARD_ROLES = ("user", "assistant", "system")
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
#: transformers passes the first of these that a message has as both reasoning_content and thinking.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
#: Other trainers' names for `weight`.
_WEIGHT_KEYS = ("train", "training", "loss", "loss_mask", "step_loss_mask")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_LIST_OF_OBJECTS, _OBJECT_WITH_ROLE = re.compile(r"\s*\[\s*[{\]]"), re.compile(r'\s*\{.*"(role|from)"\s*:', re.DOTALL)


def parse_json(value: Any, description: str) -> Any:
    """Returns `value`, or the value that it spells if it is a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ConversationError(f"{description} is not valid JSON ({error}): {value!r:.60}") from None


def parse_messages(value: Any, column: str, text_role: str | None) -> list[Message]:
    """`value` is a list of messages or one message, possibly as JSON text. Any other text needs a `text_role`."""
    if text_role and isinstance(value, str) and not (_LIST_OF_OBJECTS.match(value) or _OBJECT_WITH_ROLE.match(value)):
        return [{"role": text_role, "content": value}]
    value = parse_json(value, f"column {column!r}")
    if not value or not isinstance(value, list | dict):
        raise ConversationError(f"column {column!r} is {value!r:.60}, which is not a list of messages")
    return [
        message
        if type(message) is dict
        and len(message) == 2
        and message.get("role") in STANDARD_ROLES
        and type(message.get("content")) is str
        else _normalize_message(message)
        for message in (value if isinstance(value, list) else [value])
    ]


def parse_system_prompt(value: Any, first_message: Message) -> list[Message]:
    """Returns the message for the value of the column `system`, or none if `first_message` is that already."""
    message = _normalize_message({"role": "system", "content": value})
    if first_message["role"] not in ("system", "developer"):
        return [message]
    if first_message.get("content") != value:
        raise ConversationError(
            f"its column 'system' is {value!r:.60}, and its messages begin with another system prompt; "
            "to use that of the messages, leave the column out with select"
        )
    return []


def parse_tools(value: Any) -> list[Any] | None:
    """Returns None if there are none."""
    tools = parse_json(value or None, "the list of tools")
    if not tools:
        return None
    tools = [parse_json(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    for tool in tools:
        if not isinstance(tool, dict):
            raise ConversationError(f"the tool {tool!r:.60} is not an object")
        function = tool.get("function", tool)
        if isinstance(function, dict) and isinstance(function.get("parameters"), str):
            function["parameters"] = parse_json(function["parameters"] or "{}", "a tool's parameters")
    return tools


def is_content_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in _TEXT_PART_TYPES and isinstance(part.get("text"), str)
        for part in content
    )


def _normalize_message(value: Any) -> Message:
    value = parse_json(value, "a message")
    if not isinstance(value, dict):
        raise ConversationError(f"the message {value!r:.60} is not an object")
    # Python writes the missing values of a pandas column as NaN.
    message = {key: item for key, item in value.items() if item is not None and item == item}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        if "value" in message:
            message["content"] = message.pop("value")
    if not isinstance(role := message.get("role"), str):
        raise ConversationError(
            f"a message has the keys {[*message]!r:.100}; it needs role and content, or from and value"
        )
    message["role"] = _ROLE_ALIASES.get(role := role.lower(), role)
    if calls := message.pop("content", None) if role == "function_call" else message.pop("function_call", None):
        message["tool_calls"] = calls
    if calls := parse_json(message.get("tool_calls") or None, "tool_calls"):
        message["tool_calls"] = [*map(_normalize_tool_call, calls if isinstance(calls, list) else [calls])]
    else:
        message.pop("tool_calls", None)
    if key := next((key for key in _REASONING_KEYS if key in message), None):
        message = {"thinking": message[key], **message, "reasoning_content": message[key]}
    if message.get("content") == [] and message["role"] != "tool":
        del message["content"]
    for key in filter(message.__contains__, ("weight", *_WEIGHT_KEYS)):
        if message[key] not in (0, 1):
            raise ConversationError(f"a message has the {key} {message[key]!r:.60}; it must be 0 or 1")
        message["weight"] = min(message[key], message.get("weight", 1))
    _check_content(message)
    return message


def _normalize_tool_call(value: Any) -> dict[str, Any]:
    call = parse_json(value, "a tool call")
    if isinstance(call, dict) and not call.get("function"):
        outer = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = {"type": "function", **outer, "function": call}
    if not (isinstance(call, dict) and isinstance(call["function"], dict) and "name" in call["function"]):
        raise ConversationError(f"the tool call {value!r:.60} has no function name")
    if call["function"].get("arguments") is None:
        call["function"]["arguments"] = call["function"].pop("parameters", {})
    return call


def _check_content(message: Message) -> None:
    content, role = message.get("content"), message["role"]
    if content is None and "tool_calls" not in message:
        raise ConversationError(f"a message of the role {role!r:.60} has neither content nor tool_calls")
    if content is None or isinstance(content, str) or is_content_parts(content) or role in ("tool", "ipython"):
        return  # A tool's result may be any JSON value.
    value = next(part for part in content if not is_content_parts([part])) if isinstance(content, list) else content
    raise ConversationError(f"a message has the content {value!r:.60}; only text and text parts are supported")
