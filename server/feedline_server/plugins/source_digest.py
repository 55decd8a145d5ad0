"""The digest of the code that a plugin's function depends on. Datasets pin it, so its form must not change.

It covers the top-level statements that define the function and, transitively, the global names that those use. Imports
are followed within the plugin's package and to the modules beside it, but not into other libraries.
"""

import ast
import hashlib
import importlib.util
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.machinery import SOURCE_SUFFIXES, ModuleSpec, PathFinder

from feedline_server.plugins.module_sources import ModuleSource, ModuleSources
from feedline_server.plugins.statements import DottedName, Statement, parse_statements

#: Built-in functions through which code can reach any global name.
_DYNAMIC_LOOKUPS = {"globals", "eval", "exec"}
_LIBRARY_DIRECTORIES = ("site-packages", "dist-packages")

#: A module's name, and a name in it. An empty DottedName stands for the whole module.
type _Reference = tuple[str, DottedName]


class _Module:
    def __init__(self, spec: ModuleSpec) -> None:
        self.spec = spec
        self.statements: list[Statement] = []
        #: The whole file of a module that has no source.
        self.binary = b""
        self.source: ModuleSource | None = None
        if spec.origin and (get_data := getattr(spec.loader, "get_data", None)):
            if spec.origin.endswith(tuple(SOURCE_SUFFIXES)):
                self.source = ModuleSource(spec.origin, get_data(spec.origin))
                self.statements = parse_statements(self.source.text)
            else:
                self.binary = get_data(spec.origin)
        #: For each global name, the statements that bind it, and those that may mutate it during the import.
        self.binders: dict[str, list[Statement]] = defaultdict(list)
        self.mutators: dict[str, list[Statement]] = defaultdict(list)
        for statement in self.statements:
            for name in statement.bound_names:
                self.binders[name].append(statement)
        self._module_aliases = {
            alias.asname or alias.name.partition(".")[0]
            for statement in self.statements
            for node in statement.imports
            if isinstance(node, ast.Import)
            for alias in node.names
        }
        for statement in self.statements:
            for name in self._find_mutated_names(statement):
                self.mutators[name].append(statement)

    def _find_mutated_names(self, statement: Statement) -> set[str]:
        """Includes what the module's own functions mutate when the statement calls them."""
        names = statement.find_mutated_names(in_calls=False)
        names |= statement.find_decorator_owners() - self._module_aliases
        pending, visited = statement.find_called_names(in_calls=False), set()
        while pending:
            visited.add(callee := pending.pop())
            for definition in self.binders[callee]:
                names |= definition.find_mutated_names(in_calls=True)
                pending |= definition.find_called_names(in_calls=True) - visited
        return names


