"""Loading a warp's operands from global memory straight into the registers that its products read.

No other warp needs them, so shared memory would only add a step. A product may take its features in any
order, and so each lane loads 16 neighbouring bytes at once. Keys and values are given as 16-bit tensors: an
e4m3 one has two features in each element, and its products are in fp16.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from keen_attn.kernels.attention.decoding.work import Work
from keen_attn.kernels.attention.schedule.masks import Span
from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.stages.audit import strays
from keen_attn.kernels.attention.weights.row_registers import across_row
from keen_attn.kernels.attention.weights.row_stats import ungained
from keen_attn.kernels.device import fp8, ptx
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import AttentionSpec

Words = list[Int32]


def _load(address: Int64, count: int, when: Boolean, otherwise: Words | None) -> Words:
    """By default, zeros unless `when`. A row's other bytes follow at once, so L2 is asked for whole lines."""
    code = f"ld.global.nc.L2::128B.v{count}.b32 {ptx.registers(0, count)}, [%{count}];"
    if otherwise is None:
        return list(ptx.asm(code, address, returns=[Int32] * count, when=when))
    moves = "".join(f"mov.b32 %{i}, %{count + 2 + i}; " for i in range(count))
    code = f"{{ .reg .pred go; setp.ne.b32 go, %{count + 1}, 0; {moves}@go {code} }}"
    return list(ptx.asm(code, address, Int32(when), *otherwise, returns=[Int32] * count))


def _interleave(a: Int32, b: Int32, selectors: tuple[int, int]) -> Words:
    return [ptx.asm("prmt.b32 %0, %1, %2, %3;", a, b, Int32(x), returns=[Int32]) for x in selectors]


def in_fp16(values: list[Float32]) -> tuple[Words, Float32]:
    """A lane's part of a row of bf16, and its unit. There is room once the largest is brought to 2 ** 14."""
    largest = functools.reduce(ptx.larger, (ptx.real("abs", x) for x in values), Float32(2.0**-100))
    unit = ((across_row(ptx.larger, largest).bitcast(Int32) & 0x7F800000) - (14 << 23)).bitcast(Float32)
    values = [ungained(x, unit) for x in values]
    return [ptx.pack(cutlass.Float16, *values[i : i + 2]) for i in range(0, len(values), 2)], unit


