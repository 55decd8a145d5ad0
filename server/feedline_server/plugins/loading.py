"""Loads the functions marked with `fl.function`. Only the server's flags name modules; a spec never does."""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import itertools
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

from feedline.errors import FailedPreconditionError, FeedlineError, InvalidArgumentError
from feedline.plugins import FUNCTION_SPEC_ATTRIBUTE, FunctionSpec
from feedline_server.plugins.declared_files import DeclaredFile, open_declared_files
from feedline_server.plugins.module_sources import ModuleSource, ModuleSources, SourceLoader, replace_modules
from feedline_server.plugins.source_digest import SourceIndex

ENTRY_POINT_GROUP = "feedline.plugins"


class FunctionIdentity(NamedTuple):
    """Equal in all processes that have the same version of a function."""

    origin: str
    name: str
    version: str
    source_digest: bytes
    #: The name and the digest of each declared file.
    file_digests: tuple[tuple[str, bytes | None], ...]


class PluginFunction(NamedTuple):
    call: Callable[..., Any]
    spec: FunctionSpec
    #: What another process imports to load it: a module, `module:attribute` or the absolute path of a .py file.
    origin: str
    #: The digest of its source, and the files that it declares, both as of its import.
    source_digest: bytes = b""
    files: tuple[DeclaredFile, ...] = ()
    #: The modules that the digest covers, and one of them that is imported inside a function, if there is one.
    sources: ModuleSources = MappingProxyType({})
    deferred_import: str = ""

    @property
    def identity(self) -> FunctionIdentity:
        file_digests = tuple((file.name, file.digest) for file in self.files)
        return FunctionIdentity(self.origin, self.spec.name, self.spec.version, self.source_digest, file_digests)

    def is_same_version(self, other: PluginFunction | None) -> bool:
        return other is not None and self.identity == other.identity


#: Every version of a function that this process has loaded.
_functions: dict[FunctionIdentity, PluginFunction] = {}


def load_plugins(plugins: Sequence[str]) -> dict[str, PluginFunction]:
    """Returns the functions of the modules and files in `plugins`, and of the installed entry points, by name."""
    return index_by_name(map(load_functions, list_origins(plugins)))


def list_origins(plugins: Sequence[str]) -> list[str]:
    return [
        *(os.path.abspath(plugin) if plugin.endswith(".py") else plugin for plugin in plugins),
        *list_entry_points(),
    ]


def index_by_name(function_lists: Iterable[list[PluginFunction]]) -> dict[str, PluginFunction]:
    functions: dict[str, PluginFunction] = {}
    for function in itertools.chain.from_iterable(function_lists):
        first = functions.setdefault(function.spec.name, function)
        if first.call is not function.call and not _has_same_source(first, function):
            raise InvalidArgumentError(
                f"two functions are called {function.spec.name!r}, in {first.origin} and in {function.origin}; "
                "give one another name with name="
            )
    return functions


@functools.cache
def list_entry_points() -> list[str]:
    return sorted(point.value for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP))


def _has_same_source(first: PluginFunction, other: PluginFunction) -> bool:
    """A file that is given as a plugin and is also imported by another one is loaded twice."""
    first_code, other_code = (getattr(inspect.unwrap(function.call), "__code__", None) for function in (first, other))
    return bool(
        first_code
        and other_code
        and first_code is not other_code
        and first_code == other_code
        and first_code.co_filename == other_code.co_filename
    )


@functools.cache
def load_functions(origin: str) -> list[PluginFunction]:
    """Returns the functions of `origin` as of this process's first import of it."""
    return [*map(register_function, import_functions(origin))]


def register_function(function: PluginFunction) -> PluginFunction:
    _functions[function.identity] = function
    return function


