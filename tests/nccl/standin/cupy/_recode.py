"""Imitates the kernel of `aiocoll/_nccl/compression.py`. `test_compression.py` holds both to the engine's codecs."""

import ctypes

import ml_dtypes
import numpy as np

from . import cuda

_FORMATS = [np.dtype(each) for each in ("f2", ml_dtypes.bfloat16, "f4", "f8", [("scales", "u4"), ("codes", "u1", 64)])]
_INFINITY = 0x7F80_0000


def _at(address, number, count):
    kind = _FORMATS[number]
    size = (-(-count // 64) if kind.names else count) * kind.itemsize
    assert address % (4 if kind.names else kind.itemsize) == 0, "a misaligned address"
    return np.frombuffer((ctypes.c_char * size).from_address(address), kind)


def _ceiling(magnitudes, cut):
    unit = 1 << cut
    return np.minimum((magnitudes.max(1, keepdims=True) + unit - 1) // unit * unit, _INFINITY - unit).astype("u4")


def _encode(blocks, values):
    bits = np.pad(values, (0, -values.size % 64)).view("u4").reshape(-1, 64)
    magnitudes = bits & 0x7FFF_FFFF
    finite = np.where(magnitudes < _INFINITY, magnitudes, 0)
    coarse = _ceiling(finite, 12)
    is_fine = finite <= (coarse.view("f4") / 220).view("u4")
    fine = _ceiling(finite * is_fine, 18)
    shares = finite.view("f4") / np.where(is_fine, np.where(fine, fine, _INFINITY), coarse).view("f4")
    steps = (shares * np.where(is_fine, 15, 110).astype("f4") + 0.5).astype("u4")
    codes = np.where(is_fine, steps, np.maximum(steps, 1) + 15)
    blocks["scales"] = (coarse << 1 | fine >> 18)[:, 0]
    blocks["codes"] = np.where(magnitudes < _INFINITY, codes, 126 + (magnitudes > _INFINITY)) + (bits >> 31 << 7)


def _decode(blocks):
    scales, codes = blocks["scales"][:, None], (blocks["codes"] & 0x7F).astype("f4")
    fine, coarse = (scales << 19 >> 1).view("f4"), (scales >> 13 << 12).view("f4")
    choices = codes / 15 * fine, (codes - 15) / 110 * coarse, np.float32(np.inf)
    values = np.select([codes <= 15, codes < 126, codes == 126], choices, np.float32(np.nan))
    return np.where(blocks["codes"] >> 7, -values, values).reshape(-1)


def launch(grid, block, source, source_format, rows, row_bytes, target, target_format, count, divisor):
    assert grid[0] * block[0] * 2 >= count > 0
    given = [_at(source + row * row_bytes, source_format, count) for row in range(rows)]
    written = _at(target, target_format, count)
    assert given[0].nbytes == row_bytes

    def recode():
        with np.errstate(all="ignore"):
            first, *rest = ((_decode(row)[:count] if row.dtype.names else row).astype("f8") for row in given)
            values = (sum(rest, first) / divisor).astype("f4")
            _encode(written, values) if written.dtype.names else np.copyto(written, values, "unsafe")

    cuda._launch(recode, [(source, source + rows * row_bytes)], [(target, target + written.nbytes)])
