"""Parses ISO 8601 strings to an exact number of seconds."""

import re
from datetime import UTC, datetime, time, timedelta
from fractions import Fraction

from feedline_server.expressions.terms import ExpressionError

_UTC_NAMES = {"UTC", "Etc/UTC", "GMT", "Z", "+00:00"}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FRACTION = re.compile(r"[.,](\d{1,30})", re.ASCII)
_NUMBER = r"(\d{1,30}(?:\.\d{1,30})?)"
_DURATION = re.compile(
    rf"(-?)P(?=.)(?:{_NUMBER}W)?(?:{_NUMBER}D)?(?:T(?=.)(?:{_NUMBER}H)?(?:{_NUMBER}M)?(?:{_NUMBER}S)?)?", re.ASCII
)
_DURATION_SECONDS = 7 * 86_400, 86_400, 3600, 60, 1


def is_duration(text: str) -> bool:
    return text.startswith(("P", "-P"))


def parse_duration(text: str) -> Fraction:
    if not (match := _DURATION.fullmatch(text)):
        raise ExpressionError(
            f"{text!r:.80} is not an ISO 8601 duration without months or years, such as 'P7D' or 'PT1H30M'"
        )
    sign, *counts = match.groups("0")
    seconds = sum(Fraction(count) * size for count, size in zip(counts, _DURATION_SECONDS, strict=True))
    return Fraction(-seconds if sign else seconds)


def parse_time(text: str) -> Fraction:
    """Seconds since midnight."""
    try:
        parsed = time.fromisoformat(text)
    except ValueError:
        parsed = None
    if parsed is None or parsed.tzinfo:
        raise ExpressionError(f"{text!r:.80} is not an ISO 8601 time without an offset, such as '09:30:00'")
    return 3600 * parsed.hour + 60 * parsed.minute + parsed.second + _parse_fraction(text)


def parse_timestamp(text: str, zone: str) -> Fraction:
    """Seconds since 1970, for a column whose time zone is `zone`, or "" if it has none."""
    try:
        parsed = datetime.fromisoformat(text).replace(microsecond=0)
    except ValueError:
        raise ExpressionError(
            f"{text!r:.80} is not an ISO 8601 date or timestamp, such as '2024-01-31' or '2024-01-31T12:00:00Z'"
        ) from None
    if parsed.tzinfo is None and zone and zone not in _UTC_NAMES:
        raise ExpressionError(
            f"the column has the time zone {zone}, so {text!r:.80} could be local time or UTC; "
            "give a time with its offset, as in '2024-01-31T00:00-05:00' or '2024-01-31T00:00Z'"
        )
    if parsed.utcoffset() and not zone:
        raise ExpressionError(
            f"{text!r:.80} has an offset, but the column has no time zone; write the time as the column does"
        )
    return (parsed.replace(tzinfo=parsed.tzinfo or UTC) - _EPOCH) // timedelta(seconds=1) + _parse_fraction(text)


def _parse_fraction(text: str) -> Fraction:
    """The fraction of a second, which `datetime` would truncate to microseconds."""
    match = _FRACTION.search(text)
    return Fraction(f"0.{match[1]}" if match else 0)
