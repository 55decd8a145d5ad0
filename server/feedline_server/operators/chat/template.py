"""Renders a chat template, and records which text it writes for each assistant message.

The template's syntax tree gets a marker in each iteration of its loops over messages, and at its generation tags. One
rendering therefore locates all turns, whatever the messages contain and however the template rewrites earlier ones.
"""

import datetime
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError, nodes

from feedline_server.operators.chat.errors import ConversationError, FatalTemplateError
from feedline_server.operators.chat.protocol import Span
from feedline_server.operators.chat.sandbox import ChatSandbox, is_generation_block

type Message = dict[str, Any]

#: The output of these nodes becomes a value first, so its position in the text is unknown.
_BUFFERING_NODES = (nodes.Macro, nodes.CallBlock, nodes.AssignBlock, nodes.FilterBlock)
_MARK_ITERATION, _MARK_TAG = "mark iteration", "mark tag"


class Rendering(NamedTuple):
    text: str
    #: The text of each loop iteration that has written any for an assistant message.
    turns: list[Span]
    #: The text of each generation block.
    tagged_spans: list[Span]


class ChatTemplate:
    """It is not thread-safe."""

    def __init__(self, source: str, now: datetime.datetime) -> None:
        self.source, sandbox = source, ChatSandbox(now)
        sandbox.filters |= {_MARK_ITERATION: self._mark_iteration, _MARK_TAG: self._mark_tag}
        try:
            tree = sandbox.parse(source)
            blocks = [*filter(is_generation_block, tree.find_all(nodes.Scope))]
            self._marked_block_count = 0
            self._insert_markers(tree, is_in_loop=False)
            self._template = sandbox.from_string(tree.set_lineno(1).set_environment(sandbox))  # type: ignore[arg-type]
        except (TemplateSyntaxError, SyntaxError, RecursionError, MemoryError, TypeError) as error:
            location = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise FatalTemplateError(f"the chat template is invalid{location}: {error!s:.300}") from None
        #: Whether it has generation tags, and all of them can be located.
        self.has_tags = 0 < len(blocks) == self._marked_block_count
        self._globals = dict(sandbox.globals) | {"documents": None, "add_generation_prompt": False}
        # The output so far, and positions in it.
        self._chunks: list[str] = []
        self._iterations: list[tuple[int, bool]] = []
        self._tags: list[int] = []

    def render(self, messages: list[Message], tools: Any, variables: dict[str, Any], max_length: int) -> Rendering:
        self._chunks, self._iterations, self._tags = [], [], []
        values = {**self._globals, "tools": tools, **variables, "messages": messages}
        try:
            self._chunks.extend(self._template.root_render_func(self._template.new_context(values, shared=True)))
        except FatalTemplateError:
            raise
        except MemoryError:
            self._chunks.clear()
            raise FatalTemplateError("the chat template has exceeded its memory limit") from None
        except Exception as error:
            raise ConversationError(f"the chat template fails with {type(error).__name__}: {error!s:.300}") from None
        offsets = [0, *accumulate(map(len, self._chunks))]
        if offsets[-1] > max_length:
            raise FatalTemplateError(
                f"the chat template has written {offsets[-1]:,} characters, over the limit of {max_length:,}"
            )
        turns = [
            (offsets[start], offsets[stop])
            for (start, is_assistant), (stop, _) in pairwise(self._iterations)
            if is_assistant and offsets[start] < offsets[stop]
        ]
        if len(self._tags) % 2:
            raise ConversationError("the chat template leaves a generation block with break or continue")
        tagged_spans = [(offsets[start], offsets[stop]) for start, stop in zip(*[iter(self._tags)] * 2, strict=True)]
        return Rendering("".join(self._chunks), turns, tagged_spans)

    def _mark_iteration(self, item: object) -> None:
        self._iterations.append((len(self._chunks), type(item) is dict and item.get("role") == "assistant"))

    def _mark_tag(self, _: object) -> None:
        self._tags.append(len(self._chunks))

    def _insert_markers(self, parent: nodes.Node, is_in_loop: bool) -> None:
        """Marks the outermost loops that write output, and the outermost generation blocks."""
        for _, children in parent.iter_fields(only=("body", "elif_", "else_")):
            statements = []
            for node in children:
                statements.append(node)
                if isinstance(node, _BUFFERING_NODES) or getattr(node, "recursive", False):
                    continue
                if is_generation_block(node):
                    self._marked_block_count += 1
                    node.body = [_create_marker(_MARK_TAG), *node.body, _create_marker(_MARK_TAG)]
                    continue
                is_loop = isinstance(node, nodes.For)
                self._insert_markers(node, is_in_loop or is_loop)
                if is_loop and not is_in_loop and isinstance(node.target, nodes.Name) and node.find(nodes.Output):
                    node.body.insert(0, _create_marker(_MARK_ITERATION, node.target.name))
                    statements.append(_create_marker(_MARK_ITERATION))
            children[:] = statements


def _create_marker(filter_name: str, variable: str = "messages") -> nodes.ExprStmt:
    """A filter is Jinja's cheapest call. Its argument must be a variable, or Jinja would call it while compiling."""
    return nodes.ExprStmt(nodes.Filter(nodes.Name(variable, "load"), filter_name, [], [], None, None))
