"""The thread that returns free memory to the system."""

import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource, threading
from feedline_server.runtime import process

process._TRIM_INTERVAL_SECONDS = 0.02
read_private_bytes, readings = process._read_private_bytes, threading.Semaphore(0)
process.tune_allocator()
resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
process._read_private_bytes = lambda descriptor: (read_private_bytes(descriptor), readings.release())[0]
assert all(readings.acquire(timeout=30) for _ in range(3))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is trimmed")
def test_trimming_continues_without_free_descriptors():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
