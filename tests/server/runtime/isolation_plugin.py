"""The plugin of test_isolation.py. Loading it also shortens or disables the server's timeouts, and gates cache fills.

A gate is a file in $GATE_DIRECTORY. Code that reaches the gate NAME appends its process id to NAME.entered, waits
while NAME.closed exists, and appends its process id to NAME.exited, also if it is interrupted.
"""

import math
import os
import threading
import time
from pathlib import Path

import feedline as fl
from feedline_server.runtime import disk_cache, scheduler, task_context, watchdog

watchdog.STALL_SECONDS = task_context.CANCELLATION_GRACE_SECONDS = 0.2
scheduler.MAX_SLOT_SECONDS = math.inf
if os.environ.get("STRICT_SLOTS"):  # No task loses its slot and no extra slot is granted, however slow the machine is.
    scheduler.STARVATION_SECONDS, scheduler.MIN_CPU_FRACTION = math.inf, 0


def append_line(name, line):
    with Path(os.environ["GATE_DIRECTORY"], name).open("a") as file:
        file.write(f"{line}\n")


def pass_gate(name, sleep_seconds=0.1):
    try:
        append_line(f"{name}.entered", os.getpid())
        while Path(os.environ["GATE_DIRECTORY"], f"{name}.closed").exists():
            if sleep_seconds:
                time.sleep(sleep_seconds)
    finally:
        append_line(f"{name}.exited", os.getpid())


def write_gated_spill_file(*arguments, write_spill_file=disk_cache.write_spill_file):
    pass_gate("fill")
    return write_spill_file(*arguments)


disk_cache.write_spill_file = write_gated_spill_file


@fl.function(version=1)
def hang(row, *, gate, first_row=0, sleep_seconds=0.1):
    """With `sleep_seconds=0` it uses the CPU while it hangs."""
    if row["value"] >= first_row:
        pass_gate(gate, sleep_seconds)
    return row


@fl.function(version=1, processes=True)
def hang_in_worker(row, **arguments):
    return hang(row, **arguments)


@fl.function(version=1)
def slow_down(row, *, first_row):
    """From `first_row` on, each row takes 50 ms."""
    if row["value"] >= first_row:
        append_line("slow.entered", row["value"])
        time.sleep(0.05)
    return row


concurrency_changed = threading.Condition()
concurrency = {"current": 0, "peak": 0}


@fl.function(version=1, outputs={"peak": "int64"})
def measure_concurrency(row, *, min_peak):
    """Returns the highest number of concurrent calls so far. The first calls wait until that is `min_peak`."""
    with concurrency_changed:
        concurrency["current"] += 1
        concurrency["peak"] = max(concurrency.values())
        concurrency_changed.notify_all()
        concurrency_changed.wait_for(lambda: concurrency["peak"] >= min_peak, 60)
    time.sleep(0.002)
    with concurrency_changed:
        concurrency["current"] -= 1
        return {"peak": concurrency["peak"]}


@fl.function(version=1)
def record_call(row, *, stream, wait_row=-1):
    """At `wait_row`, it keeps the only slot until another stream has queued a task."""
    append_line("calls", f"{stream} {row['value']}")
    if row["value"] == wait_row:
        while not task_context.get_context().running_task.pool._ready:
            time.sleep(0.01)
    return row
