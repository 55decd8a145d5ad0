"""Tracks the terms whose missing values a source has replaced, where a test for missing values would find none."""

from collections.abc import Sequence

from feedline_server.expressions.terms import INTEGRAL_DTYPES, ExpressionError, Term

_NULL_TESTS = {"Is", "isnan", "fill_null", "coalesce"}
#: These can give NaN for an operand that has none.
_NAN_PRODUCERS = {"where", "Pow", "sqrt", "log", "log1p", "log2", "log10", "mean"}


def require_unfilled(operation: str, operands: Sequence[Term]) -> None:
    if operation in _NULL_TESTS and operands[0].column_type.is_filled:
        raise ExpressionError(
            "it would find no missing value, because the source's fill_null= or the feature's default= has replaced "
            "them. To replace them with another value, give that value there. To find them, give an integer that "
            "the data never has, such as -1, and compare with it, as in x != -1"
        )


def infer_filled(operation: str, operands: Sequence[Term], result: Term) -> bool:
    """Whether `result` derives from a filled column and cannot have missing values of its own."""
    filled = [term.column_type.is_filled for term in operands if term.constant is None]
    return any(filled) if result.dtype in INTEGRAL_DTYPES else filled == [True] and operation not in _NAN_PRODUCERS
