"""Writers of the formats that no installed library writes, and of Examples through protobuf itself."""

import io
import struct
import tarfile

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

_PROTO = """
name: "example.proto" syntax: "proto2"
message_type {name: "B" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES}}
message_type {name: "F" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT options {packed: PACKED}}}
message_type {name: "I" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 options {packed: PACKED}}}
message_type {name: "Feature" oneof_decl {name: "kind"}
  field {name: "bytes_list" number: 1 type_name: "B" oneof_index: 0}
  field {name: "float_list" number: 2 type_name: "F" oneof_index: 0}
  field {name: "int64_list" number: 3 type_name: "I" oneof_index: 0}}
message_type {name: "Entry" field {name: "key" number: 1 type: TYPE_BYTES}
  field {name: "value" number: 2 type_name: "Feature"}}
message_type {name: "Features" field {name: "feature" number: 1 label: LABEL_REPEATED type_name: "Entry"}}
message_type {name: "FeatureList" field {name: "feature" number: 1 label: LABEL_REPEATED type_name: "Feature"}}
message_type {name: "ListEntry" field {name: "key" number: 1 type: TYPE_BYTES}
  field {name: "value" number: 2 type_name: "FeatureList"}}
message_type {name: "FeatureLists" field {name: "feature_list" number: 1 label: LABEL_REPEATED type_name: "ListEntry"}}
message_type {name: "SequenceExample" field {name: "context" number: 1 type_name: "Features"}
  field {name: "feature_lists" number: 2 type_name: "FeatureLists"}}
message_type {name: "Example" field {name: "features" number: 1 type_name: "Features"}}
"""


def _build_message_class(packed, name="Example"):
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_PROTO.replace("PACKED", packed), descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


Example, _UnpackedExample = _build_message_class("true"), _build_message_class("false")
SequenceExample = _build_message_class("true", "SequenceExample")


def _build_feature(values):
    values = values if isinstance(values, list) else [values]
    list_field = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0]) if values else int]
    return {list_field: {"value": values}}


def _build_features(features):
    return {"feature": [{"key": name.encode(), "value": _build_feature(values)} for name, values in features.items()]}


def serialize_example(features, packed=True):
    """Each feature is a value or a list of them. An empty list is of integers."""
    return (Example if packed else _UnpackedExample)(features=_build_features(features)).SerializeToString()


def serialize_sequence_example(context, feature_lists):
    """Each feature list is a list of steps, and each step is a feature as in `example`."""
    entries = [
        {"key": name.encode(), "value": {"feature": [*map(_build_feature, steps)]}}
        for name, steps in feature_lists.items()
    ]
    return SequenceExample(
        context=_build_features(context), feature_lists={"feature_list": entries}
    ).SerializeToString()


def parse_features(record):
    entries = Example.FromString(record).features.feature
    entries_with_fields = ((entry, entry.value.WhichOneof("kind")) for entry in entries)
    return {
        entry.key.decode(): list(getattr(entry.value, list_field).value) if list_field else []
        for entry, list_field in entries_with_fields
    }


def append_checksum(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def encode_tfrecord(records):
    return b"".join(append_checksum(struct.pack("<Q", len(record))) + append_checksum(record) for record in records)


def encode_tar(members, format=tarfile.PAX_FORMAT):
    """`members` are pairs of a name and bytes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write_megatron(prefix, documents, dtype="uint16"):
    """Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    code = {"uint8": 1, "int32": 4, "int64": 5, "uint16": 8}[dtype]
    arrays = [
        np.array([len(item) for item in sequences], "<i4"),
        np.cumsum([0, *(item.nbytes for item in sequences)], dtype="<i8")[:-1],
        np.cumsum([0, *map(len, documents)], dtype="<i8"),
    ]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(documents) + 1)
    prefix.with_name(prefix.name + ".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    prefix.with_name(prefix.name + ".bin").write_bytes(b"".join(item.tobytes() for item in sequences))
