"""The top-level statements of a module: which global names each reads and writes, and its canonical form."""

import ast
import functools
import symtable
from collections.abc import Iterator
from typing import Any

_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)
_MAIN_GUARD = "__name__ == '__main__'"
#: Options of `fl.function` that do not decide the results, or that are pinned separately.
_UNPINNED_OPTIONS = ("version", "processes", "files")

#: A name and the attributes that follow it, as in ("np", "random", "seed").
type DottedName = tuple[str, ...]


class Statement:
    def __init__(self, node: ast.stmt) -> None:
        self.node = node
        self.is_function = isinstance(node, _FUNCTION_NODES)
        #: The import statements at any depth.
        self.imports = [child for child in ast.walk(node) if isinstance(child, ast.Import | ast.ImportFrom)]

    @functools.cached_property
    def _scopes(self) -> list[symtable.SymbolTable]:
        scopes = [symtable.symtable(ast.unparse(self.node), "<plugin>", "exec")]
        for scope in scopes:
            scopes += scope.get_children()
        return scopes

    @functools.cached_property
    def global_names(self) -> set[str]:
        """The global names that appear anywhere in it."""
        return {symbol.get_name() for scope in self._scopes for symbol in scope.get_symbols() if symbol.is_global()}

    @functools.cached_property
    def bound_names(self) -> set[str]:
        """The names that it binds in the module's scope."""
        symbols = self._scopes[0].get_symbols()
        return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}

    def find_references(self) -> set[DottedName]:
        """Returns every use of a name, global or local."""
        nodes = list(ast.walk(self.node))
        prefixes = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        return {name for node in nodes if node not in prefixes and (name := _get_dotted_name(node))}

    def find_mutated_names(self, in_calls: bool) -> set[str]:
        """The global names that it may rebind or mutate when it is executed, or with `in_calls` when it is called."""
        names = set()
        for node in self._walk(in_calls):
            targets: list[ast.AST] = []
            if isinstance(node, ast.Global):
                names.update(node.names)
            elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                targets = [node]
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                targets = _get_mutable_operands(node.value)
            names.update(filter(None, map(_get_root_name, targets)))
        return names & self.global_names

    def find_decorator_owners(self) -> set[str]:
        """Returns the root names of attribute decorators: `registry` for `@registry.register`."""
        decorators = (
            decorator for node in self._walk(in_calls=False) for decorator in getattr(node, "decorator_list", [])
        )
        names = (
            _get_dotted_name(decorator.func if isinstance(decorator, ast.Call) else decorator)
            for decorator in decorators
        )
        return {name[0] for name in names if len(name) > 1}

    def find_called_names(self, in_calls: bool) -> set[str]:
        """The global names that it calls when it is executed, or with `in_calls` when it is called."""
        callees: list[ast.expr] = []
        for node in self._walk(in_calls):
            callees += [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
            callees += node.bases if isinstance(node, ast.ClassDef) else []  # For __init_subclass__.
        return set(filter(None, map(_get_root_name, callees))) & self.global_names

    def _walk(self, in_calls: bool) -> Iterator[ast.AST]:
        pending: list[ast.AST] = [self.node]
        while pending:
            yield (node := pending.pop())
            if in_calls or not isinstance(node, _FUNCTION_NODES):
                pending += ast.iter_child_nodes(node)
            else:
                pending += node.decorator_list

    def serialize(self) -> str:
        return ascii(_canonicalize(self.node))


def parse_statements(source: bytes) -> list[Statement]:
    """Returns the statements without docstrings and the `__main__` block, with one statement per imported name."""
    tree = _Normalizer().visit(ast.parse(source))
    return [Statement(node) for node in tree.body]


class _Normalizer(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_If(self, node: ast.If) -> Any:
        is_main_guard = ast.unparse(node.test) == _MAIN_GUARD and not node.orelse
        return None if is_main_guard else self.generic_visit(node)

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        return [ast.Import([alias]) for alias in node.names]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if _is_marker(node):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in _UNPINNED_OPTIONS]
        return self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Keeps the tree valid where a block has lost its only statement."""
        blocks = [name for name in ("body", "finalbody") if getattr(node, name, None)]
        super().generic_visit(node)
        for name in blocks:
            setattr(node, name, getattr(node, name) or [ast.Pass()])
        return node


def _get_mutable_operands(call: ast.Call) -> list[ast.AST]:
    """A call whose result is discarded may mutate its arguments and the object whose method it is."""
    if _get_dotted_name(call.func) == ("print",):
        return []
    method = [call.func] if isinstance(call.func, ast.Attribute) else []
    return [*method, *call.args, *(keyword.value for keyword in call.keywords)]


def _is_marker(call: ast.Call) -> bool:
    """Whether it looks like `fl.function(version=...)`."""
    name = _get_dotted_name(call.func)
    return name[-1:] == ("function",) and any(keyword.arg == "version" for keyword in call.keywords)


def _get_dotted_name(node: ast.AST) -> DottedName:
    """Returns () if `node` is not a name followed by attributes."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    return (node.id, *attributes) if isinstance(node, ast.Name) else ()


def _get_root_name(node: ast.AST) -> str | None:
    """Returns `table` for `table[key].append(value)`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _canonicalize(value: Any) -> Any:
    """Omits positions and empty fields, so that a field that a later Python version adds changes nothing."""
    if isinstance(value, ast.Constant):
        return ascii(value.value)
    if isinstance(value, ast.AST):
        # A t-string's `str` is the source text of its expression.
        fields = ((name, field) for name, field in sorted(ast.iter_fields(value)) if field and name != "str")
        return type(value).__name__, [(name, _canonicalize(field)) for name, field in fields]
    return [_canonicalize(item) for item in value] if isinstance(value, list) else value