@dataclass(frozen=True)
class Operands:
    q: GlobalTensor
    k: GlobalTensor
    v: GlobalTensor
    pages: Pages | None
    spec: Constexpr[AttentionSpec]

    @property
    def sweep(self) -> Any:
        return self.spec.sweeps[0]

    @property
    def itemsize(self) -> int:
        return 1 if self.spec.quantised else 2

    @property
    def member(self) -> Int32:
        return (ptx.thread() >> 5) & (self.sweep.crew_size - 1)

    @property
    def own_width(self) -> int:
        """Of the values."""
        return self.spec.value_dim // self.sweep.crew_size

    @property
    def value_run(self) -> int:
        """How many neighbouring features of a value a lane loads. Eight lanes share a row."""
        return min(16 // self.itemsize, self.own_width // 8)

    @property
    def key_offsets(self) -> range:
        """Of a lane's 16 bytes of a key, from its first. Four lanes share a row, and a crew takes turns."""
        return range(0, self.spec.head_dim * self.itemsize, 64 * self.sweep.crew_size)

    @property
    def first_key_byte(self) -> Int32:
        return (self.member * 4 + (ptx.lane() & 3)) * 16

    def load_query(self, work: Work, row: Int32) -> Words:
        """A packed row, in the order of the keys' features."""
        (query, head, exists), sequence = work.place(row), work.item.sequence
        exists &= sequence.len_k > 0  # spare rows may hold NaN
        features = [
            (self.first_key_byte + x) // self.itemsize + further
            for x in self.key_offsets
            for further in range(0, 16 // self.itemsize, 8)
        ]
        at = sequence.q_start + query, head
        return [word for x in features for word in self.q.load_words(*at, x, exists, sequence.index)]

    def converted(self, query: Words) -> tuple[Words, Float32 | None]:
        """In the type of the products, with any factor that its scores then need."""
        return (query, None) if self.q.dtype is self.k.dtype else in_fp16(self.q.unpack(query))

    def open(self, work: Work, span: Span) -> "Reader":
        sequence, size = work.item.sequence, self.value_run * self.itemsize
        firsts = (
            self.first_key_byte,
            self.member * (self.own_width * self.itemsize) + (ptx.lane() >> 2) * size,
        )
        page, ids = sequence.index, None
        if self.pages is not None:  # without a table, the request's own page counts as page 0
            page, ids = ptx.select(self.pages.ids.address == 0, page, 0), self.pages.row_of(sequence)
        k, v = (
            replace(
                x, address=x.at(sequence.k_start, work.kv_head, 0, page) + first, width=x.width * 2 - first
            )
            for x, first in zip((self.k, self.v), firsts, strict=True)
        )
        return Reader(self, k, v, span, ids, sequence.index)

    def _widened(self, words: Words) -> Words:
        return (
            [x for word in words for x in fp8.widen(word, self.sweep.recent)]
            if self.spec.quantised
            else words
        )

    def dot(self, scores: cute.Tensor, queries: list[Words], keys: list[Words]) -> None:
        for group, words in enumerate(map(self._widened, keys)):
            sums = [Float32(0.0)] * 4
            for i in range(0, len(words), 2):
                left = [row[i + half] for half in range(2) for row in queries]
                sums = ptx.warp_product(self.k.dtype, left, words[i : i + 2], sums)
            for i, x in enumerate(sums):
                scores[group * 4 + i] = x

    def add_product(self, acc: cute.Tensor, weights: Words, values: list[Words]) -> None:
        """A right operand's word has one feature of two keys. `value_feature` has the order that results."""
        selectors = (0x5140, 0x7362) if self.spec.quantised else (0x5410, 0x7632)
        rights = [
            self._widened([x for pair in zip(even, odd, strict=True) for x in _interleave(*pair, selectors)])
            for even, odd in zip(values[::2], values[1::2], strict=True)
        ]
        for piece, words in enumerate(zip(*rights, strict=True)):
            sums = [acc[piece * 4 + i] for i in range(4)]
            for i in range(0, len(words), 2):
                sums = ptx.warp_product(self.v.dtype, weights[2 * i : 2 * i + 4], words[i : i + 2], sums)
            for i, x in enumerate(sums, piece * 4):
                acc[i] = x

    def value_feature(self, i: int) -> Int32:
        """That of element `i` of the accumulator."""
        load, inside = divmod(i // 4, self.value_run)
        own = self.member * self.own_width + (ptx.lane() & 3) * (2 * self.value_run)
        return own + ((load * 8 + i % 2) * self.value_run + inside)


@dataclass(frozen=True)
class Reader:
    """A lane's loads during one piece of work. Keys outside the `span` are not read, as they may be NaN."""

    operands: Operands
    k: GlobalTensor  # from the lane's first byte of its head, with the bytes from there on as the width
    v: GlobalTensor
    span: Span
    ids: Int64 | None  # the request's row of a block table, or 0
    sequence: Int32

    def reads(self, key: Int32) -> Boolean:
        return (self.span[0] <= key) & (key < self.span[1])

    def look_up(self, column: Int32) -> Int32:
        """Lane `i` gets the page of a tile's key `i`, or its low word. It may be a stray."""
        if (pages := self.operands.pages) is None:
            return self.sequence
        key = column + ptx.lane()
        address = self.ids + ptx.wide(key >> pages.size_log2, Int32(pages.ids.step) & -2)
        reads = self.reads(key) & (pages.ids.address != 0)
        return ptx.asm("ld.global.nc.b32 %0, [%1];", address, returns=[Int32], when=reads)

    def clamped(self, page: Int32) -> Int32:
        """This waits for the look-up, so it comes as late as it can."""
        if (pages := self.operands.pages) is None:
            return page
        return Int32(cutlass.min(Uint32(page), Uint32(pages.count - 1)))

    def has_strays(self, member: Int32, members: Int32) -> Boolean:
        """Of the span's pages, this thread looks at one in `members`."""
        pages, (start, end) = self.operands.pages, self.span
        assert pages is not None
        used = ptx.select(start < end, ((end - 1) >> pages.size_log2) + 1, 0)
        first = pages.first_ids.at(self.sequence)
        return strays(pages, first, (start >> pages.size_log2) + member, used, members, 1)

    def _row(
        self,
        x: GlobalTensor,
        column: Int32,
        key: Int32,
        pages: Int32,
        offsets: range,
        size: int,
        old: Words | None,
    ) -> Words:
        row, address = column + key, x.address
        room = ptx.select(self.reads(row), x.width, 0)
        if self.operands.pages is not None:
            row &= (Int32(1) << self.operands.pages.size_log2) - 1
            address += ptx.wide(Uint32(cute.arch.shuffle_sync(pages, key)), x.skew)
        address += ptx.wide(Uint32(row), x.row_bytes)
        count = size // 4
        olds = (None if old is None else old[i * count :][:count] for i in range(len(offsets)))
        loads = (_load(address + at, count, room > at, each) for at, each in zip(offsets, olds, strict=True))
        return [word for words in loads for word in words]

    def keys(self, column: Int32, pages: Int32, old: list[Words] | None = None) -> list[Words]:
        """For each eight. A key that is not read is hidden, so its `old` words may stay in place."""
        firsts, offsets = range(0, self.operands.sweep.tile_columns, 8), self.operands.key_offsets
        keys = (first + (ptx.lane() >> 2) for first in firsts)
        olds = old if old else [None] * len(firsts)
        return [self._row(self.k, column, x, pages, offsets, 16, y) for x, y in zip(keys, olds, strict=True)]

    def values(self, column: Int32, pages: Int32) -> list[Words]:
        """For the lane's two keys in every eight."""
        own, size = self.operands, self.operands.value_run * self.operands.itemsize
        keys = (first + odd for first in range(0, own.sweep.tile_columns, 8) for odd in range(2))
        offsets = range(0, own.own_width * own.itemsize, 8 * size)
        return [
            self._row(self.v, column, key + (ptx.lane() & 3) * 2, pages, offsets, size, None) for key in keys
        ]
