"""Crops, resizes, flips, normalizes and transposes an image in one pass, a row at a time.

Each output row is a weighted sum of input rows, which is then filtered horizontally. The filters are those of
Pillow and PyTorch: a triangle or Keys's cubic, widened by the downscaling factor.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from feedline.schema import Array
from feedline_server.kernels.jit import ByteArray, OutByteArray, inline, kernel
from feedline_server.kernels.numba_compat import emit_loop, emit_stack_variable

_LANES = 4
_UNROLLED_TAP_COUNTS = range(1, 9)


@inline
def _compute_weight(distance: float, is_cubic: bool) -> float:
    if not is_cubic:
        return max(1 - distance, 0.0)
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((2.5 - 0.5 * distance) * distance - 4) * distance + 2 if distance < 2 else 0.0


@kernel
def _compute_filter(
    input_size: int, start: float, extent: float, output_size: int, is_cubic: bool, antialias: bool
) -> tuple[Array, Array]:
    """For each output along one axis, returns its first input index and an equal number of weights from there on."""
    step = extent / output_size
    filter_scale = max(step, 1.0) if antialias else 1.0
    support = filter_scale * (2 if is_cubic else 1)
    tap_count = min(int(np.ceil(2 * support)), input_size)
    first_inputs, weights = np.empty(output_size, np.int64), np.empty((output_size, tap_count), np.float32)
    for i in range(output_size):
        center = start + (i + 0.5) * step
        first_inputs[i] = max(min(int(center - support + 0.5), input_size - tap_count), 0)
        total = 0.0
        for tap in range(tap_count):
            weights[i, tap] = _compute_weight(abs(first_inputs[i] + tap + 0.5 - center) / filter_scale, is_cubic)
            total += weights[i, tap]
        for tap in range(tap_count):
            weights[i, tap] /= total
    return first_inputs, weights


@intrinsic  # type: ignore[untyped-decorator]
def _filter_pixels(
    typing_context: Any, row: Any, offsets: Any, weights: Any, out: Any, count: Any, tap_count: Any, stride: Any
) -> Any:
    """Computes weighted sums of pixels with all channels in one vector, which the auto-vectorizer does not do.

    The arguments are four addresses and three counts. It reads and writes four floats at each pixel.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row, offsets, weights, out, count, dynamic_tap_count, stride = arguments
        float32, int32, intp = ir.FloatType(), ir.IntType(32), count.type
        vector = ir.VectorType(float32, _LANES)
        total = emit_stack_variable(builder, vector)

        def get_pointer(address: Any, item_type: Any, element_index: Any, pointee_type: Any) -> Any:
            return builder.bitcast(
                builder.gep(builder.inttoptr(address, item_type.as_pointer()), [element_index]),
                pointee_type.as_pointer(),
            )

        def emit_pixel_loop(tap_count: Any) -> None:
            with emit_loop(builder, count) as pixel:
                first = builder.load(get_pointer(offsets, intp, pixel.index, intp))
                builder.store(vector([-0.0] * _LANES), total)
                with emit_loop(builder, tap_count) as tap:
                    element_index = builder.add(builder.mul(pixel.index, tap_count), tap.index)
                    weight = builder.insert_element(
                        vector(None), builder.load(get_pointer(weights, float32, element_index, float32)), int32(0)
                    )
                    weight = builder.shuffle_vector(weight, weight, ir.VectorType(int32, _LANES)(None))
                    value = builder.load(
                        get_pointer(row, float32, builder.add(first, builder.mul(tap.index, stride)), vector), align=4
                    )
                    builder.store(builder.fadd(builder.load(total), builder.fmul(value, weight)), total)
                builder.store(
                    builder.load(total), get_pointer(out, float32, builder.mul(pixel.index, stride), vector), align=4
                )

        # Where the number of taps is a constant, the compiler unrolls their loop.
        for constant in map(intp, _UNROLLED_TAP_COUNTS):
            with builder.if_then(builder.icmp_signed("==", dynamic_tap_count, constant)):
                emit_pixel_loop(constant)
        with builder.if_then(builder.icmp_signed(">", dynamic_tap_count, intp(_UNROLLED_TAP_COUNTS[-1]))):
            emit_pixel_loop(dynamic_tap_count)
        return context.get_dummy_value()

    return types.void(*[types.intp] * 7), generate


@inline
def _require_length(array: Array, length: int) -> None:
    """Checked once before a loop, which lets the compiler drop the checks inside it and use vectors."""
    if len(array) < length:
        raise IndexError("a row is outside its buffer")


