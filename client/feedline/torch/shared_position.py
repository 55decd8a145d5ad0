"""The start position of a Feed's next pass, in memory that its DataLoader workers share."""

import enum
import json
from typing import Any, NamedTuple

import torch

from feedline._wire.state import State
from feedline.errors import ResourceExhaustedError

_CAPACITY_BYTES = 1 << 20


class PassStart(NamedTuple):
    state: State
    #: Whether it came from load_state_dict, and no pass has begun from it yet.
    is_loaded: bool = False
    #: Whether a worker has been reading, so that this process cannot know what the training loop has consumed.
    is_in_worker: bool = False


class SharedField(enum.IntEnum):
    """Integers that are stored separately from the PassStart, so that two processes can set them concurrently."""

    SKIPPED_ROW_COUNT = 0
    #: 1 from when a worker begins a pass until it has read the last element.
    WORKER_PASS_IS_UNFINISHED = 1
    #: 1 once the program has called set_epoch or load_state_dict.
    POSITION_IS_EXPLICIT = 2
    #: The number of different positions at which workers have begun a pass, and the checksum of the last one.
    WORKER_START_COUNT = 3
    WORKER_START_CHECKSUM = 4


class SharedPosition:
    def __init__(self, start: PassStart) -> None:
        self._bytes = torch.empty(_CAPACITY_BYTES, dtype=torch.uint8).share_memory_()
        self._fields = torch.zeros(len(SharedField), dtype=torch.int64).share_memory_()
        self.set_start(start)

    def get_start(self) -> PassStart:
        data = self._bytes.numpy()
        return PassStart(*json.loads(data[8 : 8 + int.from_bytes(data[:8])].tobytes()))

    def set_start(self, start: PassStart) -> None:
        encoded = json.dumps(start).encode()
        if len(encoded) + 8 > _CAPACITY_BYTES:
            raise ResourceExhaustedError(
                f"the state takes {len(encoded):,} bytes; a Feed holds up to {_CAPACITY_BYTES:,}"
            )
        self._bytes.numpy().data[: 8 + len(encoded)] = len(encoded).to_bytes(8) + encoded

    def __getitem__(self, field: SharedField) -> int:
        return int(self._fields.numpy()[field])

    def __setitem__(self, field: SharedField, value: int) -> None:
        self._fields.numpy()[field] = value

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy gets new shared memory, for its own workers.
        self.__dict__.update({name: tensor.share_memory_() for name, tensor in state.items()})
