"""One commit of a dataset repository on the Hugging Face Hub. Its endpoint, token and cache are huggingface_hub's."""

import contextlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import huggingface_hub as hub
from huggingface_hub import errors, utils
from huggingface_hub.hf_api import RepoFile

from feedline.errors import FeedlineError, NotFoundError, PermissionDeniedError, UnavailableError
from feedline_server.fs.hub_urls import HubUrl
from feedline_server.runtime.scheduler import blocking

_TIMEOUT_SECONDS = 30

utils.disable_progress_bars()


def resolve_commit(url: HubUrl) -> str:
    """Returns the commit that the URL's branch or tag names now."""
    revision = "refs/convert/parquet" if url.revision == "~parquet" else unquote(url.revision) or None
    with _translate_errors(str(url)):
        info = hub.HfApi().dataset_info(url.repository, revision=revision, timeout=_TIMEOUT_SECONDS, expand=["sha"])
    return str(info.sha)


class HubRepository:
    """It lists files as a Bucket does. A file's ETag is its Git object id."""

    def __init__(self, url: HubUrl) -> None:
        self.url, self._name = str(url._replace(path="")), url.repository
        self._options: dict[str, Any] = {"repo_type": "dataset", "revision": url.revision}

    def head_object(self, key: str) -> dict[str, Any] | None:
        with _translate_errors(f"{self.url}/{key}"):
            entries = hub.HfApi().get_paths_info(self._name, [key], **self._options)
        files = (entry for entry in entries if isinstance(entry, RepoFile))
        return next(({"size": file.size, "e_tag": file.blob_id} for file in files), None)

    def list_objects(self, prefix: str, recursive: bool) -> list[tuple[str, int | None, str | None]]:
        with _translate_errors(f"{self.url}/{prefix}"), contextlib.suppress(errors.EntryNotFoundError):
            return [
                (entry.path, entry.size, entry.blob_id) if isinstance(entry, RepoFile) else (entry.path, None, None)
                for entry in hub.HfApi().list_repo_tree(
                    self._name, prefix or None, recursive=recursive, **self._options
                )
            ]
        return []

    def find_cached_file(self, key: str) -> str | None:
        """Returns the local path of a file that has been downloaded."""
        path = hub.try_to_load_from_cache(self._name, key, **self._options)
        return path if isinstance(path, str) else None

    def download_file(self, key: str) -> str:
        """Returns the file's local path. Processes that share the cache wait for one download."""
        with _translate_errors(f"{self.url}/{key}"):
            return str(hub.hf_hub_download(self._name, key, **self._options))

    def fetch_range(self, key: str, start: int, stop: int) -> bytes:
        url, headers = hub.hf_hub_url(self._name, key, **self._options), utils.build_hf_headers()
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with _translate_errors(f"{self.url}/{key}"):
            response = utils.http_backoff("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS)
            utils.hf_raise_for_status(response)
        return bytes(response.content if response.status_code == 206 else response.content[start:stop])


@contextlib.contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    try:
        with blocking():
            yield
    except FeedlineError:
        raise
    except errors.GatedRepoError:
        raise PermissionDeniedError(
            f"{url} is gated; accept its terms on the Hub, and set the server's HF_TOKEN"
        ) from None
    except errors.RepositoryNotFoundError:
        raise NotFoundError(f"the repository of {url} does not exist, or needs the server's HF_TOKEN") from None
    except errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError:
        raise NotFoundError(f"{url} does not exist: check its revision and its path") from None
    except Exception as error:  # The HTTP and Xet clients have no common exception type.
        is_refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403)
        error_type = PermissionDeniedError if is_refused else UnavailableError
        raise error_type(f"cannot read {url}: {' '.join(str(error).split())}") from None
