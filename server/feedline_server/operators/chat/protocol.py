"""What a stage and the worker process that renders its conversations send to each other, as pickles."""

import datetime
from typing import NamedTuple

#: The start and stop of a range of characters.
type Span = tuple[int, int]

#: The CPU time of a template for one row.
TIMEOUT_SECONDS = 10.0


class RenderSettings(NamedTuple):
    #: These three are those of TokenizerDirectory.
    template: str | None
    tool_template: str
    special_tokens: dict[str, str]
    #: The text of each added token that is not whitespace.
    added_tokens: list[str]
    #: The names of the inputs. An empty name means that there is no such input.
    conversation_columns: list[str]
    prompt_column: str
    tools_column: str
    variables_column: str
    #: Each is empty if the spec uses that name for another purpose, or does not read it.
    system_column: str
    functions_column: str
    #: These four are from the spec.
    tools_json: str
    variables_json: str
    train_on: str
    now: datetime.datetime
    timeout_seconds: float


class FormattedChat(NamedTuple):
    text: str
    #: The ascending ranges of `text` that are in the loss.
    spans: list[Span]


class RenderResult(NamedTuple):
    #: For each row: a chat for each conversation column, or the message of its ConversationError.
    rows: list[list[FormattedChat] | str]
    #: If it is set, the row after `rows` has failed in a way that cannot be skipped, or the template is unusable.
    fatal_error: str = ""
