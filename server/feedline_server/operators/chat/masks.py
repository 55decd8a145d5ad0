"""Finds the text of a rendered conversation that is in the loss: each assistant turn with its end token."""

import functools
import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate, takewhile

from feedline_server.operators.chat import probes
from feedline_server.operators.chat.adapter import MessageAdapter
from feedline_server.operators.chat.errors import ConversationError
from feedline_server.operators.chat.probes import ANSWER, ASSISTANT_MESSAGE, QUESTION, RESULT, USER_MESSAGE
from feedline_server.operators.chat.protocol import Span
from feedline_server.operators.chat.template import Message, Rendering

#: A header is never cut inside one of these, so that the < of <think> does not match that of an answer's <b>.
_UNIT = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|\W")


def _create_doubt_error(reason: str) -> ConversationError:
    return ConversationError(
        f"the loss mask is doubtful: {reason}; give template= a copy of the template with {{% generation %}} and "
        "{% endgeneration %} around the text that the model must produce"
    )


class TaggedSpanFinder:
    """For a template with generation tags."""

    def __init__(self, render: probes.Renderer, adapter: MessageAdapter, added_tokens: Sequence[str], eos: str) -> None:
        #: What follows a generation block that lacks its end token, up to the end of that token.
        self._untagged_ending = ""
        text, turns, spans = render(adapter.adapt_messages([USER_MESSAGE, ASSISTANT_MESSAGE]))
        stop = next((stop for start, stop in spans if ANSWER in text[start:stop]), None)
        if stop is not None and text[:stop].rstrip().endswith(ANSWER):
            rest = text[stop : turns[-1][1] if turns else None]
            tokens = [
                token for token in (added_tokens if turns else [eos]) if token and rest.lstrip().startswith(token)
            ]
            if token := max(tokens, key=len, default=""):
                self._untagged_ending = rest[: rest.index(token) + len(token)]

    def find_spans(self, rendering: Rendering, messages: list[Message], is_trained: list[bool]) -> list[Span]:
        """`is_trained` has an entry for each assistant message."""
        text, turns, spans = rendering
        if ending := self._untagged_ending:
            spans = [(start, stop + len(ending) * text.startswith(ending, stop)) for start, stop in spans]
        if all(is_trained):
            return spans
        if len(turns) == len(is_trained):
            turn_starts = [start for start, _ in turns]
            return [span for span in spans if is_trained[max(bisect_right(turn_starts, span[0]) - 1, 0)]]
        if len(spans) != len(is_trained):
            raise _create_doubt_error(f"{len(is_trained)} assistant messages have {len(spans)} generation blocks")
        return [span for span, is_selected in zip(spans, is_trained, strict=True) if is_selected]


class TurnSpanFinder:
    """For a template without tags. A span is a turn without the generation prompt and without trailing whitespace."""

    def __init__(self, render: probes.Renderer, adapter: MessageAdapter, added_tokens: Sequence[str], eos: str) -> None:
        self._render, self._adapter, self._eos = render, adapter, eos
        reasoned_answer = ASSISTANT_MESSAGE | {"reasoning_content": probes.CONTENT}
        turns = self._render_turns([USER_MESSAGE, ASSISTANT_MESSAGE, USER_MESSAGE, reasoned_answer])
        text, spans, _ = rendering = render(adapter.adapt_messages([USER_MESSAGE, ASSISTANT_MESSAGE]))
        turns += [text[start:stop] for start, stop in spans]
        if len(turns) != 3 or not all(ANSWER in turn for turn in turns):
            raise _create_doubt_error("the template does not write each assistant message in a loop over the messages")
        #: The prefixes of the generation prompt that a turn may begin with, longest first.
        self._headers = self._find_headers(rendering, turns)
        endings = [turn.rpartition(ANSWER)[2].rstrip() for turn in turns]
        if (header := self._headers[-1].strip()) and any(header in ending for ending in endings):
            raise _create_doubt_error("the template writes the next turn's header after an assistant message")
        self._end_tokens = (*_get_last_units(endings), *added_tokens)
        self.find_spans(rendering, [USER_MESSAGE], [True])

    def find_spans(self, rendering: Rendering, messages: list[Message], is_trained: list[bool]) -> list[Span]:
        """`is_trained` has an entry for each assistant message."""
        text, turns, _ = rendering
        if len(turns) != len(is_trained):
            raise _create_doubt_error(
                f"the template writes {len(turns)} turns for {len(is_trained)} assistant messages"
            )
        end_tokens, spans = self._end_tokens, []
        if any("tool_calls" in message or message["role"] in ("tool", "ipython") for message in messages):
            end_tokens = self._tool_end_tokens
        for (start, stop), is_selected in zip(turns, is_trained, strict=True):
            if not is_selected:
                continue
            if messages[0]["role"] == "assistant" and start == turns[0][0]:  # It may begin with the system prompt.
                start = max(text.find(self._headers[-1], start, stop), start)
            for header in self._headers:
                if text.startswith(header, start, stop):
                    break
            else:
                raise _create_doubt_error(f"an assistant turn does not begin with {self._headers[-1]!r:.100}")
            end = start + len(text[start:stop].rstrip())
            if not text.endswith(end_tokens, start, end):
                if not (self._eos and text.startswith(self._eos, stop)):
                    raise _create_doubt_error("the template writes no end token after an assistant message")
                end = stop + len(self._eos)
            spans.append((start + len(header), end))
        return spans

    def _find_headers(self, rendering: Rendering, turns: list[str]) -> list[str]:
        prompt = self._render(self._adapter.adapt_messages([USER_MESSAGE]), add_generation_prompt=True).text
        history = rendering.text[: rendering.turns[0][0]]
        units = _UNIT.findall(prompt.removeprefix(history)) if prompt.startswith(history) else []
        prefixes = ["", *accumulate(units)]
        shared = [*takewhile(lambda prefix: all(turn.startswith(prefix) for turn in turns), prefixes)]
        if len(shared) > 1:
            return prefixes[len(shared) - 1 :][::-1]
        # The template has no generation prompt, or the previous turn includes it.
        if (header := turns[0].partition(ANSWER)[0].rstrip(" ")) and all(turn.startswith(header) for turn in turns):
            return [header]
        return prefixes[::-1]

    def _render_turns(self, messages: list[Message]) -> list[str]:
        """Returns the text of each assistant turn. Raises if one has the content of another role's message."""
        text, spans, _ = self._render(self._adapter.adapt_messages(messages))
        turns = [text[start:stop] for start, stop in spans]
        if any(QUESTION in turn or RESULT in turn for turn in turns):
            raise _create_doubt_error("the template writes other messages inside an assistant turn")
        return turns

    @functools.cached_property
    def _tool_end_tokens(self) -> tuple[str, ...]:
        """Also verifies that the results of tools are outside the turns."""
        result = probes.create_result_message("tool", RESULT)
        call_turns = self._render_turns([*self._adapter.create_tool_exchange(), result, ASSISTANT_MESSAGE])[:1]
        units = _get_last_units([turn.rstrip() for turn in call_turns])
        return *(unit for unit in units if unit.startswith("<|")), *self._end_tokens


def _get_last_units(texts: Collection[str]) -> set[str]:
    return {_UNIT.findall(text)[-1] for text in texts if text}
