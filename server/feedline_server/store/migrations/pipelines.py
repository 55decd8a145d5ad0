"""Format 1 defaults of the nodes that select and order rows."""

from feedline.v1.store_pb2 import StoredPlan
from feedline_server.common.validation import get_options


def migrate_format_1(plan: StoredPlan) -> None:
    """Sets the options that keep the rows of a format 1 plan."""
    nodes = plan.pipeline.nodes
    for index, node in enumerate(nodes):
        operator, options = node.WhichOneof("op"), get_options(node)
        if getattr(options, "on_error", "") == "skip":
            options.max_error_rate = 1
        if node.read_files.label:
            node.read_files.label_depth = -1
        elif operator == "split":
            node.split.by = "position"
        elif operator == "bucket":
            node.bucket.allow_duplicates = True
        elif operator == "shard":
            for earlier_node in nodes[:index]:
                shuffle = get_options(earlier_node)
                is_shuffle = earlier_node.HasField("shuffle") or getattr(shuffle, "shuffle_parts", False)
                if is_shuffle and not shuffle.HasField("reshuffle"):
                    shuffle.reshuffle = True
