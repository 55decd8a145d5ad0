"""The CPU and memory limits of this process's control groups, version 1 or 2.

A container's limits are at the top of the mount. Those of Slurm and systemd are at the path in /proc/self/cgroup, or
at one of its ancestors.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_FILESYSTEM_ROOT = Path("/")


def read_cpu_limits(root: Path = _FILESYSTEM_ROOT) -> Iterator[int]:
    """Yields each quota that applies, rounded up to whole CPUs."""
    for directory in _list_directories(root, "cpu"):
        quota = _read_numbers(directory, "cpu.max") or _read_numbers(directory, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0] > 0:
            yield math.ceil(quota[0] / quota[1])


def read_memory_limits(root: Path = _FILESYSTEM_ROOT) -> Iterator[int]:
    """Yields each limit that applies, in bytes."""
    for directory in _list_directories(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            yield from _read_numbers(directory, name)


def _list_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yields the process's group and its ancestors, in both versions. In a container, only the top one may exist."""
    paths_by_controller = {}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            paths_by_controller.update(dict.fromkeys(controllers.split(","), path))
    for name in ("", controller):  # Version 2 has one hierarchy, without a name.
        group = Path(paths_by_controller.get(name, "").lstrip("/"))
        for ancestor in (group, *group.parents):
            yield root / "sys/fs/cgroup" / name / ancestor


def _read_numbers(directory: Path, *names: str) -> list[int]:
    """Returns the numbers in these files, or [] if a file is missing or contains "max"."""
    try:
        return [int(word) for name in names for word in (directory / name).read_text().split()]
    except OSError, ValueError:
        return []
