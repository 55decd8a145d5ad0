"""The named datasets and their versions."""

import difflib
import uuid
from collections.abc import Callable, Mapping

from feedline.errors import DataLossError, InvalidArgumentError, NotFoundError
from feedline.v1.service_pb2 import Dataset
from feedline.v1.store_pb2 import Pins, StoredDataset, StoredPlan
from feedline_server.store.base import Store, StorePrefix
from feedline_server.store.migrations import migrate_plan
from feedline_server.store.snapshots import check_name

Version = StoredDataset.Version


class Catalog:
    def __init__(self, store: Store) -> None:
        self._datasets, self._data = StorePrefix(store) / "datasets", StorePrefix(store) / "data"

    def list_names(self) -> list[str]:
        return self._datasets.list_names()

    def find_dataset(self, name: str) -> StoredDataset | None:
        check_name("dataset's name", name)
        if "/" in name:
            raise InvalidArgumentError(f"the dataset's name is {name!r}; it must not contain a slash")
        return self._datasets.read_message(name, StoredDataset)

    def get_dataset(self, name: str) -> StoredDataset:
        """Raises NotFoundError if the dataset does not exist."""
        if record := self.find_dataset(name):
            return record
        names = self.list_names()
        suggestions = difflib.get_close_matches(name, names) or names[:10]
        raise NotFoundError(
            f"there is no dataset {name!r}; " + (f"there are {suggestions}" if suggestions else "create it first")
        )

    def get_prefix(self, record: StoredDataset) -> StorePrefix:
        """Returns the prefix of all entries that belong to the dataset."""
        return self._data / record.folder

    def read_plan(self, record: StoredDataset, version: Version) -> StoredPlan:
        """Returns a version's plan, migrated to the current format."""
        stored = (self.get_prefix(record) / "plans").read_message(version.plan_id, StoredPlan)
        if stored is None:
            raise DataLossError(f"the store lacks the spec of {version.description.name!r}; delete and create it again")
        return migrate_plan(stored)

    def replace_pins(self, record: StoredDataset, version: Version, pins: Mapping[int, Pins]) -> None:
        """Overwrites a version's pins with ones that give the same rows."""

        def overwrite_pins(plan: StoredPlan) -> None:
            for index in plan.pins:  # A plan that has been deleted has none, and is not written again.
                plan.pins[index].CopyFrom(pins[index])

        (self.get_prefix(record) / "plans").update_message(version.plan_id, StoredPlan, overwrite_pins)

    def add_version(
        self, description: Dataset, plan: StoredPlan, should_add: Callable[[StoredDataset], bool]
    ) -> StoredDataset:
        """Adds a version if the name is new or `should_add` accepts the current record. Returns the new record."""
        written: list[tuple[StorePrefix, str]] = []

        def append_version(record: StoredDataset) -> StoredDataset:
            while written:  # The previous attempt conflicted with another writer.
                plans, plan_id = written.pop()
                plans.delete(plan_id)
            if not record.versions or should_add(record):
                record.folder = record.folder or uuid.uuid4().hex
                version = record.versions.add(description=description, plan_id=uuid.uuid4().hex)
                version.description.version = len(record.versions)
                written.append((plans := self.get_prefix(record) / "plans", version.plan_id))
                plans.put(version.plan_id, plan.SerializeToString(), None)
            return record

        return self._datasets.update_message(description.name, StoredDataset, append_version)

    def delete_dataset(self, name: str) -> StoredDataset:
        record = self.get_dataset(name)
        self._datasets.delete(name)
        (self.get_prefix(record) / "plans").clear()  # First, for `is_deleted`.
        self.get_prefix(record).clear()
        return record


def is_deleted(dataset_prefix: StorePrefix) -> bool:
    """Whether the dataset was deleted. An entry written before this returned False is deleted with the dataset."""
    return not (dataset_prefix / "plans").list_names()


def get_version(record: StoredDataset, version_number: int) -> Version:
    """Returns the version with `version_number`, or the newest for 0. Raises NotFoundError if it does not exist."""
    if version_number > len(record.versions):
        name = record.versions[0].description.name
        raise NotFoundError(f"dataset {name!r} has no version {version_number}; its newest is {len(record.versions)}")
    return record.versions[version_number - 1]
