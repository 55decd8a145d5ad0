"""Format 1 defaults of Parquet, Arrow, TFRecord and tar files, and expressions."""

from feedline.v1.store_pb2 import StoredPlan


def migrate_format_1(plan: StoredPlan) -> None:
    """Sets the options that keep the rows of a format 1 plan."""
    for node in plan.pipeline.nodes:
        match node.WhichOneof("op"):
            case "read_parquet":
                node.read_parquet.flatten_tensors = True
            case "read_arrow":
                node.read_arrow.flatten_tensors = True
            case "read_webdataset":
                node.read_webdataset.raw_sparse_members = True
            case "parse_example":
                node.parse_example.feature_lists = False
