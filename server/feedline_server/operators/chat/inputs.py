"""The columns that a tokenize_chat spec reads and writes."""

from feedline.v1.chat_pb2 import TokenizeChat

#: These two are read if the input has them. The names are those of TRL's datasets.
DEFAULT_TOOLS_COLUMN, VARIABLES_COLUMN = "tools", "chat_template_kwargs"
#: So are these: ShareGPT's system prompt, and the earlier name of OpenAI's tools.
SYSTEM_COLUMN, FUNCTIONS_COLUMN = "system", "functions"


def get_conversation_columns(spec: TokenizeChat) -> list[str]:
    return list(spec.columns) or ["messages"]


def get_tools_column(spec: TokenizeChat) -> str:
    """Returns "" if the spec has the tool definitions itself."""
    return "" if spec.HasField("tools_json") else spec.tools or DEFAULT_TOOLS_COLUMN


def get_input_columns(spec: TokenizeChat) -> dict[str, bool]:
    """Returns whether each column is optional, by name."""
    columns = {get_tools_column(spec): not spec.tools, VARIABLES_COLUMN: True, SYSTEM_COLUMN: True}
    if not (spec.tools or spec.HasField("tools_json")):
        columns[FUNCTIONS_COLUMN] = True
    columns |= dict.fromkeys([spec.prompt, *get_conversation_columns(spec)], False)
    return {name: is_optional for name, is_optional in columns.items() if name}


def get_implicit_column(spec: TokenizeChat, name: str) -> str:
    """Returns `name` if that optional column is read, and "" if it is not or the spec names it."""
    return name if get_input_columns(spec).get(name) else ""


def get_output_columns(spec: TokenizeChat) -> list[tuple[str, str]]:
    """Returns the names of the tokens and the labels of each conversation column."""
    prefixes = [f"{name}_" for name in spec.columns] if len(spec.columns) > 1 else [""]
    return [(f"{prefix}tokens", f"{prefix}labels") for prefix in prefixes]
