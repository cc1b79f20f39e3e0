"""The loops that Numba compiles for ``NumbaBatch``.

They work on one row at a time, which stays in the cache, and through pointers, which need no reference counts. An
address of 0 stands for no tensor. The compiler makes a copy of each loop for that case, so the test costs nothing.
"""

from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic

from lightning_distrain.compression.kernels.format import FEEDBACK_SHARE, LARGEST_SCALE, SMALLEST_SCALE
from lightning_distrain.compression.kernels.table import (
    CODES,
    COLUMNS,
    EARLIER,
    ENTRIES,
    FACTOR,
    ROWS,
    SCALES,
    SOURCE,
    TARGET,
)

VECTORS = 3
"""How many scratch vectors of a row's length the loops need. They must start as zeros."""
BLOCK_ROWS = 8
"""The codes of so many rows fill whole bytes, whatever their width."""
_BFLOAT16_NAN = 0x7FC0

Pointer = Any
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compiled, inlined = njit(**_OPTIONS), njit(forceinline=True, **_OPTIONS)


@intrinsic
def _at(_: Any, address: Any, like: Any) -> Any:
    """Return a pointer to numbers that have the type of ``like``."""
    pointer = types.CPointer(like)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, like), generate


@compiled
def _to_bfloat16(value: float) -> int:
    if value != value:
        return _BFLOAT16_NAN
    bits = np.float32(LARGEST_SCALE if value > LARGEST_SCALE else value).view(np.uint32)
    return int(bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@compiled
def _from_bfloat16(stored: int) -> Any:
    return np.uint32(stored << 16).view(np.float32)


@inlined
def _repack(codes: Pointer, packed: Pointer, count: int, bits: int, packs: bool) -> None:
    per_byte = 8 // bits
    if packs:
        for index in range(count):
            byte = 0
            for place in range(per_byte):
                byte |= codes[index * per_byte + place] << place * bits
            packed[index] = byte
    else:
        for index in range(count):
            byte = packed[index]
            for place in range(per_byte):
                codes[index * per_byte + place] = byte >> place * bits & (1 << bits) - 1


@compiled
def _transcode(codes: Pointer, packed: Pointer, count: int, bits: int, packs: bool) -> None:
    """Pack codes into ``count`` bytes, or unpack them. The loops are vectorised only for a constant ``bits``."""
    if bits == 1:
        _repack(codes, packed, count, 1, packs)
    elif bits == 2:
        _repack(codes, packed, count, 2, packs)
    elif bits == 4:
        _repack(codes, packed, count, 4, packs)
    else:
        _repack(codes, packed, count, 8, packs)


@inlined
def _corrected(source: int, factor: float, earlier: int, index: int) -> float:
    value = _at(source, factor)[index] * factor
    return value + _at(earlier, factor)[index] * type(factor)(FEEDBACK_SHARE) if earlier else value


@njit(fastmath={"reassoc"}, **_OPTIONS)
def _fit_row(source: int, factor: float, earlier: int, count: int, column_sums: Pointer, row: Pointer) -> float:
    """Add each magnitude's share of the row's sum to ``column_sums``, and return that sum. ``row`` is scratch."""
    total = type(factor)(0)
    for column in range(count):
        row[column] = abs(_corrected(source, factor, earlier, column))
        total += row[column]
    weight = type(factor)(1) / (total + type(factor)(SMALLEST_SCALE))
    for column in range(count):
        column_sums[column] += row[column] * weight
    return total


@compiled
def _quantize_row(
    source: int,
    factor: float,
    earlier: int,
    target: int,
    count: int,
    row_scale: float,
    column_scales: Pointer,
    bits: int,
    codes: Pointer,
) -> None:
    real = type(factor)
    zero, middle, top, kept = real(0), real(1 << bits - 1), real((1 << bits) - 1), real(1 - FEEDBACK_SHARE)
    for column in range(count):
        value, spacing = _corrected(source, factor, earlier, column), row_scale * column_scales[column]
        level = value / spacing + middle
        level = level if level > zero else zero  # NaN too, where the spacing is zero.
        code = np.int32(level if level < top else top)
        codes[column] = code
        if target:
            rest = value - (real(code) - top / real(2)) * spacing
            _at(target, zero)[column] = rest + _at(earlier, zero)[column] * kept if earlier else rest


@compiled
def _decode_row(
    source: int,
    factor: float,
    target: int,
    count: int,
    row_scale: float,
    stored: int,
    codes: Pointer,
    bits: int,
    share: float,
) -> None:
    """Write the source times ``factor``, plus the decoded row times ``share``. ``stored`` has the column scales."""
    real = type(factor)
    total, centre = _at(target, factor), real((1 << bits) - 1) / real(2)
    for column in range(count):
        spacing = row_scale * _from_bfloat16(_at(stored, np.uint16(0))[column])
        term = (real(codes[column]) - centre) * spacing * share
        if source == target:
            total[column] = total[column] * factor + term
        else:
            total[column] = (_at(source, factor)[column] * factor if source else real(0)) + term


def encode(message: int, bits: int, step: float, table: np.ndarray, vectors: np.ndarray, block: np.ndarray) -> None:
    """Do what ``Batch.encode`` describes. ``vectors`` and ``block`` are scratch memory for values and for codes."""
    real, byte = vectors.dtype.type, np.uint8(0)
    zero, size, zeros, stride = real(0), vectors.itemsize, np.int64(vectors.ctypes.data), vectors.strides[0]
    values, column_scales, block_codes = zeros + stride, _at(zeros + 2 * stride, zero), np.int64(block.ctypes.data)
    for segment in range(len(table)):
        entry = table[segment]
        rows, columns, factor = entry[ROWS], entry[COLUMNS], real(np.int64(entry[FACTOR]).view(np.float64))
        source, earlier, target = entry[SOURCE], entry[EARLIER], entry[TARGET]
        stored, counted = _at(message + entry[SCALES], np.uint16(0)), zero
        for column in range(columns):
            column_scales[column] = 0
        for row in range(rows):
            at, count = row * columns * size, min(columns, entry[ENTRIES] - row * columns)
            own, waiting = source + at if source else zeros, earlier and earlier + at
            total = _fit_row(own, factor, waiting, count, column_scales, _at(values, zero))
            stored[row] = _to_bfloat16(total)
            counted += total / (total + real(SMALLEST_SCALE)) + real(SMALLEST_SCALE)
        # Codes are chosen against the rounded scales, which are the ones that the receivers see.
        for column in range(columns):
            stored[rows + column] = _to_bfloat16(column_scales[column] / counted * real(step))
            column_scales[column] = _from_bfloat16(stored[rows + column])
        done = entry[CODES]
        for row in range(rows):
            at, count = row * columns * size, min(columns, entry[ENTRIES] - row * columns)
            own, waiting, rest = source + at if source else zeros, earlier and earlier + at, target and target + at
            if own == rest:  # A loop that writes where it reads through another pointer is not vectorised.
                for column in range(count):
                    _at(values, zero)[column] = _at(own, zero)[column]
                own = values
            codes, row_scale = _at(block_codes + row % BLOCK_ROWS * columns, byte), real(_from_bfloat16(stored[row]))
            _quantize_row(own, factor, waiting, rest, count, row_scale, column_scales, bits, codes)
            if row % BLOCK_ROWS == BLOCK_ROWS - 1 or row == rows - 1:
                filled = row % BLOCK_ROWS * columns + count
                length = entry[SCALES] - done if row == rows - 1 else filled * bits // 8
                for padding in range(filled, length * 8 // bits):
                    block[padding] = 0
                _transcode(_at(block_codes, byte), _at(message + done, byte), length, bits, True)
                done += length


def combine(
    messages: int, pitch: int, bits: int, shares: np.ndarray, table: np.ndarray, _: np.ndarray, block: np.ndarray
) -> None:
    """Do what ``Batch.combine`` describes. The messages are ``pitch`` bytes apart."""
    real, byte, senders = shares.dtype.type, np.uint8(0), len(shares) - 1
    size, block_codes = shares.itemsize, np.int64(block.ctypes.data)
    for segment in range(len(table)):
        entry = table[segment]
        rows, columns, target = entry[ROWS], entry[COLUMNS], entry[TARGET]
        for first in range(0, rows if target else 0, BLOCK_ROWS):
            entries = min(BLOCK_ROWS * columns, entry[ENTRIES] - first * columns)
            source, factor = entry[SOURCE], real(np.int64(entry[FACTOR]).view(np.float64)) * shares[senders]
            for sender in range(senders):
                message, share = messages + sender * pitch, shares[sender]
                packed, scales = message + entry[CODES] + first * columns * bits // 8, message + entry[SCALES]
                _transcode(_at(block_codes, byte), _at(packed, byte), (entries * bits + 7) // 8, bits, False)
                for row in range(first, min(rows, first + BLOCK_ROWS)):
                    at, count = row * columns * size, min(columns, entry[ENTRIES] - row * columns)
                    row_scale = real(_from_bfloat16(_at(scales, np.uint16(0))[row]))
                    own, codes = source and source + at, _at(block_codes + (row - first) * columns, byte)
                    _decode_row(own, factor, target + at, count, row_scale, scales + 2 * rows, codes, bits, share)
                source, factor = target, real(1)


SIGNATURES: dict[Any, str] = {
    encode: "void(int64, int64, float64, int64[:, ::1], {real}[:, ::1], uint8[::1])",
    combine: "void(int64, int64, int64, {real}[::1], int64[:, ::1], {real}[:, ::1], uint8[::1])",
}
