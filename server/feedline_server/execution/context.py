"""What the cursors of one stream share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from feedline_server.execution.rank_group import RankGroup
from feedline_server.execution.skipping import SkipCounter
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.store.base import StorePrefix


@dataclass(frozen=True)
class ExecutionContext:
    environment: RuntimeEnvironment
    #: The dataset's prefix in the store, for caches. None for a single pass that is never resumed.
    store_prefix: StorePrefix | None = None
    #: What `Node.fetch_external_state` returned when the stream first opened, by node digest.
    external_states: Mapping[str, bytes] = field(default_factory=dict)
    world_size: int = 1
    #: Through it, the ranks of one training job share their scans.
    rank_group: RankGroup | None = None
    #: Whether blocks must carry their rows' origins.
    tracks_origins: bool = False
    skip_counter: SkipCounter = field(default_factory=SkipCounter)

    def get_store_prefix(self) -> StorePrefix:
        assert self.store_prefix is not None, "a node that reads an external table was opened without the store"
        return self.store_prefix

    def list_external_states(self) -> list[str]:
        """Returns the external states in a canonical form, as a part of a key in the store."""
        return [state.hex() for _, state in sorted(self.external_states.items())]
