"""Reads the files of a tokenizer, and pins all of their content."""

import hashlib

from feedline.errors import FailedPreconditionError
from feedline_server.fs.file import REPIN_HINT, File
from feedline_server.plan.context import PlanContext


def read_pinned_file(file: File, pin_name: str, context: PlanContext) -> bytes:
    context.settings.enforce_limit("max_spec_bytes", file.size, f"the tokenizer {file.path} takes")
    content = file.read_at(0, file.size).tobytes()
    # A file's pins cover only samples of it, but a changed merge rule anywhere changes the ids.
    digest = hashlib.blake2b(content, digest_size=16).digest()
    if context.get_or_pin(pin_name, lambda: digest) != digest:
        raise FailedPreconditionError(f"{file.path} has changed since it was pinned. {REPIN_HINT}")
    return content