def import_functions(origin: str, sources: ModuleSources | None = None) -> list[PluginFunction]:
    """If `origin` is a file and is among `sources`, that text is used instead of the file's."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Programs read the server's first line of output.
            functions = _collect_functions(_import_origin(origin, sources or {}), origin)
    except (Exception, SystemExit) as error:
        raise FailedPreconditionError(f"cannot load the plugin {origin}: {describe_exception(error)}") from None
    if not functions:
        raise InvalidArgumentError(f"the plugin {origin} has no marked function; put @fl.function(version=1) above one")
    return functions


def find_function(identity: FunctionIdentity, sources: ModuleSources) -> PluginFunction | None:
    """Returns this process's copy of a function. A worker whose files have another version imports `sources`.

    If that does not give the same version either, it returns the function that it gives.
    """
    if identity not in _functions:
        with contextlib.suppress(FeedlineError):
            load_functions(identity.origin)
    if identity in _functions:
        return _functions[identity]
    with replace_modules(sources):
        functions = [*map(register_function, import_functions(identity.origin, sources))]
    return next((function for function in functions if function.spec.name == identity.name), None)


def _collect_functions(imported: object, origin: str) -> list[PluginFunction]:
    if isinstance(imported, ModuleType):
        module, members = imported, dict(vars(imported))
    else:
        module_name, _, attribute = origin.partition(":")
        module, members = sys.modules[module_name], {attribute.partition(".")[0]: imported}
    get_index = functools.cache(_index_source)
    return [
        _pin_function(PluginFunction(member, spec, origin), *_find_definition(member, module, name), module, get_index)
        for name, member in members.items()
        if isinstance(spec := inspect.getattr_static(member, FUNCTION_SPEC_ATTRIBUTE, None), FunctionSpec)
    ]


def _find_definition(member: object, module: ModuleType, name: str) -> tuple[ModuleType, str]:
    """Returns the module that defines `member` and its global name there, or else `module` and `name`."""
    defining_module = sys.modules.get(getattr(member, "__module__", ""), module)
    defining_module = defining_module if defining_module.__spec__ else module
    return next(
        ((defining_module, key) for key, value in vars(defining_module).items() if value is member), (module, name)
    )


def _index_source(module: ModuleType) -> SourceIndex:
    assert module.__spec__ is not None
    return SourceIndex(module.__spec__)


def _pin_function(
    function: PluginFunction,
    module: ModuleType,
    name: str,
    origin_module: ModuleType,
    get_index: Callable[[ModuleType], SourceIndex],
) -> PluginFunction:
    spec = function.spec
    files = open_declared_files(spec.files, Path(module.__file__ or "").absolute().parent)
    declarations = ascii((spec.per, spec.inputs, sorted(file.name for file in files))).encode()
    code_digest, deferred_import = get_index(module).analyze_name(name)
    source_digest = hashlib.blake2b(code_digest + declarations, digest_size=16).digest()
    sources = {**get_index(origin_module).list_sources(), **get_index(module).list_sources()}
    return function._replace(source_digest=source_digest, files=files, sources=sources, deferred_import=deferred_import)


def _import_origin(origin: str, sources: ModuleSources) -> object:
    is_file = origin.endswith(".py")
    directory = os.path.dirname(origin) if is_file else os.getcwd()
    if directory not in sys.path and (is_file or origin not in list_entry_points()):
        sys.path.append(directory)  # Last, so that nothing in it can shadow an installed package.
    if not is_file:
        return pkgutil.resolve_name(origin if ":" in origin else origin + ":")
    # A generated name avoids collisions: a plugin can be called tokenize.py or random.py.
    name = "feedline_plugin_" + hashlib.blake2b(os.fsencode(origin), digest_size=8).hexdigest()
    # Cached bytecode would miss an edit within the same second that keeps the file's size.
    source = sources.get(name) or ModuleSource(origin, Path(origin).read_bytes())
    spec = importlib.util.spec_from_file_location(name, origin, loader=SourceLoader(source))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(source.text, origin, "exec", dont_inherit=True), vars(module))
    return module


def describe_exception(error: BaseException) -> str:
    """Returns the exception's type and message, with the line of the plugin that caused it."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not _is_loader_file(frame.filename)]
    plugin_frames = [frame for frame in user_frames if frame.filename == user_frames[0].filename]
    location = (
        f" ({os.path.basename(plugin_frames[-1].filename)}, line {plugin_frames[-1].lineno})" if plugin_frames else ""
    )
    return f"{type(error).__name__}: {error}".removesuffix(": ") + location


def _is_loader_file(file: str) -> bool:
    return file.startswith((os.path.dirname(__file__), "<frozen")) or file in (importlib.__file__, pkgutil.__file__)
