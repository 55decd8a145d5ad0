"""The server's settings. Each field is a flag of `feedline serve` and a FEEDLINE_* variable."""

import functools
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NewType

from feedline._transport.connection import DEFAULT_ADDRESS
from feedline.errors import InvalidArgumentError, ResourceExhaustedError
from feedline_server.common.cgroups import read_cpu_limits, read_memory_limits

#: A number of bytes. On the command line it may be written as 512MiB or 2GB.
Size = NewType("Size", int)

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
#: What each worker gets by default: the CPUs that one process can use despite the GIL, and memory for its own caches.
_CPUS_PER_WORKER, _MEMORY_BYTES_PER_WORKER = 16, 8 * GIB
_MAX_WORKERS = 256


def _setting(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def _count_cpus() -> int:
    return min([os.process_cpu_count() or 1, *read_cpu_limits()])


def _read_memory_limit() -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *read_memory_limits()])


def compute_default_worker_count(cpu_count: int, memory_bytes: int) -> int:
    return max(min(cpu_count // _CPUS_PER_WORKER, memory_bytes // _MEMORY_BYTES_PER_WORKER), 1)


@dataclass(frozen=True)
class Settings:
    listen: Sequence[str] = _setting((DEFAULT_ADDRESS,), "HOST:PORT or unix:PATH. Repeatable; port 0 picks one.")
    bulk: bool = _setting(
        True, "Also serve reads on a plain TCP port of each --listen host, which is faster than gRPC."
    )
    bulk_port: int | None = _setting(None, "That port, for firewalls and load balancers. Default: any free port.")
    insecure: bool = _setting(False, "Allow addresses other than loopback without TLS or authentication.")
    tls_cert: str = _setting("", "A PEM certificate chain. With it, every HOST:PORT accepts only TLS.")
    tls_key: str = _setting("", "The PEM key of --tls-cert.")
    tls_client_ca: str = _setting("", "PEM certificates. Clients must present a certificate that one of them signed.")
    token_file: str = _setting("", "Read-only bearer tokens, one per line. They may read and commit.")
    admin_token_file: str = _setting("", "Bearer tokens that may also create and delete, one per line.")
    probe_listen: str = _setting("", "HOST:PORT for /healthz, /readyz and /metrics, over plain HTTP.")
    log_format: str = _setting("text", "text, or json for one JSON object per line. The log goes to standard error.")
    log_level: str = _setting("", "info, notice, warning or error. Default: notice for text, info for json.")
    shm_dir: str = _setting("/dev/shm", "A tmpfs for the memory shared with clients on this host. Empty: none.")
    shm_bytes: Size = _setting(
        min(4 * GIB, _read_memory_limit() // 4), "Shared memory for all streams. The rest goes by socket."
    )
    store: str = _setting(".feedline", "The directory or bucket URL that keeps datasets and commits.")
    data_root: Sequence[str] = _setting(
        (), "A directory or bucket URL that clients' specs may read. Repeatable; relative paths resolve in the first."
    )
    allow_bigtable: Sequence[str] = _setting((), "A glob of table names that specs may read. Repeatable.")
    plugin: Sequence[str] = _setting((), "A module or .py file whose marked functions specs may call. Repeatable.")
    executor: str = _setting(
        "", "Where compute-intensive per-row work runs: ray://HOST:PORT. Default: on this machine."
    )
    threads: int = _setting(_count_cpus(), "The number of concurrent compute tasks. The default follows the CPU quota.")
    workers: int | None = _setting(
        None, "The number of processes that serve streams. Default: one for each 16 CPUs and 8 GiB of the quota."
    )
    optimize: bool = _setting(True, "Rewrite plans to read less. Rows and states are the same either way.")
    keep_snapshots: int = _setting(100, "Labeled commits kept for each consumer, and as many unlabeled ones.")
    grace: float = _setting(5.0, "Seconds that calls get to finish when the server stops.")
    block_bytes: Size = _setting(4 * MIB, "The approximate size of the blocks that operators process.")

    max_spec_bytes: Size = _setting(256 * MIB, "The largest spec, inline arrays included.")
    max_nodes: int = _setting(2048, "The maximum number of nodes in a pipeline, counting a node once for each use.")
    max_expression_bytes: Size = _setting(32 * KIB, "The longest expression in a map or filter.")
    max_element_bytes: Size = _setting(GIB, "The largest element; a batch is one element.")
    max_files: int = _setting(10_000_000, "The maximum number of files that one source may match.")
    max_inference_bytes: Size = _setting(GIB, "How much of a text source is read to infer its column types.")
    max_image_pixels: int = _setting(
        100_000_000, "The maximum number of pixels in an image or a video frame, checked before it is decoded."
    )
    max_media_seconds: int = _setting(10_800, "The longest audio or video file, checked before it is decoded.")
    max_streams: int = _setting(1024, "The maximum number of open streams.")
    max_memory: Size = _setting(
        _read_memory_limit() // 2, "The memory for all windows and seen keys together. Default: half the memory."
    )
    max_unique_bytes: Size = _setting(8 * GIB, "The memory for the seen keys of one unique node.")
    max_key_log_bytes: Size = _setting(8 * GIB, "The store space for the seen keys of one dataset.")
    memory_cache_bytes: Size = _setting(
        min(256 * MIB, _read_memory_limit() // 8), "Decoded file contents kept in memory."
    )
    array_cache_bytes: Size = _setting(min(GIB, _read_memory_limit() // 8), "Whole .npy files kept in memory.")
    disk_cache_bytes: Size = _setting(32 * GIB, "Decoded file contents kept on disk, for shuffling.")
    bucket_cache_bytes: Size = _setting(8 * GIB, "Byte ranges of bucket objects kept on disk.")
    cursor_cache_bytes: Size = _setting(64 * MIB, "Cursor states kept in the store for each dataset, for seeking.")
    cache_dir: str = _setting("", "The directory of the disk caches. Default: the system's temporary directory.")
    cache_store: str = _setting("", "The directory or bucket URL that keeps the rows of cache(). Default: STORE/cache.")
    cache_store_bytes: Size = _setting(256 * GIB, "The size of --cache-store at which unused caches are evicted.")

    @functools.cached_property
    def worker_count(self) -> int:
        """--workers or its default. With 1, the server is a single process."""
        if self.workers is None:
            cpu_count = min(self.threads, _count_cpus()) if sys.platform == "linux" else 1
            return compute_default_worker_count(cpu_count, _read_memory_limit())
        if not 1 <= self.workers <= _MAX_WORKERS:
            raise InvalidArgumentError(f"--workers is {self.workers}; it must be from 1 to {_MAX_WORKERS}")
        if self.workers > 1 and sys.platform != "linux":
            raise InvalidArgumentError(f"--workers is {self.workers}, which requires Linux; give --workers 1")
        return self.workers

    def enforce_limit(self, limit: str, amount: int, description: str) -> None:
        """Raises ResourceExhaustedError if `amount` exceeds the setting `limit`.

        `description` precedes the amount in the message, as in "the spec has".
        """
        maximum = getattr(self, limit)
        if amount > maximum:
            format_amount = format_size if Settings.__annotations__[limit] is Size else "{:,}".format
            raise ResourceExhaustedError(
                f"{description} {format_amount(amount)}, over the limit of {format_amount(maximum)}; "
                f"the server's --{limit.replace('_', '-')} raises it"
            )


def format_size(size: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:,.2f}".rstrip("0").rstrip(".") + f" {name}"
    return f"{size} B"
