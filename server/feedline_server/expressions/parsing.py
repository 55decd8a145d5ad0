"""Translates an expression's source to a term. Python's parser reads the source, which is never executed."""

import ast
import dataclasses
import difflib
import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.schema import Schema
from feedline_server.common.settings import Settings
from feedline_server.common.validation import require_column
from feedline_server.expressions import arithmetic, conditionals, indexing, nulls, shaping, temporal
from feedline_server.expressions.functions import FUNCTIONS, OPERATORS, VARIADIC_LIST_INDEX, Function, concat_as_strings
from feedline_server.expressions.random_numbers import RANDOM_FUNCTIONS
from feedline_server.expressions.terms import (
    ExpressionError,
    Term,
    get_constant_bytes,
    make_expression_error,
    make_literal,
)

_MAX_DEPTH = 150
#: High enough to match a typo, but not another function: `median` must not suggest `mean`.
_MIN_SUGGESTION_SIMILARITY = 0.85
_NAMED_CONSTANTS = {"nan": math.nan, "inf": math.inf, "pi": math.pi}


def parse_expression(source: str, settings: Settings) -> ast.expr:
    settings.enforce_limit("max_expression_bytes", len(source.encode()), "an expression has")
    depth_error = make_expression_error(
        source, f"it is nested more than {_MAX_DEPTH} deep; split it over several nodes"
    )
    try:
        tree = ast.parse(_enclose_in_brackets(source), mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise make_expression_error(source, f"it is not an expression: {getattr(error, 'msg', error)}") from None
    except RecursionError, MemoryError:
        raise depth_error from None
    if not isinstance(tree, ast.List) or len(tree.elts) != 1:
        raise make_expression_error(source, "it must be exactly one expression")
    level: list[ast.AST] = [tree]
    for _ in range(_MAX_DEPTH + 2):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise depth_error
    return tree.elts[0]


def _enclose_in_brackets(source: str) -> str:
    """In brackets an expression may span lines, as it does in a YAML block."""
    return f"[{source}\n]"


def check_operator_precedence(source: str, settings: Settings) -> None:
    """Python reads `x > 1 & x < 3` as `x > (1 & x) < 3`, which is never what was meant."""
    lines = _enclose_in_brackets(source).encode().splitlines()
    chains = (node for node in ast.walk(parse_expression(source, settings)) if isinstance(node, ast.Compare))
    for middle in (child for chain in chains for child in chain.comparators[:-1]):
        is_bitwise = isinstance(middle, ast.BinOp) and isinstance(middle.op, ast.BitAnd | ast.BitOr | ast.BitXor)
        if is_bitwise and not lines[middle.lineno - 1][: middle.col_offset].rstrip().endswith(b"("):
            raise make_expression_error(
                source.strip(),
                "&, | and ^ bind before comparisons; join comparisons with `and` and `or`, or put each in brackets",
            )


def canonicalize(node: Any) -> str:
    """Returns a form of the syntax tree that does not depend on whitespace, quotes or the Python version."""
    if isinstance(node, list):
        return f"[{','.join(map(canonicalize, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (canonicalize(value) for name, value in ast.iter_fields(node) if name not in ("ctx", "kind"))
    return f"{type(node).__name__}({','.join(fields)})"


class TermBuilder:
    """Builds terms from the allowed syntax, and raises InvalidArgumentError for any other."""

    def __init__(self, source: str, schema: Schema, settings: Settings, is_new: bool) -> None:
        self._source, self._schema, self._settings, self._is_new = source, schema, settings, is_new
        #: The columns that the terms built so far refer to.
        self.required_columns: set[str] = set()
        self.random_call_count = 0

    def build_term(self, node: ast.expr) -> Term:
        try:
            with np.errstate(all="ignore"):
                term = self._translate(node)
        except ExpressionError as error:
            raise self._make_error(node, error) from None
        # Only a chain of comparisons computes a term twice, but nested chains double the work each time.
        if term.step_count > self._settings.max_expression_bytes:
            raise self._make_error(node, f"it takes {term.step_count:,} steps; write chained comparisons with `and`")
        self._settings.enforce_limit("max_element_bytes", term.total_bytes, "for each element, an expression computes")
        return term

    def _make_error(self, node: ast.expr, reason: object) -> InvalidArgumentError:
        return make_expression_error(
            ast.get_source_segment(_enclose_in_brackets(self._source), node) or self._source, reason
        )

    def _translate(self, node: ast.expr) -> Term:
        match node:
            case ast.Constant(value):
                return make_literal(value)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() as value)):
                return make_literal(-value)
            case ast.Name(name):
                return (
                    make_literal(_NAMED_CONSTANTS[name])
                    if name in _NAMED_CONSTANTS and name not in self._schema
                    else self._build_column_reference(name)
                )
            case ast.UnaryOp(op, operand):
                return self._apply_weakly_typed_operator(op, self.build_term(operand))
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return self._apply_weakly_typed_operator(op, self.build_term(left), self.build_term(right))
            case ast.BoolOp(op, values):
                return self._join_balanced(op, [self.build_term(child) for child in values])
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                is_null = self._apply("Is", arithmetic.is_null, self.build_term(left))
                return is_null if isinstance(op, ast.Is) else conditionals.logical_not(is_null)
            case ast.Compare(left, ops, others) if all(type(op) in OPERATORS for op in ops):
                terms = [self.build_term(child) for child in (left, *others)]
                comparisons = [self._apply_operator(op, *terms[index : index + 2]) for index, op in enumerate(ops)]
                return self._join_balanced(ast.And(), comparisons)
            case ast.IfExp(test, body, orelse):
                return self._apply(
                    "where", conditionals.where, self.build_term(test), self.build_term(body), self.build_term(orelse)
                )
            case ast.List(items) | ast.Tuple(items):
                terms = [self.build_term(child) for child in items]
                return _propagate_weak_typing(self._apply("stack", shaping.stack, *terms), terms)
            case ast.JoinedStr(parts):
                return self._apply("JoinedStr", concat_as_strings, make_literal(""), *map(self.build_term, parts))
            case ast.FormattedValue(inner, -1, None):
                return self.build_term(inner)
            case ast.Subscript(inner, key):
                keys = key.elts if isinstance(key, ast.Tuple) else [key]
                subject, indices = self.build_term(inner), [self._build_index_key(child) for child in keys]
                return self._apply("Subscript", lambda x: indexing.apply_subscript(x, indices), subject)
            case ast.Call(ast.Name("col"), [name], []):
                return self._build_column_reference(
                    get_constant_bytes(self.build_term(name), "a column's name").decode(errors="replace")
                )
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np"), name), arguments, keywords):
                return self._build_call(name, arguments, keywords)
            case ast.Call(ast.Attribute(subject, name), arguments, keywords):
                return self._build_call(name, [subject, *arguments], keywords)
            case ast.Attribute():
                raise ExpressionError("attributes are not allowed; write a column with a dot in its name as col('a.b')")
        raise ExpressionError(
            "this is not allowed: an expression has only columns, constants, operators, slices and the built-in "
            "functions. For other code, use apply"
        )

    def _build_column_reference(self, name: str) -> Term:
        try:
            require_column(name, self._schema)
        except InvalidArgumentError as error:
            raise ExpressionError(
                f"{error}. A string needs quotes, and a name that is not an identifier needs col('...')"
            ) from None
        self.required_columns.add(name)
        return Term(self._schema[name], lambda context: context.block.columns[name])

    def _apply_weakly_typed_operator(self, op: ast.AST, *terms: Term) -> Term:
        return _propagate_weak_typing(self._apply_operator(op, *terms), terms)

    def _apply_operator(self, op: ast.AST, *terms: Term) -> Term:
        return self._apply(type(op).__name__, OPERATORS[type(op)], *terms)

    def _join_balanced(self, op: ast.AST, terms: list[Term]) -> Term:
        """Builds a long `and` or `or` as a balanced tree, to limit the recursion depth."""
        if not (half := len(terms) // 2):
            return terms[0]
        return self._apply_operator(op, self._join_balanced(op, terms[:half]), self._join_balanced(op, terms[half:]))

    def _apply(self, operation: str, function: Function, /, *arguments: Term | None, **keywords: Term) -> Term:
        """Calls `function`, and sets the result's `unit` and `is_filled`.

        `operation` is the name of a built-in function, or of the syntax's class in `ast`.
        """
        operands = [term for term in (*arguments, *keywords.values()) if term is not None]
        if self._is_new:
            temporal.require_same_resolution(operation, operands)
            nulls.require_unfilled(operation, operands)
        operands = temporal.parse_literals(operation, operands)
        remaining = iter(operands)
        positional = [None if term is None else next(remaining) for term in arguments]
        result = function(*positional, **dict(zip(keywords, remaining, strict=True)))
        column_type = dataclasses.replace(
            result.column_type,
            unit=temporal.infer_unit(operation, operands, result),
            is_filled=nulls.infer_filled(operation, operands, result),
        )
        return dataclasses.replace(result, column_type=column_type)

    def _build_index_key(self, node: ast.expr) -> indexing.IndexKey:
        if isinstance(node, ast.Slice):
            return indexing.Slice(
                *(self.build_term(end) if end else None for end in (node.lower, node.upper, node.step))
            )
        if isinstance(node, ast.Constant) and (node.value is None or node.value is ...):
            return node.value
        return self.build_term(node)

    def _build_call(self, name: str, arguments: list[ast.expr], keywords: list[ast.keyword]) -> Term:
        if name not in FUNCTIONS:
            matches = difflib.get_close_matches(name[:50].lower(), FUNCTIONS, 1, _MIN_SUGGESTION_SIMILARITY)
            hint = f"did you mean {matches[0]}?" if matches else f"the functions are {', '.join(sorted(FUNCTIONS))}"
            raise ExpressionError(f"the function {name[:50]!r} is not allowed; {hint}")
        if (index := VARIADIC_LIST_INDEX.get(name, len(arguments))) < len(arguments):
            if isinstance(list_node := arguments[index], ast.List | ast.Tuple) and index + 1 == len(arguments):
                arguments = [*arguments[:index], *list_node.elts]
            elif isinstance(list_node, ast.List | ast.Tuple) and not index:
                raise ExpressionError("it takes one list of values, and then only axis=")
        terms = [
            None if name == "clip" and index and _is_none(argument) else self.build_term(argument)
            for index, argument in enumerate(arguments)
        ]
        keyword_terms = {argument.arg or "**": self.build_term(argument.value) for argument in keywords}
        function = FUNCTIONS[name]
        if name in RANDOM_FUNCTIONS:
            function = functools.partial(function, self.random_call_count)
            self.random_call_count += 1
        try:
            bound_arguments = inspect.signature(function).bind(*terms, **keyword_terms)
        except TypeError as error:
            raise ExpressionError(f"{name}: {error}") from None
        return self._apply(name, function, *bound_arguments.args, **bound_arguments.kwargs)


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _propagate_weak_typing(result: Term, operands: Sequence[Term]) -> Term:
    """A term made only of numeric literals, such as 1 / 255 or [0.5, 2], is weakly typed as they are."""
    return dataclasses.replace(
        result, is_weakly_typed=result.constant is not None and all(operand.is_weakly_typed for operand in operands)
    )
