"""The loops that Numba compiles for ``NumbaBatch``.

They work on one row at a time, which stays in the cache, and through pointers, which need no reference counts. No loop
both reads a source and writes a target: the two may be the same, and such a loop would not be vectorised.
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

VECTORS = 4
"""How many scratch vectors of a row's length the loops need. They must start as zeros."""
BLOCK_ROWS = 8
"""The codes of so many rows fill whole bytes, whatever their width."""
_BFLOAT16_NAN = 0x7FC0

Pointer = Any
compiled = njit(nogil=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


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


@njit(nogil=True, fastmath={"reassoc"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _sum_magnitudes(values: Pointer, count: int, total: float) -> float:
    for index in range(count):
        total += abs(values[index])
    return total


@njit(nogil=True, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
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


@compiled
def _correct(values: Pointer, source: Pointer, factor: float, earlier: Pointer, share: float, count: int) -> None:
    for index in range(count):
        values[index] = source[index] * factor + earlier[index] * share


def encode(message: int, bits: int, step: float, table: np.ndarray, vectors: np.ndarray, block: np.ndarray) -> None:
    real, byte = vectors.dtype.type, np.uint8(0)
    zero, size, start, stride = real(0), vectors.itemsize, np.int64(vectors.ctypes.data), vectors.strides[0]
    zeros, unused = start, start + stride
    values, column_scales = _at(start + 2 * stride, zero), _at(start + 3 * stride, zero)
    block_codes, top = np.int64(block.ctypes.data), real((1 << bits) - 1)
    share, kept, middle, centre = real(FEEDBACK_SHARE), real(1 - FEEDBACK_SHARE), real(1 << bits - 1), top / real(2)
    for segment in range(len(table)):
        entry = table[segment]
        rows, columns, factor = entry[ROWS], entry[COLUMNS], real(np.int64(entry[FACTOR]).view(np.float64))
        source, earlier, target = entry[SOURCE], entry[EARLIER], entry[TARGET]
        stored, counted = _at(message + entry[SCALES], np.uint16(0)), zero
        for column in range(columns):
            column_scales[column] = 0
        for row in range(rows):
            at, count = row * columns * size, min(columns, entry[ENTRIES] - row * columns)
            waiting = _at(earlier + at if earlier else zeros, zero)
            _correct(values, _at(source + at if source else zeros, zero), factor, waiting, share, count)
            total = _sum_magnitudes(values, count, zero)
            weight = real(1) / (total + real(SMALLEST_SCALE))
            stored[row], counted = _to_bfloat16(total), counted + (total * weight + real(SMALLEST_SCALE))
            for column in range(count):
                column_scales[column] += abs(values[column]) * weight
        # Codes are chosen against the rounded scales, which are the ones that the receivers see.
        for column in range(columns):
            stored[rows + column] = _to_bfloat16(column_scales[column] / counted * real(step))
            column_scales[column] = _from_bfloat16(stored[rows + column])
        done = entry[CODES]
        for row in range(rows):
            at, count = row * columns * size, min(columns, entry[ENTRIES] - row * columns)
            waiting, rest = _at(earlier + at if earlier else zeros, zero), _at(target + at if target else unused, zero)
            _correct(values, _at(source + at if source else zeros, zero), factor, waiting, share, count)
            codes, row_scale = _at(block_codes + row % BLOCK_ROWS * columns, byte), _from_bfloat16(stored[row])
            for column in range(count):
                spacing = row_scale * column_scales[column]
                level = values[column] / spacing + middle
                level = level if level > zero else zero  # NaN too, where the spacing is zero.
                level = np.floor(level if level < top else top)
                codes[column] = np.int32(level)
                rest[column] = values[column] - (level - centre) * spacing + waiting[column] * kept
            if row % BLOCK_ROWS == BLOCK_ROWS - 1 or row == rows - 1:
                filled = row % BLOCK_ROWS * columns + count
                length = entry[SCALES] - done if row == rows - 1 else filled * bits // 8
                for padding in range(filled, length * 8 // bits):
                    block[padding] = 0
                _transcode(_at(block_codes, byte), _at(message + done, byte), length, bits, True)
                done += length


def combine(
    messages: int, pitch: int, bits: int, shares: np.ndarray, table: np.ndarray, vectors: np.ndarray, block: np.ndarray
) -> None:
    """Write the sums that ``Batch.combine`` describes. The messages are ``pitch`` bytes apart."""
    real, byte, senders = vectors.dtype.type, np.uint8(0), len(shares) - 1
    zero, size, start = real(0), vectors.itemsize, np.int64(vectors.ctypes.data)
    values, block_codes = _at(start + vectors.strides[0], zero), np.int64(block.ctypes.data)
    centre = real((1 << bits) - 1) / real(2)
    for segment in range(len(table)):
        entry = table[segment]
        rows, columns, source, target = entry[ROWS], entry[COLUMNS], entry[SOURCE], entry[TARGET]
        factor = real(np.int64(entry[FACTOR]).view(np.float64)) * shares[senders]
        for first in range(0, rows if target else 0, BLOCK_ROWS):
            entries = min(BLOCK_ROWS * columns, entry[ENTRIES] - first * columns)
            for sender in range(senders):
                message, share = messages + sender * pitch, shares[sender]
                packed = _at(message + entry[CODES] + first * columns * bits // 8, byte)
                _transcode(_at(block_codes, byte), packed, (entries * bits + 7) // 8, bits, False)
                stored = _at(message + entry[SCALES], np.uint16(0))
                for row in range(first, min(rows, first + BLOCK_ROWS)):
                    at, count = row * columns * size, min(columns, entry[ENTRIES] - row * columns)
                    total, codes = _at(target + at, zero), _at(block_codes + (row - first) * columns, byte)
                    row_scale = real(_from_bfloat16(stored[row]))
                    before = total if sender else _at(source + at if source else start, zero)
                    scale = real(1) if sender else factor
                    for column in range(count):
                        spacing = row_scale * _from_bfloat16(stored[rows + column])
                        values[column] = before[column] * scale + (real(codes[column]) - centre) * spacing * share
                    for column in range(count):
                        total[column] = values[column]