class SourceIndex:
    """The source of one loaded module, and of the local modules that it imports, each read once."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._root = spec.name
        self._modules: dict[str, _Module | None] = {spec.name: _Module(spec)}
        self._package = spec.name.partition(".")[0]
        self._directory = _get_import_directory(spec if spec.name == self._package else _find_top_level(self._package))

    def list_sources(self) -> ModuleSources:
        """Returns the modules that have been read so far."""
        return {name: module.source for name, module in self._modules.items() if module and module.source}

    def analyze_name(self, name: str) -> tuple[bytes, str]:
        """Returns the digest of the global `name`, or of the whole module if no statement binds that name.

        It also returns the name of a local module that this code imports inside a function, or "".
        """
        root = self._modules[self._root]
        assert root is not None
        pending: set[_Reference] = {(self._root, (name,) if root.binders[name] else ())}
        visited: set[_Reference] = set()
        used: dict[_Module, set[Statement]] = defaultdict(set)
        while pending:
            visited.add(reference := pending.pop())
            if module := self._find_module(reference[0]):
                statements, references = self._resolve_name(module, reference[1])
                for statement in set(statements) - used[module]:
                    used[module].add(statement)
                    references += _find_dependencies(module, statement)
                pending.update(set(references) - visited)
        parts = sorted(filter(None, (_serialize_module(module, statements) for module, statements in used.items())))
        deferred_imports = (
            imported_name
            for module, statements in used.items()
            for statement in statements
            if statement.is_function or isinstance(statement.node, ast.ClassDef)
            for reference in statement.find_references()
            for imported_name, _ in _follow_imports(module, statement, reference)
            if self._find_module(imported_name)
        )
        return hashlib.blake2b(b"\0".join(parts), digest_size=16).digest(), min(deferred_imports, default="")

    def _resolve_name(self, module: _Module, name: DottedName) -> tuple[list[Statement], list[_Reference]]:
        """Returns the statements that define `name`, and the names in other modules that it may refer to."""
        if not name:
            return module.statements, [
                (module.spec.name, (bound_name,))
                for statement in module.statements
                for bound_name in statement.bound_names
            ]
        statements = module.binders[name[0]] + module.mutators[name[0]]
        references = [
            reference
            for statement in module.statements
            if statement in module.binders[name[0]] or _is_star_import(statement.node)
            for reference in _follow_imports(module, statement, name)
        ]
        if module.spec.submodule_search_locations is not None:
            references.append((f"{module.spec.name}.{name[0]}", name[1:]))
        return statements, references

    def _find_module(self, name: str) -> _Module | None:
        """Returns the module if it is local, and otherwise None. It imports nothing."""
        if name not in self._modules:
            parent_name = name.rpartition(".")[0]
            if parent_name:
                parent = self._find_module(parent_name)
                directories = parent and parent.spec.submodule_search_locations
                loaded_spec = getattr(sys.modules.get(name), "__spec__", None)
                spec = (loaded_spec or PathFinder.find_spec(name, list(directories))) if directories else None
            else:
                spec = _find_top_level(name)
                is_beside = self._directory is not None and _get_import_directory(spec) == self._directory
                spec = spec if name == self._package or (is_beside and name != "feedline") else None
            self._modules[name] = _Module(spec) if spec else None
        return self._modules[name]


def _find_dependencies(module: _Module, statement: Statement) -> Iterator[_Reference]:
    if statement.global_names & _DYNAMIC_LOOKUPS:
        yield module.spec.name, ()
    for name in statement.find_references():
        if name[0] in statement.global_names:
            yield module.spec.name, name
        yield from _follow_imports(module, statement, name)  # For an import inside a function.


def _follow_imports(module: _Module, statement: Statement, name: DottedName) -> Iterator[_Reference]:
    """Yields what `name` refers to through the imports in `statement`."""
    for node in statement.imports:
        (alias,) = node.names
        if isinstance(node, ast.Import):
            top_level = alias.name.partition(".")[0]
            if name[0] == (alias.asname or top_level):
                yield (alias.name if alias.asname else top_level), name[1:]
        elif alias.name == "*" or name[0] == (alias.asname or alias.name):
            try:
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.spec.parent)
            except ImportError:
                continue
            yield source, (name if alias.name == "*" else (alias.name, *name[1:]))


def _is_star_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and node.names[0].name == "*"


def _serialize_module(module: _Module, used: set[Statement]) -> bytes:
    """The order of the statements counts only among those that touch a name that is written more than once."""
    texts = {statement: statement.serialize() for statement in module.statements if statement in used}
    ordered: set[Statement] = set()
    for name in {name for statement in used for name in statement.global_names}:
        if len(writers := {*module.binders[name], *module.mutators[name]}) > 1:
            ordered |= writers | {reader for reader in used if name in reader.global_names and not reader.is_function}
    lines = sorted(texts.values()) + [text for statement, text in texts.items() if statement in ordered]
    return module.binary + "\n".join(lines).encode()


def _find_top_level(name: str) -> ModuleSpec | None:
    return getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)


def _get_import_directory(spec: ModuleSpec | None) -> str | None:
    """Returns the directory of a top-level module or package, unless that is where libraries are installed."""
    path = spec and next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
    directory = os.path.dirname(os.path.abspath(path)) if path else ""
    return directory if directory and os.path.basename(directory) not in _LIBRARY_DIRECTORIES else None
