"""The plugin that the tests' servers load."""

import ctypes
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import feedline as fl

if TYPE_CHECKING:
    from feedline._wire.values import Element


@fl.function(version=1, outputs={"drawn": "int64"})
def draw_row(row, seed, *, below):
    return {**row, "drawn": seed % below}


@fl.function(version=1, outputs={"drawn": "int64"}, per="block")
def draw_block(block, seeds, *, below):
    return {**block, "drawn": seeds % below}


def _generate_noise(seed):
    random = np.random.default_rng(seed)
    return random.normal(size=random.integers(5))


@fl.function(version=1, outputs={"noise": "float32[?]"})
def noise(row, seed):
    return {"noise": _generate_noise(seed)}


@fl.function(version=1, outputs={"noise": "float32[?]"}, processes=True)
def noise_in_process(row, seed):
    return {"noise": _generate_noise(seed)}


@fl.function(version=1, outputs={"noise": "float32[?]"}, per="block", processes=True)
def noise_blocks(block, seeds):
    return {"noise": [_generate_noise(seed) for seed in seeds]}


@fl.function(version=1, outputs={"shown": "string"})
def show(row: Element, scale: float = 1, **arguments):
    return {"shown": repr((scale, arguments))}


def _fail(failure):
    if failure == "raise":
        raise KeyError("no such thing")
    if failure == "exit":
        sys.exit(3)
    if failure == "crash":
        ctypes.string_at(0)
    os._exit(7)


@fl.function(version=1)
def fail_row(row, *, at, failure="raise"):
    if row["value"] == at:
        _fail(failure)
    return row


@fl.function(version=1, per="block")
def fail_block(block, *, at, failure="raise"):
    if at in block["value"]:
        _fail(failure)
    return block


@fl.function(version=1, processes=True)
def fail_in_process(row, *, at, failure="raise"):
    return fail_row(row, at=at, failure=failure)


@fl.function(version=1, inputs=["value"], outputs={"pid": "int64", "began": "float64"})
def record_call(row, *, log=None, seconds=0.0):
    """Not pure, so that tests can see where and when it ran."""
    if log:
        with Path(log).open("a") as file:
            file.write(f"{row['value']} {os.getpid()}\n")
    start_time = time.monotonic()
    time.sleep(seconds)
    return {"pid": os.getpid(), "began": start_time}


@fl.function(version=1, inputs=["value"], outputs={"pid": "int64", "began": "float64"}, processes=True)
def record_call_in_process(row, **arguments):
    return record_call(row, **arguments)


@fl.function(version=1, outputs={"number": "int64"})
def read_number(row, *, path):
    """Not pure: it reads a file that it does not declare."""
    return {"number": int(Path(path).read_text())}


@fl.function(version=1)
def wait_at_row(row, *, at, log, gate):
    """At the row `at`, appends its process id to `log` and waits until the file `gate` exists."""
    if row["value"] == at:
        with Path(log).open("a") as file:
            file.write(f"{os.getpid()}\n")
        deadline = time.monotonic() + 120
        while not Path(gate).exists() and time.monotonic() < deadline:
            time.sleep(0.02)
    return row
