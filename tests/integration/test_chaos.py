"""Seeded faults at random moments. Nothing is lost, repeated or reordered, and no acknowledged commit is lost."""

import json
import random
import resource
import signal
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import psutil
import pytest

import feedline as fl
from support import chaos_consumer
from support.cluster import find_free_port
from support.servers import IS_LONG_RUN, wait_until
from support.transports import CLIENT_OPTIONS, SERVER_FLAGS, ServiceProxy, get_transports, on_every_transport

BATCH_SIZE = 50
FAULTS = ["kill server", "kill consumer", "kill server in commit", "kill consumer in commit", "drop", "freeze", "fill"]
FAULTS += ["interrupt", "rewrite"]
WORKER_FAULTS = ["kill worker", "kill worker in commit"]

pytestmark = [
    pytest.mark.timeout(1500),
    pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="filling the store needs Linux's prlimit"),
]


class Consumer:
    def __init__(self, address, dataset, directory, transport):
        self.dataset, self.journal = dataset, directory / f"{dataset}.journal"
        client_options = json.dumps(CLIENT_OPTIONS[transport])
        self._command = [sys.executable, chaos_consumer.__file__, address, dataset, self.journal, client_options]
        self.journal.touch()
        self.process = subprocess.Popen(self._command)

    def kill(self):
        self.process.kill()
        assert self.process.wait() == -signal.SIGKILL, "the consumer failed by itself"

    def restart(self):
        self.kill()
        self.process = subprocess.Popen(self._command)

    def count_events(self, event):
        assert self.process.poll() is None, "the consumer failed by itself"
        return self.journal.read_bytes().count(event.encode())

    def wait_for_event(self, event):
        self.wait_for_event_count(self.count_events(event), event)

    def wait_for_event_count(self, count, event):
        wait_until(lambda: self.count_events(event) > count, 60)

    def wait_until_committing(self):
        self.wait_for_event("committed")
        with self.journal.open("rb") as journal:
            journal.seek(0, 2)
            deadline = time.monotonic() + 60
            while b"committing" not in journal.read().rstrip().rpartition(b"\n")[2]:
                assert time.monotonic() < deadline
                time.sleep(0.0002)

    def interrupt(self, rng):
        self.wait_for_event("got")  # By then it has installed its handler.
        expected_count, deadline = self.count_events("interrupted") + 10, time.monotonic() + 60
        while self.count_events("interrupted") < expected_count:
            assert time.monotonic() < deadline
            time.sleep(rng.uniform(0, 0.01))
            self.process.send_signal(signal.SIGINT)


