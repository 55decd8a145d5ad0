"""Generates random graphs."""

import itertools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import feedline as fl

SOURCES, OPERATORS = {}, {}
#: With `GraphGenerator.tracks_origins`, each row has this extra key: the (path, row index) of each of its source rows.
ORIGINS = "<origins>"


def source(kind):
    """Registers `make(generator) -> Graph`."""
    return lambda make: SOURCES.setdefault(kind, make)


def operator(kind):
    """Registers `apply(generator, graph) -> Graph`, which raises NotApplicableError if the operator does not apply."""
    return lambda apply: OPERATORS.setdefault(kind, apply)


class NotApplicableError(Exception):
    pass


@dataclass
class Graph:
    ds: fl.Dataset
    #: The elements in an epoch, as dicts of Python values.
    rows: Callable[[int], Iterable[dict]]
    is_infinite: bool = False


def require_rows_if_infinite(*graphs):
    """An infinite input without rows is an error for the nodes that combine inputs."""
    if any(graph.is_infinite and next(iter(graph.rows(0)), None) is None for graph in graphs):
        raise NotApplicableError


def make_static_graph(ds, rows):
    return Graph(ds, lambda epoch: rows)


def add_origins(generator, rows, path=None):
    """Marks `rows` as those of the file `path`, or of a source without files, and returns them."""
    for row_index, row in enumerate(rows if generator.tracks_origins else ()):
        row[ORIGINS] = [(path and str(path), row_index)]
    return rows


def merge_origins(rows):
    """Returns the entry for a row that is made of `rows`, which is empty unless they have origins."""
    return {ORIGINS: [origin for row in rows for origin in row[ORIGINS]]} if ORIGINS in rows[0] else {}


def strip_origins(row):
    return {name: value for name, value in row.items() if name != ORIGINS}


class GraphGenerator:
    """The argument of each registered function. `fixture(name)` returns the value of a pytest fixture."""

    tracks_origins = False

    def __init__(self, seed, server, directory, fixture):
        self.random, self.fixture = random.Random(seed), fixture
        self._server, self._directory, self._file_indices = server, directory, itertools.count()

    def make_path(self, suffix=""):
        return self._directory / f"file{next(self._file_indices):04}{suffix}"

    def describe(self, graph):
        return self._server.validate(graph.ds)

    def choose_row_count(self):
        """Returns a small row count, which may be 0."""
        return self.random.choice([0, 1, 2, 3, 5, 7, 8, 9, 12, 17])

    def generate_source(self, kind=None):
        # Bigtable sources need the emulator, so they appear only on request.
        kind = kind or self.random.choice([kind for kind in sorted(SOURCES) if not kind.startswith("bigtable")])
        return SOURCES[kind](self)

    def extend_graph(self, graph, operator_count):
        for _ in range(operator_count):
            graph = self.apply(self.random.choice(sorted(OPERATORS)), graph) or graph
        return graph

    def apply(self, kind, graph):
        """Appends an operator of this kind to `graph`. Returns None if it does not apply."""
        try:
            extended = OPERATORS[kind](self, graph)
            self.describe(extended)
        except NotApplicableError:
            return None
        return extended

    def generate_graph(self, kind):
        """Returns a finite graph of at most 40 elements that has a node of this kind."""
        graph = self.generate_source(kind) if kind in SOURCES else None
        for _ in range(500):
            graph = graph or self.apply(kind, self.extend_graph(self.generate_source(), self.random.randrange(4)))
        assert graph, f"no random graph fits {kind}"
        graph = self.extend_graph(graph, self.random.randrange(4))
        if graph.is_infinite or len(list(itertools.islice(graph.rows(0), 41))) > 40:
            return Graph(graph.ds.take(40), lambda epoch: itertools.islice(graph.rows(epoch), 40))
        return graph