@inline
def _filter_vertically(image: Array, start: int, stride: int, weights: Array, out: Array) -> None:
    """Sums two input rows at a time, which halves the passes over `out`."""
    size = len(out)
    for tap in range(0, len(weights), 2):
        second = min(tap + 1, len(weights) - 1)
        upper, lower = image[start + tap * stride :], image[start + second * stride :]
        upper_weight, lower_weight = weights[tap], weights[second] if second > tap else np.float32(0)
        _require_length(upper, size)
        _require_length(lower, size)
        if not tap:
            for i in range(size):
                out[i] = upper_weight * np.float32(upper[i]) + lower_weight * np.float32(lower[i])
        elif upper_weight or lower_weight:
            for i in range(size):
                out[i] += upper_weight * np.float32(upper[i]) + lower_weight * np.float32(lower[i])


@inline
def _filter_horizontally(row: Array, offsets: Array, weights: Array, channels: int, out: Array) -> None:
    count, tap_count = weights.shape
    _require_length(offsets, count)
    _require_length(out, count * channels + _LANES)
    _require_length(row, max(offsets[0], offsets[-1]) + tap_count * channels + _LANES)
    row_address, offsets_address, weights_address = (
        np.intp(row.ctypes.data),
        np.intp(offsets.ctypes.data),
        np.intp(weights.ctypes.data),
    )
    _filter_pixels(row_address, offsets_address, weights_address, np.intp(out.ctypes.data), count, tap_count, channels)


@inline
def _deinterleave(row: Array, out: Array) -> None:
    """Splits pixels of three channels into three planes."""
    count = len(out) // 3
    pixels, planes = row[: 3 * count].reshape(count, 3), out.reshape(3, count)
    for x in range(count):
        planes[0, x], planes[1, x], planes[2, x] = pixels[x, 0], pixels[x, 1], pixels[x, 2]


@inline
def _write_row(row: Array, gains: Array, shifts: Array, size: int, max_sample: Any, out: Array, floats: Array) -> None:
    """Writes `row * gains + shifts` into `floats` or, if that is empty, the rounded `row` into `out`.

    `max_sample` is the largest value of an input sample, as a float32.
    """
    _require_length(row, size)
    if len(floats):
        _require_length(gains, size)
        _require_length(shifts, size)
        _require_length(floats, size)
        for i in range(size):
            floats[i] = min(max(row[i], np.float32(0)), max_sample) * gains[i] + shifts[i]
    else:
        _require_length(out, size)
        for i in range(size):
            out[i] = min(max(np.int32(row[i] + np.float32(0.5)), np.int32(0)), np.int32(255))


@kernel
def resample(
    image: ByteArray,
    height: int,
    width: int,
    is_uint16: bool,
    top: float,
    left: float,
    box_height: float,
    box_width: float,
    out_height: int,
    out_width: int,
    is_cubic: bool,
    antialias: bool,
    flip: bool,
    is_planar: bool,
    affine: ByteArray,
    out: OutByteArray,
) -> None:
    """Resizes a box of `image`, whose pixels have one or three channels of uint8 or uint16.

    `affine` is empty for uint8 output, which needs uint8 input. For float32 output it is each channel's
    gain and then each one's shift.
    """
    uint16_image = image[: len(image) if is_uint16 else 0].view(np.uint16)
    channels = (len(uint16_image) if is_uint16 else len(image)) // (height * width)
    max_sample = np.float32(65535 if is_uint16 else 255)
    rows, y_weights = _compute_filter(height, top, box_height, out_height, is_cubic, antialias)
    columns, x_weights = _compute_filter(width, left, box_width, out_width, is_cubic, antialias)
    first, span = columns[0] * channels, (columns[-1] - columns[0] + x_weights.shape[1]) * channels
    offsets = columns * channels - first
    if flip:
        offsets, x_weights = offsets[::-1].copy(), x_weights[::-1].copy()

    size, plane_count = out_width * channels, channels if is_planar else 1
    plane_width = size // plane_count
    factors = affine.view(np.float32)
    floats = out[: len(out) if len(factors) else 0].view(np.float32)
    gains, shifts = np.empty(size, np.float32), np.empty(size, np.float32)
    for i in range(size if len(factors) else 0):
        channel = i // out_width if is_planar else i % channels
        gains[i], shifts[i] = factors[channel], factors[channels + channel]

    vertical_sums, resized_row, planar_row = (
        np.zeros(span + _LANES, np.float32),
        np.empty(size + _LANES, np.float32),
        np.empty_like(gains),
    )
    for y in range(out_height):
        offset = rows[y] * width * channels + first
        if is_uint16:
            _filter_vertically(uint16_image, offset, width * channels, y_weights[y], vertical_sums[:span])
        else:
            _filter_vertically(image, offset, width * channels, y_weights[y], vertical_sums[:span])
        _filter_horizontally(vertical_sums, offsets, x_weights, channels, resized_row)
        if plane_count == 3:
            _deinterleave(resized_row, planar_row)
        for plane in range(plane_count):
            start, out_offset = plane * plane_width, (plane * out_height + y) * plane_width
            row = (planar_row if plane_count == 3 else resized_row)[start:]
            _write_row(
                row, gains[start:], shifts[start:], plane_width, max_sample, out[out_offset:], floats[out_offset:]
            )
