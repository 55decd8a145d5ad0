"""The errors that concern one conversation. The stage adds the row."""


class ConversationError(Exception):
    """The conversation is invalid, or its mask is doubtful or empty. on_error="skip" drops its row."""


class FatalTemplateError(Exception):
    """The template is invalid, or has exceeded a limit, which may depend on the machine. It never drops a row."""