def rewrite_file(server, proxy, consumers, rng):
    """Other values of the same size are refused until the original bytes are back, whatever restarts meanwhile."""
    path = server.directory / "payload.npy"
    original, rejection_counts = path.read_bytes(), [member.count_events("rejected") for member in consumers]
    offset = rng.choice([128, 8 * rng.randrange(16, len(original) // 8)])
    with path.open("r+b", buffering=0) as file:
        file.seek(offset)
        file.write(bytes(len(original) - offset if offset == 128 else 8))  # Every value, or one.
    for consumer, count in zip(consumers, rejection_counts, strict=True):
        consumer.wait_for_event_count(count, "rejected")
    batch_counts = [member.count_events("got") for member in consumers]
    inject_fault(rng.choice(["drop", "kill server", "kill consumer"]), server, proxy, rng.choice(consumers), rng)
    for consumer in consumers * 2:  # The first may have been refused before that fault.
        consumer.wait_for_event("rejected")
    assert [member.count_events("got") for member in consumers] == batch_counts
    with path.open("r+b") as file:
        file.write(original)
    for consumer in consumers:
        consumer.wait_for_event("committed")


def list_workers(server):
    """Waits until the killed workers have been replaced. Their replacements may still be starting."""
    wait_until(lambda: len(server.get_workers()) == server.worker_count, 60)
    return [*server.get_workers().values()]


def inject_fault(fault, server, proxy, consumer, rng):
    processes = list_workers(server) or [server.process_info]
    if "in commit" in fault:
        consumer.wait_until_committing()
        time.sleep(rng.uniform(0, 0.002))
    if fault.startswith("kill server"):
        server.restart()
    elif fault.startswith("kill worker"):
        (worker := rng.choice(processes)).kill()
        wait_until(lambda: not worker.is_running())
    elif fault.startswith("kill consumer"):
        consumer.restart()
    elif fault == "interrupt":
        consumer.interrupt(rng)
    elif fault == "fill":
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        consumer.wait_for_event("committed")
        for process in processes:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
        consumer.wait_for_event("refused")
        for process in processes:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)
    else:
        getattr(proxy, fault)()


def audit_journal(journal, reference):
    """Checks the journal against the stream `reference`. Returns the count of each event."""
    digests, counts = [], Counter()
    row, resumable_rows = None, {0}
    for event, *values in map(str.split, journal.read_text().splitlines()):
        event_row = int(values[0])
        counts[event] += 1
        if event == "open":
            assert event_row in resumable_rows, "a commit was lost, or an unknown one appeared"
            row = event_row
        elif event == "got":
            assert event_row == (row := row + BATCH_SIZE)
            while len(digests) < event_row // BATCH_SIZE:
                digests.append(chaos_consumer.compute_batch_digest(next(reference)))
            assert int(values[1]) == digests[event_row // BATCH_SIZE - 1]
        elif event == "committing":
            resumable_rows.add(event_row)
        elif event == "committed":
            resumable_rows = {event_row}
    return counts


def run_faults(start_server, tmp_path, flags, consumer_kinds, faults):
    """`consumer_kinds` has the kind of dataset and the transport of each consumer. Returns the count of each event."""
    rng, array_rng = random.Random(7), np.random.default_rng(7)
    np.save(tmp_path / "payload.npy", array_rng.random((4000, 512)))
    payloads = fl.read_npy("payload.npy").map({"payload": "value"}).select("payload")
    rows = fl.zip(fl.from_arrays({"id": array_rng.integers(0, 3000, 4000)}), payloads)
    bulk_port = find_free_port()
    server = start_server("--block-bytes=512KiB", f"--bulk-port={bulk_port}", *flags)
    datasets = {"indexed": rows.shuffle(), "sequential": rows.shuffle().unique("id").shuffle(window=333)}
    transports = {f"{kind}-{transport}": transport for kind, transport in consumer_kinds}
    with server.client() as client:
        for kind, transport in consumer_kinds:
            client.create(f"{kind}-{transport}", datasets[kind].repeat().batch(BATCH_SIZE))
    proxy = ServiceProxy(server.address, bulk_port)
    consumers = [Consumer(proxy.address, name, tmp_path, transport) for name, transport in transports.items()]
    faults = (faults + WORKER_FAULTS * bool(server.worker_count)) * (30 if IS_LONG_RUN else 1)
    rng.shuffle(faults)
    try:
        for fault in faults:
            time.sleep(rng.uniform(0, 0.4))
            consumer = rng.choice(consumers)
            if fault == "rewrite":
                rewrite_file(server, proxy, consumers, rng)
            else:
                inject_fault(fault, server, proxy, consumer, rng)
            if rng.random() < 0.7:  # The other faults overlap with this one.
                consumer.wait_for_event("committed")
        for consumer in consumers:
            consumer.restart()
            consumer.wait_for_event("open")
            consumer.wait_for_event("committed")
        with server.client() as client:
            assert {*transports.values()} <= {*get_transports(client)}
    finally:
        for consumer in consumers:
            consumer.kill()
        proxy.close()

    with server.client() as client:
        counts = sum((audit_journal(member.journal, client.stream(member.dataset)) for member in consumers), Counter())
    workers = server.get_workers().values()
    server.stop()
    wait_until(lambda: not any(map(is_process_running, workers)))
    print(f"\n{len(faults)} faults; {dict(counts)}")
    return counts


def is_process_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@on_every_transport
def test_random_faults_lose_no_row_and_no_commit(start_server, tmp_path, transport):
    consumer_kinds = [("indexed", transport), ("sequential", transport)]
    counts = run_faults(start_server, tmp_path, SERVER_FLAGS[transport], consumer_kinds, FAULTS)
    assert min(counts[event] for event in ("open", "got", "committed", "refused", "interrupted", "rejected")) > 0


def test_killed_workers_lose_no_row_and_no_commit(start_server, tmp_path):
    """With FEEDLINE_WORKERS=2, the test above combines these faults with all others."""
    consumer_kinds = [("indexed", "grpc"), ("sequential", "bulk"), ("sequential", "shared_memory")]
    counts = run_faults(start_server, tmp_path, ["--workers=2"], consumer_kinds, ["drop"])
    assert counts["committed"] > 0
