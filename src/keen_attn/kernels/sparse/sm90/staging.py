"""The loader warpgroup over an FP8 cache. It stages each step's keys, and widens those of the step before.

A key is staged as it is stored, by one bulk copy that has a whole step to arrive. A warp copies the keys that
it will widen, so it may overwrite them without waiting for the other warps.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from keen_attn.kernels.attention.sm90.wide_shared import WideShared
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.channel import Allocator, Channel
from keen_attn.kernels.sparse.paged.caches import Record
from keen_attn.kernels.sparse.paged.mantissas import GROUPS, Mantissas
from keen_attn.kernels.sparse.paged.widening import PLAIN, KeyTile, Row, Widening
from keen_attn.kernels.sparse.selection import Work
from keen_attn.kernels.sparse.sm90 import gather
from keen_attn.kernels.specs.dsa_paged import PagedSparseSpec

_AHEAD = 2  # pieces that a thread loads before it widens one


@dataclass(frozen=True)
class Staging:
    """What follows the sweep's own shared memory."""

    keys: Channel  # which is never released
    tables: Channel  # of `Mantissas`, with one stage more than the tiles, so that it need not wait for them
    columns: int
    scales: int  # where they are in a staged key
    end: Any

    @staticmethod
    def after(shared: WideShared, spec: PagedSparseSpec) -> "Staging":
        memory, columns = Allocator(shared.end + 15 & -16), spec.tiling.columns
        stages = shared.sweep.kept_stages + 1
        size, scales = (656, 512) if spec.has_mantissas else (592, 576)
        keys = Channel(memory.take(2 * 16), memory.take(2 * columns * size), 2, columns * size)
        table_bytes = Mantissas(0, columns, chained=True).size * spec.has_mantissas
        tables = Channel(0, memory.take(stages * table_bytes), stages, table_bytes)
        return Staging(keys, tables, columns, scales, memory.end)

    @property
    def key_bytes(self) -> int:
        return self.keys.stage_bytes // self.columns

    def key(self, count: Int32, column: Int32) -> Int32:
        """Neighbours lie four keys apart, an odd multiple of 64 bytes, so loads have no bank conflict."""
        place = column & -8 | (column & 1) << 2 | (column >> 1) & 3
        return self.keys.buffer(count) + place * self.key_bytes

    def mantissas(self, count: Int32) -> Mantissas:
        return Mantissas(self.tables.buffer(count), self.columns, chained=True)


@dataclass(frozen=True)
class Stager(gather.Gatherer):
    @property
    def staging(self) -> Staging:
        return Staging.after(self.shared, self.kv.spec)

    @property
    def widening(self) -> Widening:
        return Widening(self.kv.spec, gather.THREADS)

    def read(self, work: Work, first: Int32) -> list[Int32]:
        """The thread's place in the list, and its slot."""
        place = first + self.widening.column
        return [place, self.selection.read(work.query, place, place < work.end)]

    def load_keys(self, count: Int32, cue: Int32, keys: list[Int32]) -> None:
        shared, widening, (place, slot) = self.shared, self.widening, keys
        record = self.kv.locate(slot, place)
        self.stage(count, record)
        shared.steps.acquire(count)
        ptx.store("shared", shared.step_data(count) + widening.column * 4, record.mark, when=widening.leads)
        self.announce(count, cue)
        self.finish(count)

    @cute.jit
    def stage(self, count: Int32, record: Record) -> None:
        """A key that is skipped is not read, and becomes zeros."""
        staging, leads, has_mantissas = self.staging, self.widening.leads, self.kv.spec.has_mantissas
        target, barrier = staging.key(count, self.widening.column), staging.keys.full_barrier(count)
        size, copies = staging.key_bytes if has_mantissas else staging.scales, leads & record.exists
        cute.arch.sync_warp()
        if leads & ~record.exists:
            for offset in cutlass.range(0, staging.key_bytes, 16, unroll=1):
                ptx.store("shared", target + offset, 0, 0, 0, 0)
            cute.arch.fence_proxy("async.shared", space="cta")
        if cutlass.const_expr(not has_mantissas):
            ptx.asm("cp.async.ca.shared.global [%0], [%1], 8;", target + size, record.scales, when=copies)
            gather.publish_copies(staging.keys, count)
        staging.keys.expect(count, ptx.select(copies, size, 0))
        code = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], {size}, [%2];"
        ptx.asm(code, target, record.codes, barrier, when=copies)

    def finish(self, count: Int32) -> None:
        ptx.choose(count > 0, lambda: self.widen(count - 1))

    def widen(self, count: Int32) -> None:
        shared, staging, widening = self.shared, self.staging, self.widening
        tile = KeyTile((shared.kept[0].buffer(count), shared.kept[1].buffer(count)), Int32(0), shared.dtype)
        rows = widening.rows(tile)
        order = [(row, piece) for piece in range(PLAIN + 1) for row in rows]
        staging.keys.wait(count)
        loaded = [self.fetch(count, *each) for each in order[:_AHEAD]]
        if self.kv.spec.has_mantissas:
            scales = ptx.load("shared", staging.key(count, widening.column) + staging.scales, GROUPS)
            staging.mantissas(count).store(widening.column, scales, widening.leads)
        for channel in shared.kept:
            channel.acquire(count)
        for i, (row, piece) in enumerate(order):  # a load cannot pass a store, so the loads run ahead
            row.store(piece, *loaded[i])
            loaded += [self.fetch(count, *each) for each in order[i + _AHEAD :][:1]]
            if piece in (GROUPS // 2 - 1, PLAIN) and row is rows[-1]:
                shared.kept[piece == PLAIN].publish(count)

    def fetch(self, count: Int32, row: Row, piece: int) -> tuple[Any, Any]:
        """A piece, and the word that has its scale."""
        key = self.staging.key(count, row.first) + row.further * self.staging.key_bytes
        words = ptx.load("shared", key + row.source(0, piece), 4)
        if piece == PLAIN:
            return words, None
        return words, ptx.load("shared", key + self.staging.scales + row.scale_word(piece) * 4)
