"""An all-reduce whose traffic between hosts is compressed, as kernels and rounds of NCCL's messages.

It takes the engine's route. Each host sums a *lane* of the array on each of its first few ranks, and encodes that. The
ranks with the same lane each sum a *share* of it over the hosts, and encode that once more. Every rank then gets all
shares as they are encoded, and so decodes the same bits. Nothing here waits for the GPU, or reads from it.
"""

import functools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._engine import INT8_BLOCK
from .._plans.algorithms.hosts import Hosts
from .._plans.tuning import COMPRESSIONS
from .communicators import Call, Route
from .device import Device

PIECE_BYTES = 64 << 20  # of the array at a time. The scratch memory is a few times that.

Round: TypeAlias = list[Call]

# The bytes of a block in each format. Their order is that of the kernel's.
_BLOCK_BYTES = {"float16": 128, "bfloat16": 128, "float32": 256, "float64": 512, "blockwise int8": 68}
_WARPS = 8  # in a block of threads

# The int8 codec is that of kernels/codec_loops.h, but that a block's codes lie in order.
_SOURCE = r"""
enum Format { kFloat16, kBFloat16, kFloat32, kFloat64, kInt8 };
constexpr int kBlock = 64, kScales = 4, kFineSteps = 15, kCoarseSteps = 110, kInfinity = 126, kNan = 127;
constexpr int kInfinityBits = 0x7f800000, kCoarseCut = 12, kFineCut = 18;

// In PTX, since CuPy compiles C++'s own arithmetic to flush subnormal numbers, and to round a product with its sum.
#define PTX(Result, name, parameters, ...) \
  __device__ Result name parameters { Result r; asm(__VA_ARGS__); return r; }
PTX(float, divide, (float a, float b), "div.rn.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b))
PTX(float, multiply, (float a, float b), "mul.rn.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b))
PTX(double, widen, (float a), "cvt.f64.f32 %0, %1;" : "=d"(r) : "f"(a))
PTX(float, narrow, (double a), "cvt.rn.f32.f64 %0, %1;" : "=f"(r) : "d"(a))
PTX(float, from_half, (unsigned short a), "cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(a))
PTX(unsigned short, to_half, (float a), "cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(a))

__device__ unsigned short to_bfloat(float value) {
  const unsigned bits = __float_as_uint(value);
  return ((bits & 0x7fffffff) > kInfinityBits ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__device__ float decode(const unsigned char* block, int i) {
  const unsigned scales = *(const unsigned*)block, byte = block[kScales + i], code = byte & 0x7f;
  const bool is_fine = code <= kFineSteps;
  const unsigned scale = is_fine ? scales << (kFineCut + 1) >> 1 : scales >> (kCoarseCut + 1) << kCoarseCut;
  const float share = divide(is_fine ? code : code - kFineSteps, is_fine ? kFineSteps : kCoarseSteps);
  unsigned bits = __float_as_uint(multiply(share, __uint_as_float(scale)));
  if (code >= kInfinity) bits = kInfinityBits | (code == kNan) << 22;
  return __uint_as_float(bits | byte >> 7 << 31);
}

// The bits of a scale that none of the warp's magnitudes exceeds, or of the largest there is.
__device__ int ceiling(int most, int cut) {
  for (int distance = 16; distance; distance /= 2) most = max(most, __shfl_xor_sync(~0u, most, distance));
  const int unit = 1 << cut, largest = kInfinityBits - unit;
  return most > largest ? largest : (most + unit - 1) & -unit;
}

__device__ void encode(unsigned char* block, int lane, const float (&values)[2]) {
  int magnitude[2], finite[2];
  for (int k = 0; k < 2; ++k) {
    magnitude[k] = __float_as_int(values[k]) & 0x7fffffff;
    finite[k] = magnitude[k] < kInfinityBits ? magnitude[k] : 0;
  }
  const int coarse = ceiling(max(finite[0], finite[1]), kCoarseCut);
  const int most_fine = __float_as_int(divide(__int_as_float(coarse), 2 * kCoarseSteps));
  const bool is_fine[2] = {finite[0] <= most_fine, finite[1] <= most_fine};
  const int fine = ceiling(max(is_fine[0] * finite[0], is_fine[1] * finite[1]), kFineCut);
  if (!lane) *(unsigned*)block = unsigned(coarse) << 1 | fine >> kFineCut;
  for (int k = 0; k < 2; ++k) {
    const int scale = !is_fine[k] ? coarse : fine ? fine : kInfinityBits;
    const float share = divide(__int_as_float(finite[k]), __int_as_float(scale));
    int code = multiply(share, is_fine[k] ? kFineSteps : kCoarseSteps) + 0.5f;
    if (!is_fine[k]) code = max(code, 1) + kFineSteps;
    if (magnitude[k] >= kInfinityBits) code = magnitude[k] > kInfinityBits ? kNan : kInfinity;
    block[kScales + 32 * k + lane] = code | __float_as_uint(values[k]) >> 31 << 7;
  }
}

__device__ double read(const unsigned char* from, int format, unsigned i) {
  switch (format) {
    case kFloat16: return widen(from_half(((const unsigned short*)from)[i]));
    case kBFloat16: return widen(__uint_as_float(unsigned(((const unsigned short*)from)[i]) << 16));
    case kFloat32: return widen(((const float*)from)[i]);
    case kFloat64: return ((const double*)from)[i];
    default: return widen(decode(from + i / kBlock * (kScales + kBlock), i % kBlock));
  }
}

// Sums rows of `count` elements, divides, and writes that in another format. Each warp takes a block.
extern "C" __global__ void recode(const unsigned char* from, int from_format, int rows, int row_bytes,
                                  unsigned char* to, int to_format, int count, int divisor) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, block = thread / 32, lane = thread % 32;
  if (block * kBlock >= count) return;
  float values[2] = {};
  for (int k = 0; k < 2; ++k) {
    const unsigned i = block * kBlock + 32 * k + lane;
    if (i >= count) break;
    double sum = read(from, from_format, i);
    for (int row = 1; row < rows; ++row) sum += read(from + size_t(row) * row_bytes, from_format, i);
    values[k] = narrow(divisor > 1 ? sum / divisor : sum);
  }
  if (to_format == kInt8) return encode(to + block * (kScales + kBlock), lane, values);
  for (int k = 0; k < 2; ++k) {
    const unsigned i = block * kBlock + 32 * k + lane;
    if (i >= count) break;
    switch (to_format) {
      case kFloat16: ((unsigned short*)to)[i] = to_half(values[k]); break;
      case kBFloat16: ((unsigned short*)to)[i] = to_bfloat(values[k]); break;
      case kFloat32: ((float*)to)[i] = values[k]; break;
      default: ((double*)to)[i] = widen(values[k]);
    }
  }
}
"""


