"""The cache of compiled kernels, across upgrades and on read-only installs."""

import json
import os
import subprocess
import sys
import tempfile
from types import ModuleType

import pytest

from feedline_server.kernels.cache import compute_kernel_digest, find_private_directory

SOURCES = {
    "constants": """
import numpy as np
TABLE = np.array([0, 1])
OFFSET = 0
UNUSED = 7
""",
    "helpers": """
from constants import TABLE
from feedline_server.kernels.jit import inline

@inline
def get_factor():
    return 2 * TABLE[1]

@inline
def scale(value):
    return value * get_factor()
""",
    "main": """
import constants
from helpers import scale

def compute(value: int) -> int:
    return scale(value) + constants.OFFSET
""",
}
PRINT_RESULT = """
from feedline_server.kernels.jit import count_cache_misses, kernel
from main import compute
print([kernel(compute)(10), count_cache_misses()])
"""


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "package"
    directory.mkdir()
    for name, source in SOURCES.items():
        (directory / f"{name}.py").write_text(source)
    return directory


def run_kernel(package, prelude="", **variables):
    """Returns the kernel's result in a new process, and whether it came from the cache."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("FEEDLINE_KERNEL_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    }
    command = [sys.executable, "-B", "-c", prelude + PRINT_RESULT]
    result, miss_count = json.loads(subprocess.check_output(command, cwd=package, env=inherited | variables))
    return result, not miss_count


@pytest.mark.parametrize(
    ("old", "new", "is_dependency"),
    [
        ("UNUSED = 7", "UNUSED = 8", False),
        ("2 * TABLE", "3 * TABLE", True),
        ("[0, 1]", "[0, 2]", True),
        ("OFFSET = 0", "OFFSET = 5", True),
    ],
)
def test_digest_changes_only_with_a_dependency(monkeypatch, old, new, is_dependency):
    def compute_digest(replacement):
        for name, source in SOURCES.items():
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            exec(source.replace(old, replacement), vars(module))
        return compute_kernel_digest(module.compute, "cpu")

    assert (compute_digest(old) != compute_digest(new)) == is_dependency


def test_upgrade_under_a_running_process_does_not_cache_the_old_helper(package):
    upgrade = "import helpers, pathlib; path = pathlib.Path('helpers.py'); "
    upgrade += "path.write_text(path.read_text().replace('2 * TABLE', '3 * TABLE'))"
    assert run_kernel(package, upgrade) == (20, False)
    assert run_kernel(package) == (30, False)
    assert run_kernel(package) == (30, True)


@pytest.fixture
def read_only_variables(package, tmp_path):
    """Regular files block the cache directories, because permissions do not stop root."""
    (package / "__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir(0o700)
    return {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}


def test_read_only_install_and_home_use_a_private_temporary_directory(package, tmp_path, read_only_variables):
    assert run_kernel(package, **read_only_variables) == (20, False)
    assert run_kernel(package, **read_only_variables) == (20, True)
    (directory,) = (tmp_path / "tmp").iterdir()
    assert directory.stat().st_mode & 0o777 == 0o700


def test_kernel_runs_without_a_usable_cache_directory(package, tmp_path, read_only_variables):
    (tmp_path / "tmp").chmod(0o777)
    assert run_kernel(package, **read_only_variables) == (20, False)
    assert not [*(tmp_path / "tmp").glob("*/*")]


@pytest.mark.parametrize("defect", [None, "writable by others", "symbolic link", "parent writable by others"])
def test_cache_directory_that_others_control_is_not_used(monkeypatch, tmp_path, defect):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    directory = tmp_path.resolve() / f"feedline-kernels-{os.geteuid()}"
    if defect == "symbolic link":
        (tmp_path / "target").mkdir(0o700)
        directory.symlink_to(tmp_path / "target")
    elif defect:
        directory.mkdir(0o700)
        (directory if defect == "writable by others" else directory.parent).chmod(0o777)
    assert find_private_directory.__wrapped__() == (None if defect else directory)
