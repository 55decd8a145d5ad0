"""Discovers the node classes."""

import functools
import importlib
import pkgutil
from typing import Any

from feedline_server import operators, sources
from feedline_server.plan.node import Node


@functools.cache
def load_node_classes() -> dict[str, type[Node[Any]]]:
    """Returns every operator and source class by kind. The first call imports them, which compiles their kernels.

    An operator that is a package is defined in its module `operator`; its other modules are imported on first use.
    """
    modules = [
        importlib.import_module(f"{module.name}.operator" if module.ispkg else module.name)
        for package in (operators, sources)
        for module in pkgutil.iter_modules(package.__path__, package.__name__ + ".")
    ]
    members = (member for module in modules for member in vars(module).values())
    return {cls.kind: cls for cls in members if isinstance(cls, type) and issubclass(cls, Node) and cls.kind}
