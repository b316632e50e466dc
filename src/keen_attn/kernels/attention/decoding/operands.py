"""Loading a warp's operands from global memory straight into the registers that its products read.

No other warp needs them, so shared memory would only add a step. A product may take its features in any
order, and so each lane loads 16 neighbouring bytes at once. Keys and values are given as 16-bit tensors: an
e4m3 one has two features in each element, and its products are in fp16.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from keen_attn.kernels.attention.decoding.work import Work
from keen_attn.kernels.attention.schedule.masks import Span
from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.weights.softmax import across_row, ungained
from keen_attn.kernels.device import fp8, ptx
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import AttentionSpec

Words = list[Int32]


def _load(address: Int64, count: int, when: Boolean) -> Words:
    """Zeros unless `when`. A row's other bytes follow at once, so L2 is asked for whole lines."""
    code = f"ld.global.nc.L2::128B.v{count}.b32 {ptx.registers(0, count)}, [%{count}];"
    return list(ptx.asm(code, address, returns=[Int32] * count, when=when))


def _interleave(a: Int32, b: Int32, selectors: tuple[int, int]) -> Words:
    return [ptx.asm("prmt.b32 %0, %1, %2, %3;", a, b, Int32(x), returns=[Int32]) for x in selectors]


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

    def load_query(self, work: Work, row: Int32) -> tuple[Words, Float32 | None]:
        """A packed row in the order of the keys' features, and any factor that its scores then need."""
        (query, head, exists), sequence = work.place(row), work.item.sequence
        exists &= sequence.len_k > 0  # spare rows may hold NaN
        features = [
            (self.first_key_byte + x) // self.itemsize + further
            for x in self.key_offsets
            for further in range(0, 16 // self.itemsize, 8)
        ]
        at = sequence.q_start + query, head
        words = [word for x in features for word in self.q.load_words(*at, x, exists, sequence.index)]
        if self.q.dtype is self.k.dtype:
            return words, None
        # fp16 has room for a row of bf16 once its largest value is brought to 2 ** 14.
        values = self.q.unpack(words)
        largest = functools.reduce(ptx.larger, (ptx.real("abs", x) for x in values), Float32(2.0**-100))
        unit = ((across_row(ptx.larger, largest).bitcast(Int32) & 0x7F800000) - (14 << 23)).bitcast(Float32)
        values = [ungained(x, unit) for x in values]
        return [ptx.pack(self.k.dtype, *values[i : i + 2]) for i in range(0, len(values), 2)], unit

    def open(self, work: Work, span: Span) -> "Reader":
        sequence, size = work.item.sequence, self.value_run * self.itemsize
        firsts = (
            self.first_key_byte,
            self.member * (self.own_width * self.itemsize) + (ptx.lane() >> 2) * size,
        )
        page = sequence.index if self.pages is None else Int32(0)
        k, v = (
            replace(
                x, address=x.at(sequence.k_start, work.kv_head, 0, page) + first, width=x.width * 2 - first
            )
            for x, first in zip((self.k, self.v), firsts, strict=True)
        )
        ids = None if self.pages is None else self.pages.row_of(sequence)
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
    ids: Int64 | None  # the request's row of a block table, or 0 if its one page is `sequence`
    sequence: Int32

    def reads(self, key: Int32) -> Boolean:
        return (self.span[0] <= key) & (key < self.span[1])

    def look_up(self, column: Int32) -> Int32:
        """Lane `i` gets the page of a tile's key `i`. The audit has passed it, so its low word is enough."""
        if (pages := self.operands.pages) is None:
            return self.sequence
        key = column + ptx.lane()
        address = self.ids + ptx.wide(key >> pages.size_log2, Int32(pages.ids.step) & -2)
        page = ptx.asm(
            "ld.global.nc.b32 %0, [%1];", address, returns=[Int32], when=self.reads(key) & (self.ids != 0)
        )
        return page | ptx.select(self.ids == 0, self.sequence, 0)

    def _row(
        self, x: GlobalTensor, column: Int32, key: Int32, pages: Int32, offsets: range, size: int
    ) -> Words:
        row, address = column + key, x.address
        room = ptx.select(self.reads(row), x.width, 0)
        if self.operands.pages is not None:
            row &= (Int32(1) << self.operands.pages.size_log2) - 1
            address += ptx.wide(Uint32(cute.arch.shuffle_sync(pages, key)), x.skew)
        address += ptx.wide(Uint32(row), x.row_bytes)
        return [word for at in offsets for word in _load(address + at, size // 4, room > at)]

    def keys(self, column: Int32, pages: Int32) -> list[Words]:
        """For each eight."""
        firsts, offsets = range(0, self.operands.sweep.tile_columns, 8), self.operands.key_offsets
        return [self._row(self.k, column, first + (ptx.lane() >> 2), pages, offsets, 16) for first in firsts]

    def values(self, column: Int32, pages: Int32) -> list[Words]:
        """For the lane's two keys in every eight."""
        own, size = self.operands, self.operands.value_run * self.operands.itemsize
        keys = (first + odd for first in range(0, own.sweep.tile_columns, 8) for odd in range(2))
        offsets = range(0, own.own_width * own.itemsize, 8 * size)
        return [self._row(self.v, column, key + (ptx.lane() & 3) * 2, pages, offsets, size) for key in keys]