def saves_bytes(hosts: Hosts, itemsize: int, compress: str) -> bool:
    return len(hosts) > 1 and itemsize > COMPRESSIONS[compress][1]


def size_of(count: int, form: str) -> int:
    """Return the bytes of so many elements in a format."""
    each, scales = divmod(_BLOCK_BYTES[form], INT8_BLOCK)
    return -(-count // INT8_BLOCK) * _BLOCK_BYTES[form] if scales else count * each


@functools.cache
def _kernel(cupy: Any) -> Any:
    return cupy.RawKernel(_SOURCE, "recode")


def recode(cupy: Any, rows: Any, form: str, target: Any, target_form: str, count: int, divisor: int = 1) -> None:
    """Launch what sums the rows of a matrix of bytes, each `count` elements, and divides that into `target`."""
    if count:
        number = list(_BLOCK_BYTES).index
        read, written = (number(form), *rows.shape), (number(target_form), count, divisor)
        arguments = np.uint64(rows.data.ptr), *map(np.int32, read), np.uint64(target.data.ptr), *map(np.int32, written)
        _kernel(cupy)((-(-count // (_WARPS * INT8_BLOCK)),), (32 * _WARPS,), arguments)


class CompressedSum:
    """One rank's part in a compressed sum or average of one dtype.

    Attributes:
        routes: Those of its messages, whatever the arrays' sizes. They must be connected before the first round.
    """

    def __init__(self, device: Device, hosts: Hosts, rank: int, dtype: str, op: str, compress: str) -> None:
        self._cupy, self._byte, self._rank = device.cupy, device.nccl.NCCL_UINT8, rank
        self._dtype, self._codec, self._divisor = dtype, COMPRESSIONS[compress][0], hosts.size if op == "avg" else 1
        local, self._width = hosts.local(rank), len(hosts)
        self._owners, lane = local[: hosts.smallest], local.index(rank)  # of the lanes
        self._served = local if rank in self._owners else ()
        self._peers = [hosts[host][lane] for host in range(len(hosts))] if self._served else []
        others = {*self._owners, *self._served, *self._peers} - {rank}
        self.routes: frozenset[Route] = frozenset((way, other) for way in ("send", "recv") for other in others)
        _kernel(self._cupy).compile()  # now, since loading it may wait for a kernel that waits for a peer

    def rounds(self, pairs: Sequence[tuple[Any, Any]]) -> Iterator[Round]:
        """Reduce flat sources to their targets, as one array. Launch each round before taking the next."""
        for piece in _pieces(pairs):
            if len(piece) == 1:
                yield from self._reduce(*piece[0])
                continue
            packed, start = self._cupy.empty(sum(source.size for source, _ in piece), "uint8"), 0
            places = [packed[start : (start := start + source.size)] for source, _ in piece]
            for place, (source, _) in zip(places, piece, strict=True):
                self._cupy.copyto(place, source)
            yield from self._reduce(packed, packed)
            for place, (_, target) in zip(places, piece, strict=True):
                self._cupy.copyto(target, place)

    def _reduce(self, source: Any, target: Any) -> Iterator[Round]:
        cupy, rank, dtype, codec = self._cupy, self._rank, self._dtype, self._codec
        count = source.size // size_of(1, dtype)
        share = -(-count // (len(self._owners) * self._width * INT8_BLOCK)) * INT8_BLOCK
        lanes = _deal(range(count), self._owners, share * self._width)
        encoded = cupy.empty(size_of(count, codec), "uint8")
        own = _cut(encoded, codec, lanes)
        rows = yield from self._collect(_cut(source, dtype, lanes), self._served)
        if self._served:
            recode(cupy, rows, dtype, own[rank], codec, len(lanes[rank]))
            parts = _cut(encoded, codec, shares := _deal(lanes[rank], self._peers, share))
            rows = yield from self._collect(parts, self._peers)
            recode(cupy, rows, codec, parts[rank], codec, len(shares[rank]), self._divisor)
            yield self._spread(parts, self._peers)
        yield self._spread(own, self._served)
        recode(cupy, encoded.reshape((1, -1)), codec, target, dtype, count)

    def _collect(self, parts: Mapping[int, Any], givers: Sequence[int]) -> Generator[Round, None, Any]:
        """Send each rank its part, and return a matrix whose rows are the givers' parts for this one."""
        own = parts.get(self._rank)
        if own is not None and len(givers) == 1:
            return own.reshape((1, own.size))
        rows = self._cupy.empty((len(givers), 0 if own is None else own.size), "uint8")
        if rows.size:
            self._cupy.copyto(rows[givers.index(self._rank)], own)
        yield self._swap(parts, {giver: rows[row] for row, giver in enumerate(givers)})
        return rows

    def _spread(self, parts: Mapping[int, Any], takers: Sequence[int]) -> Round:
        """Send this rank's part to the takers, and get each other rank's from it."""
        return self._swap(dict.fromkeys(takers, parts.get(self._rank)), parts)

    def _swap(self, sent: Mapping[int, Any], received: Mapping[int, Any]) -> Round:
        return [
            (way, part.data.ptr, part.size, self._byte, peer)
            for way, parts in (("send", sent), ("recv", received))
            for peer, part in parts.items()
            if peer != self._rank and part.size
        ]


def _deal(elements: range, ranks: Sequence[int], most: int) -> dict[int, range]:
    """Give each rank in turn so many of the elements, while they last."""
    return {rank: elements[turn * most : (turn + 1) * most] for turn, rank in enumerate(ranks)}


def _cut(memory: Any, form: str, spans: Mapping[int, range]) -> dict[int, Any]:
    return {rank: memory[size_of(span.start, form) : size_of(span.stop, form)] for rank, span in spans.items()}


def _pieces(pairs: Sequence[tuple[Any, Any]]) -> Iterator[list[tuple[Any, Any]]]:
    """Cut the arrays' bytes into pieces, each a list of parts of a source and its target."""
    piece, room = [], PIECE_BYTES
    for pair in pairs:
        source, target = (flat.view("uint8") for flat in pair)
        while taken := min(source.size, room):
            piece.append((source[:taken], target[:taken]))
            source, target, room = source[taken:], target[taken:], room - taken
            if not room:
                yield piece
                piece, room = [], PIECE_BYTES
    if piece:
        yield piece
