"""The labels of read_files: the class directory of each file, and the index of each class."""

import os
from collections import Counter
from collections.abc import Iterable

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.v1.formats_pb2 import ReadFiles
from feedline.v1.store_pb2 import Pins
from feedline_server.common.digest import compute_digest
from feedline_server.fs.pinning import get_common_directory
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext


def assign_labels(spec: ReadFiles, context: PlanContext) -> tuple[Int64Array, list[str]]:
    """Returns each pinned file's label, and the class names in label order."""
    pins = context.pins
    directory_indices: dict[str, int] = {}
    file_directories = [
        directory_indices.setdefault(name.rpartition("/")[0], len(directory_indices)) for name in pins.names
    ]
    directories = [os.path.join(pins.base, name).rstrip("/") for name in directory_indices]
    root, depth = _get_root(pins), spec.label_depth or -1
    if spec.HasField("label_depth") and not spec.label_depth:
        raise InvalidArgumentError("label_depth is 0; give 1 for the first directory below the root, -1 for the parent")
    class_directories = [_get_class_directory(root, directory, depth) for directory in directories]
    if None in class_directories and directories != [root]:
        file_index = file_directories.index(class_directories.index(None))
        raise InvalidArgumentError(
            f"{os.path.join(pins.base, pins.names[file_index])} is not inside a class directory, so "
            f"it has no class; leave it out with a glob such as {'*/' * abs(depth) + '*'!r}"
        )
    names = [os.path.basename(directory or root) for directory in class_directories]
    if not spec.HasField("label_depth") and directories != [root]:
        _require_one_depth(root, directories, names)
    if context.listing:
        empty_classes = _find_empty_classes(context.listing.directories, directories, filter(None, class_directories))
        pins.classes[:] = spec.classes or sorted({*names, *empty_classes})
    classes = [*pins.classes] or sorted(set(names))
    labels = _get_class_indices(names, classes)

    # Labels that index the sorted parent directories follow from the pinned names. Others need their own pin.
    parents = [name.rpartition("/")[2] for name in directory_indices]
    if labels != _get_class_indices(parents, sorted(set(parents))):
        context.get_or_pin("labels", compute_digest(None, *map(str, labels)).encode)
    return np.array(labels, np.int64)[file_directories], classes


def _get_root(pins: Pins) -> str:
    """Returns the deepest directory that contains all files and all directories that the paths name."""
    directories = [os.path.join(directory, "") for directory in (pins.base, *pins.base_directories)]
    return get_common_directory(min(directories), max(directories))[0]


def _get_class_directory(root: str, directory: str, depth: int) -> str | None:
    """Returns the ancestor of a file's `directory` at label_depth `depth`, or None if that is not below `root`."""
    names = [*filter(None, directory[len(root) :].split("/"))]
    count = depth if depth > 0 else len(names) + depth + 1
    return os.path.join(root, *names[:count]) if 0 < count <= len(names) else None


def _require_one_depth(root: str, directories: list[str], parents: list[str]) -> None:
    for directory, parent in zip(directories, parents, strict=True):
        if (first := os.path.basename(_get_class_directory(root, directory, 1) or "")) != parent:
            raise InvalidArgumentError(
                f"the class of the files in {directory} is ambiguous; give label_depth=1 for {first!r}, the first "
                f"directory below {root}, or label_depth=-1 for {parent!r}, their parent"
            )


def _find_empty_classes(
    searched_directories: set[str], file_directories: list[str], class_directories: Iterable[str]
) -> set[str]:
    """Returns the names of the directories without files that are siblings of a class directory."""
    parents = set(map(os.path.dirname, class_directories))
    non_empty = set[str]()
    for directory in file_directories:
        while directory not in non_empty:
            non_empty.add(directory)
            directory = os.path.dirname(directory)
    return {
        os.path.basename(directory)
        for directory in searched_directories - non_empty
        if os.path.dirname(directory) in parents
    }


def _get_class_indices(names: list[str], classes: list[str]) -> list[int]:
    indices = {name: index for index, name in enumerate(classes)}
    if len(indices) < len(classes):
        raise InvalidArgumentError(
            f"classes has {Counter(classes).most_common(1)[0][0]!r} twice; the names must differ"
        )
    if unknown := sorted(set(names) - indices.keys()):
        raise InvalidArgumentError(
            f"the class directory {unknown[0]!r} is not in classes; add it at the end, or leave its files out of paths"
        )
    return [indices[name] for name in names]
