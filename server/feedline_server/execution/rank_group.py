"""The state that the ranks of one training job share on this server."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

from feedline_server.execution.skipping import SkipCounter


class RankGroup:
    def __init__(self) -> None:
        self.skip_counter = SkipCounter()
        #: The shared pass of each node and epoch, oldest first, and its lock. `shared_scan` manages them.
        self.passes: dict[Hashable, Any] = {}
        self.lock = threading.Lock()


class RankGroupRegistry:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: weakref.WeakValueDictionary[Hashable, RankGroup] = weakref.WeakValueDictionary()

    def get_group(self, key: Hashable) -> RankGroup:
        """Returns the group for `key`. It exists for as long as one of its streams references it."""
        with self._lock:
            return self._groups.setdefault(key, RankGroup())
