"""Draws docs/benchmarks.svg from the first table of docs/benchmarks.md. Run it in the peers' environment."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
SERIES = {
    "TCP ÷ served": "over TCP, against the fastest served peer",
    "Shared ÷ fastest": "over shared memory, against the fastest peer",
}


def read_table_rows() -> list[dict[str, str]]:
    table = re.search(r"^(\|.*\n)+", (DOCS_DIRECTORY / "benchmarks.md").read_text(), re.MULTILINE)[0]
    titles, _, *lines = ([cell.strip(" `*") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(titles, line, strict=True)) for line in lines]


def parse_ratio(cell: str) -> float:
    return float(cell.removesuffix("x").replace(",", "") or "nan")


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "feedline", "font.size": 9})
    table = sorted(read_table_rows(), key=lambda row: parse_ratio(row["Shared ÷ fastest"] or row["TCP ÷ served"]))
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.22 * len(table)), layout="constrained")
    for (title, label), marker in zip(SERIES.items(), "os", strict=True):
        axes.plot([parse_ratio(row[title]) for row in table], [row["Workload"] for row in table], marker, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Feedline's throughput ÷ the peer's", ymargin=0.02)
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 50, 100, 500], [f"{tick}x" for tick in ticks])
    axes.grid(color="0.92")
    axes.legend(loc="lower right")
    figure.savefig(
        DOCS_DIRECTORY / "benchmarks.svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None}
    )


if __name__ == "__main__":
    main()
