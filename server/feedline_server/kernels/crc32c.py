"""CRC32C inside a kernel. Libraries need one Python call per record, which costs more than reading the record."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from feedline_server.kernels.jit import ByteArray, UInt64, UInt64Array, inline, kernel
from feedline_server.kernels.memory import load_word
from feedline_server.kernels.numba_compat import emit_call, has_cpu_feature


def _build_tables() -> UInt64Array:
    """Entry 256 * n + b is the remainder of the byte b followed by n zero bytes."""
    remainders, tables = np.arange(256, dtype=np.uint64), []
    for _ in range(8):
        for _ in range(8):
            remainders = remainders >> np.uint64(1) ^ (remainders & np.uint64(1)) * np.uint64(0x82F63B78)
        tables.append(remainders)
    return np.concatenate(tables)


_TABLES = _build_tables().astype(np.uint32)
_UINT32_MASK = np.uint64(0xFFFFFFFF)
_BYTE_MASK = np.uint64(0xFF)


def _update_crc_with_tables(crc: UInt64, word: UInt64) -> UInt64:
    word, crc = word ^ crc, np.uint64(0)
    for byte in range(8):
        crc ^= _TABLES[np.uint64(256 * (7 - byte)) + (word >> np.uint64(8 * byte) & _BYTE_MASK)]
    return crc


@intrinsic  # type: ignore[untyped-decorator]
def _update_crc(typing_context: Any, crc: Any, word: Any) -> Any:
    """Adds eight bytes to `crc`, with the SSE4.2 instruction if the CPU has it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not has_cpu_feature(context, "crc32"):
            return emit_call(context, builder, _update_crc_with_tables, signature, arguments)
        function_type = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 2)
        function = builder.module.declare_intrinsic("llvm.x86.sse42.crc32.64.64", fnty=function_type)
        return builder.call(function, arguments)

    return types.uint64(types.uint64, types.uint64), generate


@inline
def compute_crc32c(data: ByteArray, start: int, stop: int) -> UInt64:
    crc = _UINT32_MASK
    while start + 8 <= stop:
        crc = _update_crc(crc, load_word(data, start, stop))
        start += 8
    for offset in range(start, stop):
        crc = crc >> np.uint64(8) ^ _TABLES[(crc ^ data[offset]) & _BYTE_MASK]
    return crc ^ _UINT32_MASK


@inline
def has_valid_checksum(data: ByteArray, start: int, stop: int) -> bool:
    """Whether `data[start:stop]` is followed by its checksum, masked as in TFRecord."""
    crc = compute_crc32c(data, start, stop)
    masked_crc = (crc >> np.uint64(15) | crc << np.uint64(17)) + np.uint64(0xA282EAD8) & _UINT32_MASK
    return bool(masked_crc == load_word(data, stop, stop + 4))


@kernel
def starts_with_tfrecord_header(data: ByteArray) -> bool:
    return len(data) >= 12 and has_valid_checksum(data, 0, 8)
