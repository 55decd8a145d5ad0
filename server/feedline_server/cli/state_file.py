"""Reads a state that a user has saved as JSON."""

import json
from typing import Any, BinaryIO

from feedline.errors import DataLossError


def read_state_file(file: BinaryIO) -> dict[str, Any]:
    try:
        state = json.loads(file.read())
    except ValueError as error:
        raise DataLossError(f"the state file is not JSON: {error}") from None
    if not isinstance(state, dict):
        raise DataLossError(f"the state file holds a JSON {type(state).__name__}; it must hold a state_dict()")
    return state
