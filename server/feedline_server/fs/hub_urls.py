"""The URLs of dataset repositories on the Hugging Face Hub: hf://datasets/OWNER/NAME@REVISION/PATH."""

import os
import re
from typing import NamedTuple, Self

from feedline.errors import InvalidArgumentError

_SCHEME = "hf://"
_URL = re.compile(
    r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?", re.ASCII | re.DOTALL
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubUrl(NamedTuple):
    repository: str
    #: Empty for the default branch.
    revision: str
    path: str

    @classmethod
    def parse(cls, url: str) -> Self:
        if not (match := _URL.fullmatch(url)):
            raise InvalidArgumentError(f"{url!r} is not a Hub URL; write hf://datasets/OWNER/NAME@REVISION/PATH")
        return cls(*match.groups(""))

    @property
    def is_pinned(self) -> bool:
        return _COMMIT.fullmatch(self.revision) is not None

    def __str__(self) -> str:
        return (
            f"{_SCHEME}datasets/{self.repository}{self.revision and '@'}{self.revision}{self.path and '/'}{self.path}"
        )


def is_hub_url(path: str) -> bool:
    return path.startswith(_SCHEME)


def normalize_hub_url(url: str) -> str:
    return _SCHEME + os.path.normpath("/" + url.removeprefix(_SCHEME).lstrip("/"))[1:]


def remove_revision(path: str) -> str:
    """Returns any other path as it is."""
    return str(HubUrl.parse(path)._replace(revision="")) if _URL.fullmatch(path) else path
