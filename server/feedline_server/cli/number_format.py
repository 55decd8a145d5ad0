"""Formats numbers for display, with about three significant digits."""

from feedline_server.common.settings import format_size


def format_count(number: float) -> str:
    for unit, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if number >= unit:
            return f"{_format_digits(number / unit)} {suffix}"
    return _format_digits(number)


def format_byte_count(byte_count: float) -> str:
    unit = 1024 ** min(max(int(byte_count).bit_length() - 1, 0) // 10, 3)
    return format_size(round(float(f"{byte_count / unit:.3g}") * unit))


def format_duration(seconds: float) -> str:
    for min_seconds, unit, suffix in (
        (7200, 3600, "h"),
        (120, 60, "min"),
        (1, 1, "s"),
        (1e-3, 1e-3, "ms"),
        (1e-6, 1e-6, "µs"),
    ):
        if seconds >= min_seconds:
            return f"{_format_digits(seconds / unit)} {suffix}"
    return f"{_format_digits(seconds * 1e9)} ns" if seconds else "0 s"


def _format_digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
