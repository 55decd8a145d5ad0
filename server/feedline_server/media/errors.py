"""The errors of one media file. A message continues a sentence that begins "row 3"."""


class CorruptMediaError(Exception):
    """The bytes are not a complete file. Only this error can be skipped or flagged."""


class UnsupportedMediaError(Exception):
    """The file may be valid, but cannot be decoded as requested."""

    def __init__(self, description: str, remedy: str) -> None:
        super().__init__(f"is unsupported: {description}; {remedy}")
