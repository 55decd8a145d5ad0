"""Renders a conversation, and finds the text that is in the loss."""

from collections.abc import Sequence
from typing import Any

from feedline_server.operators.chat import probes
from feedline_server.operators.chat.adapter import MessageAdapter
from feedline_server.operators.chat.errors import ConversationError
from feedline_server.operators.chat.masks import TaggedSpanFinder, TurnSpanFinder
from feedline_server.operators.chat.protocol import FormattedChat
from feedline_server.operators.chat.template import ChatTemplate, Message, Rendering

#: A rendering may have this many characters, in addition to a multiple of the size of its input.
_MAX_OUTPUT_LENGTH, _MAX_EXPANSION = 1 << 20, 64


class ChatFormatter:
    """One template with one set of variables, for either the rows with tools or those without."""

    def __init__(
        self,
        template: ChatTemplate,
        variables: dict[str, Any],
        has_tools: bool,
        train_on: str,
        added_tokens: Sequence[str],
    ) -> None:
        """Raises ConversationError if no conversation would get a reliable mask."""
        self._template, self._variables, self._train_on = template, variables, train_on
        probe_tools, max_length = probes.TOOLS if has_tools else None, _MAX_OUTPUT_LENGTH + len(str(variables))

        def render_probe(messages: list[Message], **overrides: Any) -> Rendering:
            return template.render(messages, probe_tools, variables | overrides, max_length)

        self._adapter = MessageAdapter(render_probe, template.source)
        text = render_probe(self._adapter.adapt_messages([probes.USER_MESSAGE, probes.ASSISTANT_MESSAGE])).text
        if has_tools and probes.TOOL_NAME not in text:
            raise ConversationError(
                "the chat template omits tool definitions; give template= a template that supports them, or tools=[] "
                "if the messages describe the tools themselves"
            )
        if train_on != "all":
            finder_class = TaggedSpanFinder if template.has_tags else TurnSpanFinder
            self._span_finder = finder_class(render_probe, self._adapter, added_tokens, variables.get("eos_token", ""))

    def format_chat(
        self, system: list[Message], prompt: list[Message], messages: list[Message], tools: Any, input_size: int
    ) -> FormattedChat:
        """`system` comes first, then `prompt` unless `messages` begin with it. `input_size` is their stored size."""
        is_trained = []
        if prompt:
            messages = messages[len(prompt) :] if messages[: len(prompt)] == prompt else messages
            if messages and prompt[-1]["role"] == "user" and messages[0]["role"] in ("user", "system", "developer"):
                raise ConversationError(
                    f"the prompt's user message would be followed by a {messages[0]['role']} message; if the column "
                    "has whole conversations, remove prompt= and give train_on='last'"
                )
            is_trained = [False for message in prompt if message["role"] == "assistant"]
        is_trained += [message.get("weight") != 0 for message in messages if message["role"] == "assistant"]
        messages = self._adapter.adapt_messages(system + prompt + messages)
        if len(is_trained) == len(messages) - len(system):
            raise ConversationError("it has only assistant messages; if the prompt is in another column, give prompt=")
        max_length = _MAX_OUTPUT_LENGTH + _MAX_EXPANSION * input_size
        rendering = self._template.render(messages, tools, self._variables, max_length)
        if self._train_on == "all":
            return FormattedChat(rendering.text, [(0, len(rendering.text))])
        if self._train_on == "last":
            is_trained[:-1] = [False] * (len(is_trained) - 1)
        if not any(is_trained):
            raise ConversationError("the loss mask is empty: there is no assistant message to train on")
        return FormattedChat(rendering.text, self._span_finder.find_spans(rendering, messages, is_trained))
