"""Output formatting. Names and values come from users' data, so they are never treated as markup or escape codes."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from rich.cells import cell_len

from feedline_server.common.terminal import escape_control_characters


def print_json(value: Any) -> None:
    print(
        json.dumps(value, indent=2, default=lambda item: item.isoformat() if isinstance(item, datetime) else str(item))
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right_aligned: Collection[str] = ()) -> None:
    print(*format_table(header, rows, right_aligned), sep="\n")


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right_aligned: Collection[str] = ()
) -> Iterator[str]:
    """Yields the lines of a table. `right_aligned` contains the headings of the right-aligned columns."""
    lines = [[escape_control_characters(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        paddings = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (
            padding + cell if name in right_aligned else cell + padding
            for name, cell, padding in zip(header, line, paddings, strict=True)
        )
        yield "  ".join(cells).rstrip()
