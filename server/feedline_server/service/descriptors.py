"""Budgets the process's file descriptors, so that new streams cannot take those that running streams need."""

import enum
import os
import resource

from feedline.errors import ResourceExhaustedError


class DescriptorUse(float, enum.Enum):
    """For each use, the fraction of RLIMIT_NOFILE above which it gets no descriptor. The rest is for data files."""

    #: A slot for a stream that already has one whose descriptor has not been sent.
    PREFETCHED_SLOT = 0.25
    #: A control channel, or a stream's only unsent slot.
    SHARED_MEMORY = 0.5
    #: A bulk connection. Without one, the stream shares its client's gRPC connection.
    BULK = SHARED_MEMORY
    NEW_STREAM = 0.875


def is_descriptor_available(use: DescriptorUse) -> bool:
    """A new descriptor gets the lowest free number, so that number is a lower bound on how many are open."""
    try:
        os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return False
    limit = _get_descriptor_limit()
    return limit == resource.RLIM_INFINITY or lowest_free < use.value * limit


def check_descriptors_for_new_stream() -> None:
    """Raises ResourceExhaustedError if the remaining descriptors are reserved for the running streams."""
    if not is_descriptor_available(DescriptorUse.NEW_STREAM):
        raise ResourceExhaustedError(
            f"the server uses over {DescriptorUse.NEW_STREAM.value:.0%} of its {_get_descriptor_limit():,} file "
            "descriptors, and reserves the rest for the open streams; close a stream or a client, or start the "
            "server with a higher `ulimit -n`"
        )


def _get_descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
