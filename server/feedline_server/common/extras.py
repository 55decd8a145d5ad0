"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from feedline.errors import FailedPreconditionError


@contextmanager
def require_extra(name: str) -> Iterator[None]:
    """Converts an ImportError in the block to an error that names the package's extra."""
    try:
        yield
    except ImportError as error:
        raise FailedPreconditionError(f"{error}; on the server, pip install 'feedline[{name}]'") from None
