"""What a node may use while it is being planned."""

import json
from collections.abc import Callable, Sequence, Set
from typing import Any

from feedline.v1.store_pb2 import Pins
from feedline_server.execution.context import ExecutionContext
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.file_selection import FileSelection
from feedline_server.fs.file_set import FileSet
from feedline_server.fs.listing import Listing, find_files
from feedline_server.fs.pinning import open_pinned_files, pin_files
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.progress import ProgressTask

#: The name prefix of inferred pins that format 1 lacks. A format 1 dataset gains them without a new fingerprint.
CONTENT_PIN_PREFIX = "content of "


class PlanContext:
    """One node's access to files and data. What it resolves at creation is pinned, and is read from the pins later."""

    def __init__(
        self,
        environment: RuntimeEnvironment,
        roots: DataRoots,
        pins: Pins | None,
        is_new: bool,
        plan_projection: Callable[[Any, Set[str]], Any],
        plan_execution: Callable[[Any], Any],
    ) -> None:
        self.environment, self.settings, self.roots = environment, environment.settings, roots
        self.pins = Pins() if pins is None else pins
        #: Whether the dataset is being created. A stored dataset must open even if its spec would now be rejected.
        self.is_new = is_new
        #: Takes an input node and column names, and returns an optimized node for reading them during planning.
        self.plan_projection = plan_projection
        #: Takes an input node, and returns the node to execute for it. It may wait for a cache, so call it at run time.
        self.plan_execution = plan_execution
        #: The columns that a source reads whole, as JSON text. For those that map to True, absent values are missing.
        self.json_columns: dict[str, bool] = {}
        self.file_set: FileSet | None = None
        #: The files that the node's paths matched, while they are being pinned.
        self.listing: Listing | None = None

    def resolve_files(self, paths: Sequence[str], suffixes: Sequence[str] = ()) -> FileSet:
        """Returns the node's files. If a directory has files with one of `suffixes`, only those are included."""
        return self.pin_files(lambda: find_files(self.roots, paths, FileSelection(tuple(suffixes), is_opaque=True)))

    def pin_files(self, list_files: Callable[[], Listing]) -> FileSet:
        """Returns the pinned files. If there are none yet, pins the result of `list_files`."""
        if self.pins.names:
            self.file_set = open_pinned_files(self.pins, self.roots)
        else:
            with ProgressTask("finding and pinning files", ""):
                self.listing = list_files()
                self.file_set = pin_files(self.pins, self.roots, self.listing)
        return self.file_set

    def get_or_pin(self, name: str, compute: Callable[[], bytes]) -> bytes:
        """Returns the pin `name`. A missing pin is set to `compute()`, and becomes part of the fingerprint."""
        if name not in self.pins.inferred:
            self.pins.inferred[name] = compute()
        return self.pins.inferred[name]

    def pin_json_columns(self) -> dict[str, bool]:
        """Returns `json_columns`. The source's spec does not name them, so a pin puts them into its digest."""
        if self.json_columns:
            self.get_or_pin("JSON columns", json.dumps(self.json_columns, sort_keys=True).encode)
        return self.json_columns

    def create_execution_context(self, tracks_origins: bool = False) -> ExecutionContext:
        """Returns a context for reading a source or an indexed node during planning. Neither uses the store."""
        return ExecutionContext(self.environment, tracks_origins=tracks_origins)

    def finish_planning(self) -> None:
        """Frees the listing and ends the checks for new datasets, since readers may keep this context."""
        self.listing, self.is_new = None, False
