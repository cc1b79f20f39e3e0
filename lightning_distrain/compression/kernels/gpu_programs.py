"""The Triton kernels of ``TritonBatch``.

Each program looks up its segment, and its first row, column or entry, in ``tiles``. No sum uses atomics, so the same
input always gives the same payload. Triton reads annotations, so the arguments have none but ``constexpr``.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from lightning_distrain.compression.kernels import format, table

SOURCE, EARLIER, TARGET, FACTOR = map(tl.constexpr, (table.SOURCE, table.EARLIER, table.TARGET, table.FACTOR))
ROWS, COLUMNS, ENTRIES = map(tl.constexpr, (table.ROWS, table.COLUMNS, table.ENTRIES))
CODES, SCALES, FIRST_ROW, WIDTH = map(tl.constexpr, (table.CODES, table.SCALES, table.FIRST_ROW, table.WIDTH))
SHARE = tl.constexpr(format.FEEDBACK_SHARE)
SMALLEST_SCALE = tl.constexpr(format.SMALLEST_SCALE)
LARGEST_SCALE = tl.constexpr(format.LARGEST_SCALE)


@triton.jit
def _tile(tiles, table):
    """Return this program's row of the table, and its first position."""
    place = tiles + 2 * tl.program_id(0)
    return table + tl.load(place) * WIDTH, tl.load(place + 1)


@triton.jit
def _number(entry, column: tl.constexpr):
    return tl.load(entry + column).to(tl.int32)


@triton.jit
def _read(entry, column: tl.constexpr, positions, mask, real: tl.constexpr):
    """Load from the tensor whose address is in this column of the table. No tensor gives zeros."""
    address = tl.load(entry + column)
    return tl.load(address.to(tl.pointer_type(real)) + positions, mask & (address != tl.zeros_like(positions)), 0.0)


@triton.jit
def _write(entry, positions, mask, values):
    address = tl.load(entry + TARGET)
    tl.store(
        address.to(tl.pointer_type(values.dtype)) + positions, values, mask & (address != tl.zeros_like(positions))
    )


@triton.jit
def _factor(entry, real: tl.constexpr):
    return tl.load(entry + FACTOR).to(tl.float64, bitcast=True).to(real)


@triton.jit
def _corrected(entry, positions, mask, real: tl.constexpr):
    """Return the source plus its share of the earlier residual, and that residual."""
    earlier = _read(entry, EARLIER, positions, mask, real)
    return _read(entry, SOURCE, positions, mask, real) * _factor(entry, real) + earlier * SHARE, earlier


@triton.jit
def _magnitudes(entry, rows, columns, real: tl.constexpr):
    width = _number(entry, COLUMNS)
    positions = rows[:, None].to(tl.int64) * width + columns[None, :]
    values, _ = _corrected(entry, positions, (columns[None, :] < width) & (positions < tl.load(entry + ENTRIES)), real)
    return tl.abs(values)


@triton.jit
def _scales(message, entry):
    return (message + tl.load(entry + SCALES)).to(tl.pointer_type(tl.uint16))


@triton.jit
def _to_bfloat16(scales):
    bits = tl.where(scales > LARGEST_SCALE, LARGEST_SCALE, scales).to(tl.float32).to(tl.uint32, bitcast=True)
    return tl.where(scales != scales, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16)


@triton.jit
def _from_bfloat16(stored, real: tl.constexpr):
    return (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True).to(real)


