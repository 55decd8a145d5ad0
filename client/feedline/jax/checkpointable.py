"""The StatefulCheckpointable protocol of Orbax v1. It is structural, so Orbax need not be imported."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

import jax

from feedline._wire.state import State
from feedline.errors import DataLossError

STATE_FILE_NAME = "feedline_state.json"


class Checkpointable:
    """Process 0 writes one file and every process reads it, so a checkpoint resumes on any number of processes."""

    def __init__(self, get_state: Callable[[], State], load_state: Callable[[State], None]) -> None:
        self._get_state, self._load_state = get_state, load_state

    async def save(self, directory: Any) -> Awaitable[None]:
        """Takes the state at once. Orbax awaits the result, which writes it, while training continues."""
        text, is_writer = json.dumps(self._get_state()), jax.process_index() == 0

        async def write_state() -> None:
            path = await directory.await_creation() / STATE_FILE_NAME
            if is_writer:
                await asyncio.to_thread(path.write_text, text)

        return write_state()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Loads the state at once, because Orbax would report an error of the result as an incompatible handler."""
        await asyncio.to_thread(self._read_state, directory / STATE_FILE_NAME)
        return asyncio.sleep(0)

    def _read_state(self, path: Any) -> None:
        try:
            state = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError) as error:
            raise DataLossError(f"{path} is missing or corrupt: {error}. Resume from an earlier checkpoint") from None
        self._load_state(state)
