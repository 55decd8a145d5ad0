"""Synthetic conversations, whose renderings show how a template treats each kind of message."""

from collections.abc import Callable
from typing import Any

from feedline_server.operators.chat.template import Message, Rendering

#: Renders messages with one template and its variables. The keyword arguments are further variables.
type Renderer = Callable[..., Rendering]

#: Texts that no template contains or changes.
QUESTION, ANSWER, RESULT, CONTENT, FUNCTION = (f"zq{name}zq" for name in ("user", "answer", "result", "text", "call"))
ARGUMENT, TOOL_NAME = "zqargumentzq", "zqtoolzq"
#: Some templates require ids of nine characters.
_CALL_ID = "zq1234567"

USER_MESSAGE = {"role": "user", "content": QUESTION}
ASSISTANT_MESSAGE = {"role": "assistant", "content": ANSWER}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": TOOL_NAME,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "A key."}},
                "required": ["key"],
            },
        },
    }
]


def create_call_message(arguments: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": FUNCTION, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def create_result_message(role: str, content: Any) -> Message:
    return {"role": role, "content": content, "name": FUNCTION, "tool_call_id": _CALL_ID}
