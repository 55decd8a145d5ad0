"""Reads all rows of a finite node, for a node that builds an index or a table from them."""

from collections.abc import Iterator, Sequence
from typing import Any

from feedline_server.columnar.block import Block, concat_blocks
from feedline_server.columnar.buffers import create_empty_block
from feedline_server.execution.complete_read import call_in_time_slice
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.input_reader import InputReader
from feedline_server.plan.node import Node
from feedline_server.plan.preparation import prepare_upstream
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.progress import ProgressTask
from feedline_server.runtime.reservation import Reservation


def read_all_blocks(node: Node[Any], environment: RuntimeEnvironment, activity: str) -> Iterator[Block]:
    """Yields the rows of epoch 0 of the optimized `node`. `activity` precedes its label in progress reports."""
    prepare_upstream(node)
    reader = InputReader(node, ExecutionContext(environment), 0, 0, b"")
    with ProgressTask(f"{activity} {node.label}", "rows", node.length or 0) as task:
        while (block := call_in_time_slice(reader.read_block)) is not None:
            task.set_progress(reader.position)
            if block.row_count:
                yield block


def load_columns(
    node: Node[Any], names: Sequence[str], environment: RuntimeEnvironment, memory: Reservation, extra_row_bytes: int
) -> Block:
    """Returns the columns `names` of all rows. `memory` also covers one copy, and `extra_row_bytes` for each row."""
    blocks = []
    for block in read_all_blocks(node, environment, "loading"):
        blocks.append(block := block.select(names).compact())
        memory.resize(memory.nbytes + 2 * block.nbytes + extra_row_bytes * block.row_count)
    return (
        concat_blocks(blocks).compact() if blocks else create_empty_block({name: node.schema[name] for name in names})
    )
