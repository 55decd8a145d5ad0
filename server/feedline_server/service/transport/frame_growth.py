"""Decides when the frames of a shared-memory stream grow, because their fixed cost limits a fast consumer."""

import math
from collections import deque
from time import monotonic

from feedline_server.common.settings import Settings

#: Sending a slot costs the same for any size, so frames are this many times --block-bytes if memory is plentiful.
FRAME_SCALE = 6
#: A consumer is fast if it takes this many frames within this time.
_FAST_FRAME_COUNT, _FAST_WINDOW_SECONDS = 64, 0.6
#: Replacing the slots with larger ones pays only over many frames.
_MIN_FRAMES_BEFORE_GROWTH = 256
#: The total size of the larger slots, in multiples of --block-bytes. An eighth of it is headroom.
_TOTAL_BLOCKS = 64
#: Each thread writes one slot, and a fast consumer holds this many.
_CONSUMER_SLOTS = 2


class FrameGrowth:
    """It passes to a client's next call along with the slots, so that short epochs count as one long stream."""

    def __init__(self, settings: Settings) -> None:
        #: The multiplier of FRAME_SCALE.
        self.size_factor = 1.0
        self._grown_factor = max(_TOTAL_BLOCKS * 7 / 8 / (settings.threads + _CONSUMER_SLOTS) / FRAME_SCALE, 1)
        self._total_bytes = _TOTAL_BLOCKS * settings.block_bytes
        self._frame_count, self._send_times = 0, deque([-math.inf], _FAST_FRAME_COUNT)

    @property
    def target_slot_bytes(self) -> float:
        """The total size of the slots from which waiting for a release is preferred to creating another."""
        return self._total_bytes if self.size_factor > 1 else math.inf

    def record_frame(self) -> None:
        self._frame_count += 1
        self._send_times.append(monotonic())
        is_fast = self._send_times[-1] - self._send_times[0] < _FAST_WINDOW_SECONDS
        if is_fast and self._frame_count >= _MIN_FRAMES_BEFORE_GROWTH:
            self.size_factor = self._grown_factor
