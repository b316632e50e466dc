"""The loader warpgroup of a sparse sweep. It gathers each step's keys with `cp.async`, by their ids.

Eight threads copy 128 bytes of a row, into the swizzle that TMA would give. A key that does not count is
not read: it becomes zeros, and the scorer is told -1 for its id. Steps end at an item's last key that counts.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from keen_attn.kernels.attention.schedule.stream import DONE, FIRST, ITEM_SHIFT, LAST
from keen_attn.kernels.attention.sm90.wide_shared import WideShared
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.channel import Channel
from keen_attn.kernels.device.fragments import read_operand
from keen_attn.kernels.device.sm90.tiles import Tile
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.sparse.selection import Selection, Work
from keen_attn.kernels.specs.wide import PANEL, ROWS

THREADS = 128
AT_ONCE = THREADS // 8  # rows
_WARNING = 4  # steps before its end, an item asks L2 for the operands of the next


def copy_row(tile: Tile, first: int, source: Int64, exists: Boolean) -> None:
    """Start this thread's share of the 16 rows from `first`. `source` is the start of its own row."""
    row, piece = (ptx.thread() & 127) >> 3, ptx.thread() & 7
    target = tile.address + row * 128 + ((piece ^ row) & 7) * 16
    offsets = ((first * 128 + i * tile.panel_bytes, i * 128) for i in range(tile.width // PANEL))
    copies = "".join(f"cp.async.cg.shared.global [%0 + {to}], [%1 + {at}], 16, no;" for to, at in offsets)
    ptx.asm(
        f"{{ .reg .pred no; setp.eq.b32 no, %2, 0; {copies} }}", target, source + piece * 16, Int32(exists)
    )


def copy_heads(tile: Tile, x: GlobalTensor, selection: Selection, work: Work, needed: Boolean) -> None:
    """A query without keys may be a spare one that holds NaN. Unless it is `needed`, it becomes zeros."""
    for first in range(0, ROWS, AT_ONCE):
        head = work.head + first + (ptx.thread() >> 3)
        source = x.at(work.query, ptx.least(head, selection.heads - 1), 0)
        copy_row(tile, first, source, needed & (head < selection.heads))


def hold_rows(held: cute.Tensor, starts: list[Int64]) -> None:
    """Fill an operand from global memory, given where the thread's two rows start."""
    words = cute.recast_tensor(held, Int32)
    for i, word in enumerate(read_operand(starts, cute.size(held) * 2)):
        words[i] = word


def publish_copies(channel: Channel, use: Int32) -> None:
    ptx.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", channel.full_barrier(use))


@dataclass(frozen=True)
class Gatherer:
    selection: Selection
    shared: WideShared
    kv: Any  # a `GlobalTensor`, or `Caches`
    rows: tuple[GlobalTensor, ...]
    closing: GlobalTensor | None  # what the accumulating warpgroups read at the end of an item

    @cute.jit
    def run(self) -> None:
        selection, columns, count = self.selection, self.shared.sweep.tile_columns, Int32(0)
        for item in cutlass.range(selection.items(), unroll=1):
            work = selection.work(item)
            keys = self.read(work, work.start)
            # An item without keys gets one step of zeros, so that consumers have no special case.
            extent = selection.extent(work)
            last = ptx.divide(ptx.most(extent - 1, 0), columns)
            for tile in cutlass.range(last + 1, unroll=1):
                flags = ptx.select(tile == 0, FIRST, 0) | ptx.select(tile == last, LAST, 0)
                following = self.read(work, work.start + (tile + 1) * columns)
                self.load_keys(count, flags | item << ITEM_SHIFT, keys)
                if tile == 0:
                    self.load_rows(self.pinned(item), extent > 0)
                if tile == ptx.most(last - _WARNING, 0):
                    if cutlass.const_expr(self.closing is not None):
                        self.prefetch_heads(self.closing, selection.work(self.pinned(item)))
                    if item + 1 < selection.items():
                        self.prefetch(selection.work(self.pinned(item) + 1))
                keys = following
                count += 1
        self.shared.steps.acquire(count)
        self.announce(count, Int32(DONE))
        self.finish(count)
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    def finish(self, count: Int32) -> None:
        """Publish the keys of the step before this one, if `load_keys` has left that for later."""

    def read(self, work: Work, first: Int32) -> list[Int32]:
        places = (first + (ptx.thread() >> 3) + i for i in range(0, self.shared.sweep.tile_columns, AT_ONCE))
        return [self.selection.ids_of(work).read(work.query, place, place < work.end) for place in places]

    def pinned(self, item: Int32) -> Int32:
        """What follows from it stays inside its branch. A backward's loaders would have to spill that."""
        return cute.arch.shuffle_sync(item, 0) if self.shared.sweep.scatters else item

    def announce(self, count: Int32, cue: Int32) -> None:
        ptx.store("shared", self.shared.steps.buffer(count), cue, when=ptx.thread() == 0)
        self.shared.steps.publish(count)

    def load_keys(self, count: Int32, cue: Int32, keys: list[Int32]) -> None:
        shared = self.shared
        keys = [ptx.select(self.selection.counts(key), key, -1) for key in keys]
        shared.steps.acquire(count)
        for i, key in enumerate(keys):
            address = shared.step_data(count) + (ptx.thread() >> 3) * 4 + i * AT_ONCE * 4
            ptx.store("shared", address, key, when=ptx.thread() & 7 == 0)
        self.announce(count, cue)
        for half, (feature, _) in enumerate(shared.sweep.halves):
            shared.kept[half].acquire(count)
            for i, key in enumerate(keys):
                source = self.kv.at(ptx.most(key, 0), Int32(0), feature)
                copy_row(shared.kept_tile(half, count), i * AT_ONCE, source, key >= 0)
            publish_copies(shared.kept[half], count)

    def load_rows(self, item: Int32, needed: Boolean) -> None:
        work = self.selection.work(item)
        for operand, channel in enumerate(self.shared.rows):
            channel.acquire(item)
            copy_heads(self.shared.row_tile(operand, item), self.rows[operand], self.selection, work, needed)
            publish_copies(channel, item)

    @cute.jit
    def prefetch_heads(self, x: GlobalTensor, work: Work) -> None:
        head = ptx.least(work.head + (ptx.thread() >> 1), self.selection.heads - 1)
        for feature in cutlass.range((ptx.thread() & 1) * PANEL, x.width, 2 * PANEL, unroll=1):
            ptx.asm("prefetch.global.L2 [%0];", x.at(work.query, head, feature))

    @cute.jit
    def prefetch(self, work: Work) -> None:
        for i in cutlass.range_constexpr(len(self.rows)):
            self.prefetch_heads(self.rows[i], work)
        for index in cutlass.range(work.start + ptx.thread() * 32, work.end, THREADS * 32, unroll=1):
            ptx.asm("prefetch.global.L2 [%0];", self.selection.ids_of(work).at(work.query, index))
