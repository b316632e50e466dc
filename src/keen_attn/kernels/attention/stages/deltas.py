"""The first kernel of the softmax backward: each query's delta, `dout . out`.

It is a tensor-core product in the same steps of 16 features as `dout . v`. So where a row's output is one of
the values, the two give the same bits, and their difference is exactly 0.
"""

import operator
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from keen_attn.kernels.attention.stages.leaks import LeakSums
from keen_attn.kernels.attention.weights.anchored import PEAKED, Anchored
from keen_attn.kernels.attention.weights.rests import Rests
from keen_attn.kernels.attention.weights.row_registers import across_row
from keen_attn.kernels.attention.weights.row_stats import NO_MAX, gained
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90.tiles import Tile
from keen_attn.kernels.device.tensors import GlobalTensor


@dataclass(frozen=True)
class Anchoring:
    """The anchored backward has its own deltas, which include the remainder. Its sums are cleared."""

    softmax: Anchored
    sums: LeakSums


@dataclass(frozen=True)
class Deltas:
    softmax: Softmax
    dout: GlobalTensor
    out: GlobalTensor
    length: Int32  # how many rows each index of the leading dimension has
    heads: Int32
    rests: Rests | None  # their product with `dout` is stored as the remainder
    anchoring: Anchoring | None
    width: Constexpr[int]
    parts: Constexpr[int]  # the sweeps' `score_parts`
    in_order: Constexpr[bool]  # whether features must also have their places within a step
    squares: Int64 | None = None  # fp32 `[rows, heads]`, for the squared length of each row of `dout`

    @property
    def threads(self) -> int:
        """Four for each row. Wide rows take so many registers that one large block would have an SM alone."""
        return 256 if self.width <= 256 else 64

    def find(self, stream: Any, chains: bool = False) -> None:
        """If it `chains`, it runs beside the planner that it follows, and ends after that."""
        blocks = ptx.ceil_divide(self.softmax.deltas.rows, self.threads // 4) * self.heads
        _find(self, chains).launch(
            grid=[blocks, 1, 1], block=[self.threads, 1, 1], stream=stream, use_pdl=chains
        )


@cute.kernel
def _find(deltas: Deltas, chains: Constexpr[bool]) -> None:
    ptx.admit_successor(chains)
    _find_in_block(deltas)
    if cutlass.const_expr(deltas.anchoring is not None):
        assert deltas.anchoring is not None
        _clear_sums(deltas.anchoring.sums, deltas.threads)
    if ptx.block() == cute.arch.grid_dim()[0] - 1:
        ptx.await_predecessor(chains)


@cute.jit
def _clear_sums(sums: LeakSums, threads: Constexpr[int]) -> None:
    """Each block takes an equal stretch."""
    start = sums.first_zero
    end, stride = sums.address + sums.size, threads * 16
    rounds = Int32(Float32(end - start) / (Float32(cute.arch.grid_dim()[0]) * (0.999 * stride))) + 1
    address = start + ptx.wide(ptx.block(), rounds) * stride + ptx.thread() * 16
    for _ in cutlass.range(rounds, unroll=1):
        ptx.store("global", address, 0, 0, 0, 0, when=address < end)
        address += stride


def _find_in_block(c: Deltas) -> None:
    """A warp multiplies eight rows of `dout` by the same rows of `out`, and keeps the diagonal."""
    tile = ptx.divide(ptx.block(), c.heads)
    head, own = ptx.block() - tile * c.heads, tile * (c.threads // 4) + (ptx.thread() >> 2)
    row = ptx.least(own, c.softmax.deltas.rows - 1)
    load = _load_steps_in_order if c.in_order else _load_steps
    sides = (load(x, row, head, ptx.divide(row, c.length), c.width) for x in (c.dout, c.out))
    steps = list(zip(*sides, strict=True))
    shift = ptx.load("global", c.softmax.stats.at(head, row) + 4, 1, Float32)
    gain = c.softmax.gain(head, row)

    count = len(steps) // c.parts
    parts = [_diagonal(steps[first : first + count], c.out.dtype) for first in range(0, len(steps), count)]
    rest = Float32(0.0) if c.rests is None else _dot_rest(c, c.rests, row, head, steps)
    # A row that sees no key may be a spare one, whose `dout` is NaN.
    delta, rest = (
        ptx.select(shift == NO_MAX, 0.0, gained(x, gain), Float32) for x in (ptx.add_in_pairs(parts), rest)
    )
    stores = (ptx.lane() & 3 == ptx.lane() >> 3) & (own == row)
    remainder = Float32(0.0) if c.softmax.is_capped else rest  # see `Capped`
    ptx.store("global", c.softmax.deltas.at(head, row), delta, remainder, when=stores)
    if c.squares is not None:
        square = _diagonal([(dout, dout) for dout, _ in steps], c.dout.dtype)
        ptx.store("global", c.squares + (ptx.wide(row, c.heads) + head) * 4, square, when=stores)
    if c.anchoring is not None:
        anchor = c.anchoring.softmax.load_anchor(head, row)
        key = ptx.select(anchor.log_total < PEAKED, anchor.key, -1)
        ptx.store("global", c.anchoring.softmax.deltas.at(head, row), delta + rest, key, when=stores)
        _clear_patch(c.anchoring.sums, head, key)


def of_tiles(dout: Tile, out: Tile) -> list[Float32]:
    """For a consumer whose sweep `finds_deltas`: those of its two rows."""
    steps = [(dout.load_step(step), out.load_step(step)) for step in range(dout.width // 16)]
    sums = (_diagonal([(a[half::2], b[half::2]) for a, b in steps], dout.dtype) for half in range(2))
    return [cute.arch.shuffle_sync(x, ptx.lane() & 28 | ptx.lane() >> 3) for x in sums]


def _diagonal(steps: list[Any], dtype: Any) -> Float32:
    sums = [Float32(0.0)] * 4
    for left, right in steps:
        sums = ptx.warp_product(dtype, [left[0], left[0], left[1], left[1]], right, sums)
    return ptx.select(ptx.lane() & 4 == 0, sums[0], sums[1], Float32)


def _load_steps(x: GlobalTensor, row: Int32, head: Int32, sequence: Int32 | None, width: int) -> list[Any]:
    """Two words of each 16 features. Hopper sums all 16 at once, so a lane may have any four."""
    feature, code = (ptx.lane() & 3) * 4, "ld.global.nc.v2.b32 { %0, %1 }, [%2];"
    address = x.at(row, head, feature, sequence)
    return [
        ptx.asm(code, address + first * 2, returns=[Int32] * 2, when=first + feature < x.width)
        for first in range(0, width, 16)
    ]


def _load_steps_in_order(x: GlobalTensor, row: Int32, head: Int32, sequence: Int32, width: int) -> list[Any]:
    """Ampere and Ada round after the first eight. The true width is a multiple of 8."""
    address, code = x.at(row, head, (ptx.lane() & 3) * 2, sequence), "ld.global.nc.b32 %0, [%1];"
    words = [ptx.asm(code, address + at * 2, returns=[Int32], when=at < x.width) for at in range(0, width, 8)]
    return [words[i : i + 2] for i in range(0, len(words), 2)]


def _dot_rest(c: Deltas, rests: Rests, row: Int32, head: Int32, steps: list[Any]) -> Float32:
    total, lane = Float32(0.0), ptx.lane() & 3
    words = rests.load(row, head, 0, c.width, lane) if c.in_order else rests.load_in_fours(row, head, c.width)
    for word, sides in zip(words, steps, strict=False):
        dout, out = ([x for pair in side for x in ptx.unpack(c.out.dtype, pair)] for side in sides)
        for x, y in zip(dout, rests.decode(word, out), strict=True):
            total += x * y
    return across_row(operator.add, total)


@cute.jit
def _clear_patch(sums: LeakSums, head: Int32, anchor: Int32) -> None:
    """A row leaves it to the one before if they share their anchor, as all do with a sink."""
    before = cute.arch.shuffle_sync(anchor, (ptx.lane() - 4) & 31)
    if (anchor >= 0) & ((ptx.lane() < 4) | (anchor != before)):
        address = sums.patch_at(sums.key_head(head), anchor, (ptx.lane() & 3) * 4)
        for feature in cutlass.range_constexpr(0, sums.width, 16):
            ptx.store("global", address + feature * 4, 0, 0, 0, 0)
