"""Format 1 defaults of the Bigtable nodes."""

from feedline.v1.store_pb2 import StoredPlan


def migrate_format_1(plan: StoredPlan) -> None:
    """Sets the options that keep the rows of a format 1 plan."""
    for node in plan.pipeline.nodes:
        for spec in (node.bigtable_scan, node.bigtable_lookup):
            if spec.columns:
                spec.allow_empty_columns = True
