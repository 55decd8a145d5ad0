from feedline.v1 import bigtable_pb2 as _bigtable_pb2
from feedline.v1 import cache_pb2 as _cache_pb2
from feedline.v1 import chat_pb2 as _chat_pb2
from feedline.v1 import formats_pb2 as _formats_pb2
from feedline.v1 import language_pb2 as _language_pb2
from feedline.v1 import media_pb2 as _media_pb2
from feedline.v1 import operators_pb2 as _operators_pb2
from feedline.v1 import plugins_pb2 as _plugins_pb2
from feedline.v1 import sources_pb2 as _sources_pb2
from feedline.v1 import tabular_pb2 as _tabular_pb2
from feedline.v1 import transforms_pb2 as _transforms_pb2
from feedline.v1 import vision_pb2 as _vision_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Pipeline(_message.Message):
    __slots__ = ("nodes",)
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("id", "inputs", "range", "from_arrays", "from_sparse", "read_sparse", "read_npy", "read_parquet", "bigtable_sample_keys", "concatenate", "unique", "shuffle", "split", "repeat", "take", "skip", "shard", "select", "batch", "read_files", "read_tfrecord", "read_webdataset", "read_megatron", "read_arrow", "read_csv", "read_jsonl", "read_text", "parse_example", "read_delta", "load_files", "parse_json", "bigtable_scan", "bigtable_key_ranges", "bigtable_lookup", "map", "filter", "rename", "enumerate", "zip", "unbatch", "to_sparse", "read_export", "vocabulary", "cache", "join", "sample", "window", "tokenize", "mix", "pack", "bucket", "tokenize_chat", "decode_image", "probe_image", "decode_audio", "probe_audio", "decode_video", "apply")
    ID_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    RANGE_FIELD_NUMBER: _ClassVar[int]
    FROM_ARRAYS_FIELD_NUMBER: _ClassVar[int]
    FROM_SPARSE_FIELD_NUMBER: _ClassVar[int]
    READ_SPARSE_FIELD_NUMBER: _ClassVar[int]
    READ_NPY_FIELD_NUMBER: _ClassVar[int]
    READ_PARQUET_FIELD_NUMBER: _ClassVar[int]
    BIGTABLE_SAMPLE_KEYS_FIELD_NUMBER: _ClassVar[int]
    CONCATENATE_FIELD_NUMBER: _ClassVar[int]
    UNIQUE_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    TAKE_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SELECT_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    READ_FILES_FIELD_NUMBER: _ClassVar[int]
    READ_TFRECORD_FIELD_NUMBER: _ClassVar[int]
    READ_WEBDATASET_FIELD_NUMBER: _ClassVar[int]
    READ_MEGATRON_FIELD_NUMBER: _ClassVar[int]
    READ_ARROW_FIELD_NUMBER: _ClassVar[int]
    READ_CSV_FIELD_NUMBER: _ClassVar[int]
    READ_JSONL_FIELD_NUMBER: _ClassVar[int]
    READ_TEXT_FIELD_NUMBER: _ClassVar[int]
    PARSE_EXAMPLE_FIELD_NUMBER: _ClassVar[int]
    READ_DELTA_FIELD_NUMBER: _ClassVar[int]
    LOAD_FILES_FIELD_NUMBER: _ClassVar[int]
    PARSE_JSON_FIELD_NUMBER: _ClassVar[int]
    BIGTABLE_SCAN_FIELD_NUMBER: _ClassVar[int]
    BIGTABLE_KEY_RANGES_FIELD_NUMBER: _ClassVar[int]
    BIGTABLE_LOOKUP_FIELD_NUMBER: _ClassVar[int]
    MAP_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    RENAME_FIELD_NUMBER: _ClassVar[int]
    ENUMERATE_FIELD_NUMBER: _ClassVar[int]
    ZIP_FIELD_NUMBER: _ClassVar[int]
    UNBATCH_FIELD_NUMBER: _ClassVar[int]
    TO_SPARSE_FIELD_NUMBER: _ClassVar[int]
    READ_EXPORT_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    TOKENIZE_FIELD_NUMBER: _ClassVar[int]
    MIX_FIELD_NUMBER: _ClassVar[int]
    PACK_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    TOKENIZE_CHAT_FIELD_NUMBER: _ClassVar[int]
    DECODE_IMAGE_FIELD_NUMBER: _ClassVar[int]
    PROBE_IMAGE_FIELD_NUMBER: _ClassVar[int]
    DECODE_AUDIO_FIELD_NUMBER: _ClassVar[int]
    PROBE_AUDIO_FIELD_NUMBER: _ClassVar[int]
    DECODE_VIDEO_FIELD_NUMBER: _ClassVar[int]
    APPLY_FIELD_NUMBER: _ClassVar[int]
    id: str
    inputs: _containers.RepeatedScalarFieldContainer[str]
    range: _sources_pb2.Range
    from_arrays: _sources_pb2.FromArrays
    from_sparse: _sources_pb2.FromSparse
    read_sparse: _sources_pb2.ReadSparse
    read_npy: _sources_pb2.ReadNpy
    read_parquet: _sources_pb2.ReadParquet
    bigtable_sample_keys: _bigtable_pb2.BigtableSampleKeys
    concatenate: _operators_pb2.Concatenate
    unique: _operators_pb2.Unique
    shuffle: _operators_pb2.Shuffle
    split: _operators_pb2.Split
    repeat: _operators_pb2.Repeat
    take: _operators_pb2.Take
    skip: _operators_pb2.Skip
    shard: _operators_pb2.Shard
    select: _operators_pb2.Select
    batch: _operators_pb2.Batch
    read_files: _formats_pb2.ReadFiles
    read_tfrecord: _formats_pb2.ReadTfrecord
    read_webdataset: _formats_pb2.ReadWebdataset
    read_megatron: _formats_pb2.ReadMegatron
    read_arrow: _formats_pb2.ReadArrow
    read_csv: _formats_pb2.ReadCsv
    read_jsonl: _formats_pb2.ReadJsonl
    read_text: _formats_pb2.ReadText
    parse_example: _formats_pb2.ParseExample
    read_delta: _tabular_pb2.ReadDelta
    load_files: _media_pb2.LoadFiles
    parse_json: _tabular_pb2.ParseJson
    bigtable_scan: _bigtable_pb2.BigtableScan
    bigtable_key_ranges: _bigtable_pb2.BigtableKeyRanges
    bigtable_lookup: _bigtable_pb2.BigtableLookup
    map: _transforms_pb2.Map
    filter: _transforms_pb2.Filter
    rename: _transforms_pb2.Rename
    enumerate: _transforms_pb2.Enumerate
    zip: _transforms_pb2.Zip
    unbatch: _transforms_pb2.Unbatch
    to_sparse: _transforms_pb2.ToSparse
    read_export: _transforms_pb2.ReadExport
    vocabulary: _transforms_pb2.Vocabulary
    cache: _cache_pb2.Cache
    join: _tabular_pb2.Join
    sample: _tabular_pb2.Sample
    window: _tabular_pb2.Window
    tokenize: _language_pb2.Tokenize
    mix: _language_pb2.Mix
    pack: _language_pb2.Pack
    bucket: _language_pb2.Bucket
    tokenize_chat: _chat_pb2.TokenizeChat
    decode_image: _vision_pb2.DecodeImage
    probe_image: _vision_pb2.ProbeImage
    decode_audio: _media_pb2.DecodeAudio
    probe_audio: _media_pb2.ProbeAudio
    decode_video: _media_pb2.DecodeVideo
    apply: _plugins_pb2.Apply
    def __init__(self, id: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ..., range: _Optional[_Union[_sources_pb2.Range, _Mapping]] = ..., from_arrays: _Optional[_Union[_sources_pb2.FromArrays, _Mapping]] = ..., from_sparse: _Optional[_Union[_sources_pb2.FromSparse, _Mapping]] = ..., read_sparse: _Optional[_Union[_sources_pb2.ReadSparse, _Mapping]] = ..., read_npy: _Optional[_Union[_sources_pb2.ReadNpy, _Mapping]] = ..., read_parquet: _Optional[_Union[_sources_pb2.ReadParquet, _Mapping]] = ..., bigtable_sample_keys: _Optional[_Union[_bigtable_pb2.BigtableSampleKeys, _Mapping]] = ..., concatenate: _Optional[_Union[_operators_pb2.Concatenate, _Mapping]] = ..., unique: _Optional[_Union[_operators_pb2.Unique, _Mapping]] = ..., shuffle: _Optional[_Union[_operators_pb2.Shuffle, _Mapping]] = ..., split: _Optional[_Union[_operators_pb2.Split, _Mapping]] = ..., repeat: _Optional[_Union[_operators_pb2.Repeat, _Mapping]] = ..., take: _Optional[_Union[_operators_pb2.Take, _Mapping]] = ..., skip: _Optional[_Union[_operators_pb2.Skip, _Mapping]] = ..., shard: _Optional[_Union[_operators_pb2.Shard, _Mapping]] = ..., select: _Optional[_Union[_operators_pb2.Select, _Mapping]] = ..., batch: _Optional[_Union[_operators_pb2.Batch, _Mapping]] = ..., read_files: _Optional[_Union[_formats_pb2.ReadFiles, _Mapping]] = ..., read_tfrecord: _Optional[_Union[_formats_pb2.ReadTfrecord, _Mapping]] = ..., read_webdataset: _Optional[_Union[_formats_pb2.ReadWebdataset, _Mapping]] = ..., read_megatron: _Optional[_Union[_formats_pb2.ReadMegatron, _Mapping]] = ..., read_arrow: _Optional[_Union[_formats_pb2.ReadArrow, _Mapping]] = ..., read_csv: _Optional[_Union[_formats_pb2.ReadCsv, _Mapping]] = ..., read_jsonl: _Optional[_Union[_formats_pb2.ReadJsonl, _Mapping]] = ..., read_text: _Optional[_Union[_formats_pb2.ReadText, _Mapping]] = ..., parse_example: _Optional[_Union[_formats_pb2.ParseExample, _Mapping]] = ..., read_delta: _Optional[_Union[_tabular_pb2.ReadDelta, _Mapping]] = ..., load_files: _Optional[_Union[_media_pb2.LoadFiles, _Mapping]] = ..., parse_json: _Optional[_Union[_tabular_pb2.ParseJson, _Mapping]] = ..., bigtable_scan: _Optional[_Union[_bigtable_pb2.BigtableScan, _Mapping]] = ..., bigtable_key_ranges: _Optional[_Union[_bigtable_pb2.BigtableKeyRanges, _Mapping]] = ..., bigtable_lookup: _Optional[_Union[_bigtable_pb2.BigtableLookup, _Mapping]] = ..., map: _Optional[_Union[_transforms_pb2.Map, _Mapping]] = ..., filter: _Optional[_Union[_transforms_pb2.Filter, _Mapping]] = ..., rename: _Optional[_Union[_transforms_pb2.Rename, _Mapping]] = ..., enumerate: _Optional[_Union[_transforms_pb2.Enumerate, _Mapping]] = ..., zip: _Optional[_Union[_transforms_pb2.Zip, _Mapping]] = ..., unbatch: _Optional[_Union[_transforms_pb2.Unbatch, _Mapping]] = ..., to_sparse: _Optional[_Union[_transforms_pb2.ToSparse, _Mapping]] = ..., read_export: _Optional[_Union[_transforms_pb2.ReadExport, _Mapping]] = ..., vocabulary: _Optional[_Union[_transforms_pb2.Vocabulary, _Mapping]] = ..., cache: _Optional[_Union[_cache_pb2.Cache, _Mapping]] = ..., join: _Optional[_Union[_tabular_pb2.Join, _Mapping]] = ..., sample: _Optional[_Union[_tabular_pb2.Sample, _Mapping]] = ..., window: _Optional[_Union[_tabular_pb2.Window, _Mapping]] = ..., tokenize: _Optional[_Union[_language_pb2.Tokenize, _Mapping]] = ..., mix: _Optional[_Union[_language_pb2.Mix, _Mapping]] = ..., pack: _Optional[_Union[_language_pb2.Pack, _Mapping]] = ..., bucket: _Optional[_Union[_language_pb2.Bucket, _Mapping]] = ..., tokenize_chat: _Optional[_Union[_chat_pb2.TokenizeChat, _Mapping]] = ..., decode_image: _Optional[_Union[_vision_pb2.DecodeImage, _Mapping]] = ..., probe_image: _Optional[_Union[_vision_pb2.ProbeImage, _Mapping]] = ..., decode_audio: _Optional[_Union[_media_pb2.DecodeAudio, _Mapping]] = ..., probe_audio: _Optional[_Union[_media_pb2.ProbeAudio, _Mapping]] = ..., decode_video: _Optional[_Union[_media_pb2.DecodeVideo, _Mapping]] = ..., apply: _Optional[_Union[_plugins_pb2.Apply, _Mapping]] = ...) -> None: ...
