"""The directories and bucket prefixes that a spec may read."""

import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from feedline.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from feedline_server.common.extras import require_extra
from feedline_server.common.settings import Settings
from feedline_server.fs.hub_urls import HubUrl, is_hub_url, normalize_hub_url, remove_revision

if TYPE_CHECKING:
    from feedline_server.fs.bucket import Bucket
    from feedline_server.fs.hub import HubRepository

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://")
_URL = re.compile(r"((?:s3|gs|az)://[a-zA-Z0-9][\w.-]*)(?:/(.*))?", re.ASCII | re.DOTALL)


def is_url(path: str) -> bool:
    return _SCHEME.match(path) is not None


def split_url(url: str) -> tuple[str, str]:
    """Returns the bucket's URL and the key or prefix in it. Keys are not unescaped: % and # are literal."""
    match = _URL.fullmatch(url)
    if not match:
        raise InvalidArgumentError(
            f"{url!r} is not a bucket URL; write s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH"
        )
    return match[1], os.path.normpath("/" + (match[2] or "").lstrip("/"))[1:]


def normalize_path(path: str) -> str:
    """Removes `.`, `..` and redundant slashes."""
    if is_hub_url(path):
        return normalize_hub_url(path)
    return "/".join(filter(None, split_url(path))) if is_url(path) else os.path.normpath(path)


def join_path(directory: str, path: str) -> str:
    """Returns the normalized `path`. If it is relative, it is in the absolute `directory`."""
    if not path or "\0" in path:
        raise InvalidArgumentError(f"{path!r} is not a path")
    return normalize_path(path if path[0] == "/" or is_url(path) else f"{directory.rstrip('/')}/{path}")


class DataRoots:
    def __init__(self, directories: Iterable[str], settings: Settings) -> None:
        """Relative paths resolve against the first of `directories`."""
        self.settings = settings
        self.directories = tuple(map(_get_real_path, directories))
        self._prefixes = tuple(os.path.join(directory, "") for directory in self.directories)
        self._buckets: dict[str, Bucket] = {}
        for directory in self.directories:
            if not is_url(directory) and not os.path.isdir(directory):
                raise NotFoundError(f"--data-root {directory} is not a directory")
            if remove_revision(directory) != directory and not HubUrl.parse(directory).is_pinned:
                raise InvalidArgumentError(f"--data-root {directory} names a branch; give a commit, or no revision")

    def contains(self, real_path: str) -> bool:
        """Returns whether a path without symbolic links is under a root. A root without a revision covers all."""
        return any((path + "/").startswith(self._prefixes) for path in (real_path, remove_revision(real_path)))

    def resolve_path(self, path: str) -> str:
        """Returns the real path of an absolute path or URL. Raises PermissionDeniedError if no root contains it."""
        real_path = _get_real_path(path)
        if not self.contains(real_path):
            reason = (
                f"is outside the data roots ({', '.join(self.directories)})"
                if self.directories
                else "is under no data root"
            )
            link_note = "" if real_path == normalize_path(path) else ", once links are followed,"
            raise PermissionDeniedError(
                f"{path!r}{link_note} {reason}; start the server with --data-root for its directory"
            )
        return real_path

    def locate_object(self, url: str) -> tuple[Bucket, str]:
        """Returns the bucket and key of `url`. Raises PermissionDeniedError if no root contains it."""
        bucket_url, key = split_url(self.resolve_path(url))
        if bucket_url not in self._buckets:
            from feedline_server.fs.bucket import Bucket

            self._buckets.setdefault(bucket_url, Bucket(bucket_url))
        return self._buckets[bucket_url], key

    def locate_repository(self, url: str) -> tuple[HubRepository, str]:
        """As `locate_object`, for a Hub URL with a commit."""
        with require_extra("hub"):
            from feedline_server.fs.hub import HubRepository

        if not (parsed := HubUrl.parse(self.resolve_path(url))).is_pinned:
            raise InvalidArgumentError(f"{url!r} needs a commit as its revision here")
        return HubRepository(parsed), parsed.path

    def pin_revision(self, path: str, commits: dict[HubUrl, str]) -> str:
        """Replaces the branch or tag of a Hub URL by its commit. `commits` has those that were already looked up."""
        if not is_hub_url(path) or (url := HubUrl.parse(self.resolve_path(path))).is_pinned:
            return path
        with require_extra("hub"):
            from feedline_server.fs.hub import resolve_commit

        if (repository := url._replace(path="")) not in commits:
            commits[repository] = resolve_commit(repository)
        return str(url._replace(revision=commits[repository]))


def _get_real_path(path: str) -> str:
    return normalize_path(path) if is_url(path) else os.path.realpath(path)
