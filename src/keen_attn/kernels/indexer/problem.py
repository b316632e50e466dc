"""The run-time facts of a call to the indexer, and how its queries are dealt to the blocks."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Constexpr, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from keen_attn.kernels.attention.schedule.problem import Ints
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import fake_tensor
from keen_attn.kernels.specs.indexer import CANDIDATE_BYTES, IndexerNumbers


def fake_arguments() -> tuple[Any, ...]:
    """A call takes the keys as `[K, 1, words]` bfloat16, and the tuple of `IndexerNumbers`."""
    numbers = tuple(Int64(0) for _ in IndexerNumbers._fields)
    return fake_tensor(BFloat16), numbers, make_fake_stream(use_tvm_ffi_env_stream=True)


@dataclass(frozen=True)
class Matrix:
    address: Int64
    row_bytes: Int64
    column_bytes: Int64

    def at(self, row: Int32, column: Int32 | int = 0) -> Int64:
        return self.address + ptx.wide(row, self.row_bytes) + ptx.wide(column, self.column_bytes)


@dataclass(frozen=True)
class Inputs:
    q: Matrix
    weights: Matrix
    weights_kind: Int32
    k_scale: Matrix

    @staticmethod
    def of(n: IndexerNumbers) -> "Inputs":
        return Inputs(
            Matrix(n.q, n.q_row_bytes, n.q_head_bytes),
            Matrix(n.weights, n.weights_row_bytes, n.weights_head_bytes),
            Int32(n.weights_kind),
            Matrix(n.k_scale, n.k_scale_bytes, Int64(0)),
        )

    def weight(self, row: Int32, head: Int32, hopper: bool = False) -> Float32:
        from_bfloat16 = "cvt.f32.bf16 %0, x;" if hopper else "mov.b32 %0, { 0, x };"
        return ptx.asm(
            "{ .reg .pred wide, half; .reg .b16 x; setp.eq.s32 wide, %2, 0; setp.eq.s32 half, %2, 2;"
            f" mov.b16 x, 0; @!wide ld.global.nc.b16 x, [%1]; {from_bfloat16} @half cvt.f32.f16 %0, x;"
            " @wide ld.global.nc.f32 %0, [%1]; }",
            *(self.weights.at(row, head), self.weights_kind),
            returns=[Float32],
        )

    def scales(self, keys: list[Int32], count: Int32) -> list[Float32]:
        """Keys from `count` on get the last one's."""
        return [ptx.load("global", self.k_scale.at(ptx.least(key, count - 1)), 1, Float32) for key in keys]


@dataclass(frozen=True)
class Share:
    """One split of the keys, for one group of queries."""

    first_row: Int32
    split: Int32
    splits: Int32


@dataclass(frozen=True)
class IndexProblem:
    rows: Int32
    keys: Int32
    topk: Int32
    blocks: Int32
    split_groups: Int32
    splits: Int32
    capacity: Int32
    lists: Int64
    starts: Ints
    ends: Ints
    out: Matrix
    spec: Constexpr[Any]

    @staticmethod
    def of(n: IndexerNumbers, spec: Any) -> "IndexProblem":
        counts = (Int32(x) for x in (n.rows, n.keys, n.topk, n.blocks, n.split_groups, n.splits, n.capacity))
        ranges = Ints(n.starts, n.starts_step), Ints(n.ends, n.ends_step)
        return IndexProblem(*counts, n.lists, *ranges, Matrix(n.out, n.out_row_bytes, n.out_id_bytes), spec)  # type: ignore[call-arg]

    def range_of(self, row: Int32) -> tuple[Int32, Int32]:
        """A row's first key, and how many it has."""
        start, end = (ptx.clamp(x.at(row), 0, self.keys) for x in (self.starts, self.ends))
        return start, ptx.most(end - start, 0)

    def scored_range(self, row: Int32) -> tuple[Int32, Int32]:
        """The same, but empty for a row past the end, and for one that keeps all its keys."""
        start, length = self.range_of(ptx.least(row, self.rows - 1))
        return start, ptx.select((row < self.rows) & (length > self.topk), length, 0)

    def id_of(self, row: Int32, key: Int32, exists: Boolean | bool = True) -> Int32:
        """What the result calls a row's key."""
        return ptx.select(Boolean(exists), key, -1)

    def list_address(self, block: Int32, query: Int32 | int) -> Int64:
        return self.lists + ptx.wide(block * self.spec.group + query, self.capacity * CANDIDATE_BYTES)

    def count_address(self, block: Int32, query: Int32) -> Int64:
        return self.list_address(self.blocks, 0) + (block * self.spec.group + query) * 4

    def _place(self, turn: Int32) -> Int32:
        """Blocks take whole groups back and forth, which evens out ranges that grow with the row."""
        return turn * self.blocks + ptx.select(turn & 1 == 0, ptx.block(), self.blocks - 1 - ptx.block())

    def _whole_turns(self) -> Int32:
        whole = ptx.ceil_divide(self.rows, self.spec.group) - self.split_groups
        rounds = ptx.divide(whole, self.blocks)
        return rounds + Int32(self._place(rounds) < whole)

    def turns(self) -> Int32:
        """How many shares this block has."""
        return self._whole_turns() + Int32(ptx.block() < self.split_groups * self.splits)

    @cute.jit
    def share(self, turn: Int32) -> Share:
        """A block takes its split last, so that those candidates are still there to be merged."""
        group, split, splits = (
            ptx.ceil_divide(self.rows, self.spec.group) - 1 - self._place(turn),
            Int32(0),
            Int32(1),
        )
        if turn == self._whole_turns():
            group, splits = ptx.divide(ptx.block(), self.splits), self.splits
            split = ptx.block() - group * splits
        return Share(group * self.spec.group, split, splits)

    def tile_range(self, share: Share) -> tuple[Int32, Int32]:
        """For a warp: the share's first tile of keys, and how many it has."""
        size = self.spec.key_tile
        start, length = self.scored_range(share.first_row + ptx.least(ptx.lane(), self.spec.group - 1))
        first = cute.arch.warp_redux_sync(ptx.select(length > 0, ptx.divide(start, size), 2**30), "min")
        end = cute.arch.warp_redux_sync(
            ptx.select(length > 0, ptx.ceil_divide(start + length, size), 0), "max"
        )
        count = ptx.most(end - first, 0)
        skipped = ptx.divide(count * share.split, share.splits)
        return first + skipped, ptx.divide(count * (share.split + 1), share.splits) - skipped

    @property
    def split_rows(self) -> Int32:
        return ptx.least(self.split_groups * self.spec.group, self.rows)

    @property
    def merging_blocks(self) -> Int32:
        """How many blocks of the merge the GPU holds at once."""
        return 2 * self.blocks

    @property
    def most_listed(self) -> Int32:
        """How many candidates a split may leave to the merge."""
        return self.loose_limit

    @property
    def loose_limit(self) -> Int32:
        """How many candidates may stay when a list is narrowed on the way, which saves passes over it."""
        return self.topk + (self.topk >> 3) + 32
