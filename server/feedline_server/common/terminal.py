"""Escaping of user-supplied text for a terminal or a log."""


def escape_control_characters(text: str) -> str:
    """Escapes control characters, so that they cannot act as escape sequences or begin a line."""
    return (
        text
        if text.isprintable()
        else "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    )
