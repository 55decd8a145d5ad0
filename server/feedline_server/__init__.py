"""Feedline's server. Run it with `feedline serve`, or privately with `embedded()`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline_server.cli.embedded import embedded

__all__ = ["embedded"]


def __getattr__(name: str) -> Any:
    """Imports `embedded` on use, because the workers of chat templates need neither gRPC nor NumPy."""
    if name != "embedded":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from feedline_server.cli.embedded import embedded

    return embedded