@triton.jit
def _places(entry, first, length: tl.constexpr):
    """Return the positions of a block's entries, which of them exist, and the indices of their two scales."""
    offsets, width = tl.arange(0, length), _number(entry, COLUMNS)
    positions = first + offsets
    # Only the division of the first position needs 64 bits, which are slow.
    along = (first % width).to(tl.int32) + offsets
    rows, columns = (first // width).to(tl.int32) + along // width, _number(entry, ROWS) + along % width
    return positions, positions < tl.load(entry + ENTRIES), rows, columns


@triton.jit
def _spacing(scales, rows, columns, mask, real: tl.constexpr):
    row_scales, column_scales = tl.load(scales + rows, mask, 0), tl.load(scales + columns, mask, 0)
    return _from_bfloat16(row_scales, real) * _from_bfloat16(column_scales, real)


@triton.jit(do_not_specialize_on_alignment=["message"])
def fit_rows(tiles, table, message, sums, height: tl.constexpr, width: tl.constexpr):
    """Store the row scales of ``height`` rows, and keep them unrounded in ``sums``."""
    real: tl.constexpr = sums.dtype.element_ty
    entry, first = _tile(tiles, table)
    rows, parts = first + tl.arange(0, height), tl.zeros((height, width), real)
    start, end = 0, _number(entry, COLUMNS)
    while start < end:
        parts += _magnitudes(entry, rows, start + tl.arange(0, width), real)
        start += width
    totals, mask = tl.sum(parts, 1), rows < _number(entry, ROWS)
    tl.store(sums + tl.load(entry + FIRST_ROW) + rows, totals, mask)
    tl.store(_scales(message, entry) + rows, _to_bfloat16(totals), mask)


@triton.jit(do_not_specialize_on_alignment=["message"])
def fit_columns(tiles, table, message, sums, step: tl.constexpr, height: tl.constexpr, width: tl.constexpr):
    """Store the column scales of ``width`` columns."""
    real: tl.constexpr = sums.dtype.element_ty
    entry, first = _tile(tiles, table)
    columns = first + tl.arange(0, width)
    parts, counted = tl.zeros((height, width), real), tl.zeros((height,), real)
    start, end = 0, _number(entry, ROWS)
    while start < end:
        rows = start + tl.arange(0, height)
        totals = tl.load(sums + tl.load(entry + FIRST_ROW) + rows, rows < end, 0.0)
        weights = 1 / (totals + SMALLEST_SCALE)
        parts += _magnitudes(entry, rows, columns, real) * weights[:, None]
        counted += totals * weights + SMALLEST_SCALE
        start += height
    scales = tl.sum(parts, 0) / tl.sum(counted, 0) * tl.full((), step, real)
    tl.store(_scales(message, entry) + end + columns, _to_bfloat16(scales), columns < _number(entry, COLUMNS))


@triton.jit(do_not_specialize_on_alignment=["message"])
def quantize(tiles, table, message, sums, bits: tl.constexpr, length: tl.constexpr):
    """Store the codes and the new residuals of ``length`` entries."""
    real: tl.constexpr = sums.dtype.element_ty
    top: tl.constexpr = 2**bits - 1
    per_byte: tl.constexpr = 8 // bits
    entry, first = _tile(tiles, table)
    positions, mask, rows, columns = _places(entry, first, length)
    values, earlier = _corrected(entry, positions, mask, real)
    spacing = _spacing(_scales(message, entry), rows, columns, mask, real)
    levels = values / spacing + (top + 1) / 2
    levels = tl.where(levels > 0, levels, 0.0)  # NaN too, where the spacing is zero.
    codes = tl.where(levels < top, levels, top).to(tl.int32)
    _write(entry, positions, mask, values - (codes.to(real) - top / 2) * spacing + earlier * (1 - SHARE))
    packed = tl.sum(tl.reshape(codes, (length // per_byte, per_byte)) << tl.arange(0, per_byte)[None, :] * bits, 1)
    places = tl.load(entry + CODES) + first // per_byte + tl.arange(0, length // per_byte)
    tl.store(message + places, packed.to(tl.uint8), places < tl.load(entry + SCALES))


@triton.jit(do_not_specialize=["pitch", "senders"], do_not_specialize_on_alignment=["messages", "shares"])
def combine(tiles, table, messages, pitch: tl.int64, senders, shares, bits: tl.constexpr, length: tl.constexpr):
    """Write ``length`` entries of the sums that ``Batch.combine`` describes. The messages are ``pitch`` bytes apart."""
    real: tl.constexpr = shares.dtype.element_ty
    top: tl.constexpr = 2**bits - 1
    per_byte: tl.constexpr = 8 // bits
    entry, first = _tile(tiles, table)
    positions, mask, rows, columns = _places(entry, first, length)
    total = _read(entry, SOURCE, positions, mask, real) * (_factor(entry, real) * tl.load(shares + senders))
    offsets = tl.arange(0, length)
    places, shifts = tl.load(entry + CODES) + first // per_byte + offsets // per_byte, offsets % per_byte * bits
    sender = 0
    while sender < senders:
        message = messages + sender * pitch
        codes = tl.load(message + places, mask, 0).to(tl.int32) >> shifts & top
        spacing = _spacing(_scales(message, entry), rows, columns, mask, real)
        total += (codes.to(real) - top / 2) * spacing * tl.load(shares + sender)
        sender += 1
    _write(entry, positions, mask, total)
