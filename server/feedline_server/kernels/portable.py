"""Kernels for a container image, which is built on another CPU than it runs on, and is read-only by then."""

import os
import platform
from functools import cache

from llvmlite import binding

#: By architecture: a CPU name and the features of nearly every server of the last ten years, as LLVM spells them.
_TARGETS = {
    "x86_64": (
        "x86-64-v3",
        "avx avx2 bmi bmi2 cmov crc32 cx16 cx8 f16c fma fxsr lzcnt mmx movbe popcnt sahf sse sse2 sse3 sse4.1 sse4.2 "
        "ssse3 xsave",
    ),
    "aarch64": ("generic", "crc fp-armv8 neon"),
}


@cache
def select_portable_target() -> str | None:
    """Returns FEEDLINE_KERNEL_DIR, after setting Numba's variables for the target of the kernels in it.

    Returns None if that variable is unset or this CPU lacks a feature. Kernels are then compiled for this CPU.
    """
    directory, target = os.environ.get("FEEDLINE_KERNEL_DIR"), _TARGETS.get(platform.machine())
    if not directory or target is None:
        return None
    cpu_name, features = target[0], target[1].split()
    if not all(map(binding.get_host_cpu_features().get, features)):
        return None
    os.environ.update(NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES=",".join(f"+{feature}" for feature in features))
    return directory
