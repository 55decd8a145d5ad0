"""Format 1 defaults of images, tokens and plugins."""

from feedline._builder.labels import is_label_name
from feedline.v1.store_pb2 import StoredPlan


def migrate_format_1(plan: StoredPlan) -> None:
    """Sets the options that keep the rows of a format 1 plan."""
    for node in plan.pipeline.nodes:
        if node.HasField("decode_image"):
            node.decode_image.decoder_version = 1
        if node.HasField("pack"):
            pad = node.pack.pad
            pad.update({name: pad.get(name, pad.get("*", 0)) for name in filter(is_label_name, node.pack.columns)})
