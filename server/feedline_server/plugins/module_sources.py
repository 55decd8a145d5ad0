"""Imports modules from given source text, whatever their files and cached bytecode contain."""

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

#: A plugin may be in the directory of a checkout, but these are never imported again.
_OWN_PACKAGES = {"feedline", "feedline_server"}


class ModuleSource(NamedTuple):
    path: str
    text: bytes


#: By module name.
type ModuleSources = Mapping[str, ModuleSource]


class SourceLoader(importlib.abc.SourceLoader):
    def __init__(self, source: ModuleSource) -> None:
        self._source = source

    def get_filename(self, fullname: str) -> str:
        return self._source.path

    def get_data(self, path: str) -> bytes:
        return self._source.text if path == self._source.path else Path(path).read_bytes()


class _SourceFinder(importlib.abc.MetaPathFinder):
    def __init__(self, sources: ModuleSources) -> None:
        self._sources = sources

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        source = self._sources.get(fullname)
        return source and importlib.util.spec_from_file_location(fullname, source.path, loader=SourceLoader(source))


def read_current_sources(sources: ModuleSources) -> ModuleSources:
    """Returns what the files of `sources` contain now. It omits those that are gone."""
    paths = {name: Path(source.path) for name, source in sources.items()}
    return {name: ModuleSource(str(path), path.read_bytes()) for name, path in paths.items() if path.exists()}


@contextlib.contextmanager
def replace_modules(sources: ModuleSources) -> Iterator[None]:
    """In the block, importing the packages of `sources` gives new modules. If it fails, the old ones are restored.

    Functions of the old modules keep their own globals.
    """
    packages = {name.partition(".")[0] for name in sources} - _OWN_PACKAGES

    def remove_modules() -> dict[str, object]:
        return {name: sys.modules.pop(name) for name in [*sys.modules] if name.partition(".")[0] in packages}

    old_modules, finder = remove_modules(), _SourceFinder(sources)
    importlib.invalidate_caches()
    sys.meta_path.insert(0, finder)
    try:
        yield
    except BaseException:
        remove_modules()
        sys.modules.update(old_modules)  # type: ignore[arg-type]
        raise
    finally:
        sys.meta_path.remove(finder)
