"""Random graphs, each with a pure Python reference implementation of its elements.

Every module here is imported, and adds its nodes with @source or @operator. test_resume.py fails for a kind of node
that has none.
"""

import importlib
import pkgutil

from reference.graphs import OPERATORS, SOURCES, Graph, GraphGenerator

for _module in pkgutil.iter_modules(__path__, "reference."):
    importlib.import_module(_module.name)

__all__ = ["OPERATORS", "SOURCES", "Graph", "GraphGenerator"]
