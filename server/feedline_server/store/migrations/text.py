"""Format 1 defaults of CSV, JSON Lines, text and vocabulary files."""

from feedline.v1.store_pb2 import StoredPlan

#: With this pin, a source treats as corrupt what format 1 did. No option offers that, as it drops valid files.
FORMAT_1_PIN = "format 1"
_RECORD_SOURCES = ("read_csv", "read_jsonl", "read_text", "read_tfrecord", "read_webdataset")


def migrate_format_1(plan: StoredPlan) -> None:
    """Sets the options that keep the rows of a format 1 plan."""
    for index, node in enumerate(plan.pipeline.nodes):
        operator = node.WhichOneof("op")
        if operator in _RECORD_SOURCES:
            plan.pins[index].inferred[FORMAT_1_PIN] = b"1"
        if operator == "read_csv":
            spec = node.read_csv
            spec.skip_blank, spec.skip_footer = True, 0
            if not spec.HasField("quote"):
                spec.quote = '"'
        elif operator == "read_jsonl":
            node.read_jsonl.nan_as_null = node.read_jsonl.replace_surrogates = False
