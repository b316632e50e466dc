"""A block that has one `Work` of a `Selection`, and gathers its own keys through a ring of tiles.

The loss's light kernels are such blocks of four warps in every family. Where several share an SM, they hide
each other's waits. Sparse MLA's are too, in the warp-level family.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.sparse.key_sums import KeySums
from keen_attn.kernels.sparse.selection import Selection, Work
from keen_attn.kernels.specs.wide import SparseTiling

Tile = Any  # of the family


class Copies(Protocol):
    """How a family's block fills tiles. `ids` have each column in one lane of every warp, or -1."""

    def tile(self, address: Int32, rows: int, width: int, dtype: Any) -> Tile: ...

    def copy_keys(self, tile: Tile, keys: GlobalTensor, ids: list[Int32]) -> None:
        """Start the copies. A key that does not count is not read, and becomes zeros."""

    def copy_heads(self, tile: Tile, x: GlobalTensor, selection: Selection, work: Work) -> None:
        """The same. So do heads past the last, and all of a `work` without keys."""

    def show(self) -> None:
        """Before a barrier: let the tensor cores see what this thread has put in shared memory."""


class Products(Copies, Protocol):
    """How four warps of a family multiply. Each has 16 of the 64 rows."""

    def accumulator(self, width: int) -> cute.Tensor: ...

    def hold(self, starts: list[Int64], width: int, dtype: Any) -> Any:
        """A left operand from global memory, given where the thread's two rows start."""

    def store(self, tile: Tile, words: list[Int32]) -> None: ...

    def dot_rows(self, a: Any, b: Tile) -> cute.Tensor:
        """Start `a @ b.T`, where `a` is a tile or held."""

    def finish(self) -> None:
        """Wait for what was started."""

    def add_product(self, acc: cute.Tensor, a: Tile, b: Tile) -> None:
        """Start `acc += a @ b`."""

    def scatter(self, sums: KeySums, ids: list[Int32], a: Tile, b: Tile, factor: Float32) -> None:
        """Add `factor * a.T @ b` to the sums of the keys, and finish."""


def launch(
    kernel: Any,
    selection: Selection,
    tiling: SparseTiling,
    shared_bytes: int,
    stream: Any,
    chains: bool = False,
    carveout: int = 100,
) -> None:
    kernel.launch(
        grid=[selection.queries * selection.splits * selection.head_tiles, 1, 1],
        block=[tiling.threads, 1, 1],
        smem=shared_bytes,
        min_blocks_per_mp=tiling.residents,
        preferred_smem_carveout=carveout,
        stream=stream,
        use_pdl=chains,
    )


@dataclass(frozen=True)
class KeyWalk:
    selection: Selection
    work: Work  # which ends at its last key that counts
    keys: GlobalTensor
    first_stage: Tile
    stages: Constexpr[int]
    copies: Constexpr[Copies]

    @staticmethod
    def of(
        selection: Selection,
        keys: GlobalTensor,
        first_stage: Tile,
        stages: int,
        copies: Copies,
        may_split: bool = False,
    ) -> "KeyWalk":
        """If queries `may_split` their ids, the walk counts them from the start of its split."""
        work = selection.work(Int32(0))
        work = dataclasses.replace(work, end=selection.extent(work))
        if may_split:
            selection = dataclasses.replace(selection, ids=selection.ids + ptx.wide(work.start, 4))
        return KeyWalk(selection, work, keys, first_stage, stages, copies)

    @property
    def steps(self) -> Int32:
        return ptx.ceil_divide(self.work.end, self.first_stage.rows)

    def tile(self, step: Int32) -> Tile:
        tile, stage = self.first_stage, step - ptx.divide(step, self.stages) * self.stages
        return dataclasses.replace(tile, address=tile.address + stage * (tile.rows * tile.width * 2))

    def places(self, step: Any) -> list[Int32]:
        """The columns of a step, with each in one lane of every warp. Any further lanes mean nothing."""
        columns = self.first_stage.rows
        return [step * columns + first + ptx.lane() for first in range(0, columns, 32)]

    def read(self, step: Any) -> list[Int32]:
        return [self.selection.read(self.work.query, at, at < self.work.end) for at in self.places(step)]

    def start(self, step: Int32, ids: list[Int32]) -> list[Int32]:
        """Start copying a step's keys. Returns their ids, with -1 for those that do not count."""
        ids = [ptx.select(self.selection.counts(key), key, -1) for key in ids]
        self.copies.copy_keys(self.tile(step), self.keys, ids)
        cute.arch.cp_async_commit_group()
        return ids

    @cute.jit
    def run(self, visit: Callable[[Int32, Tile, list[Int32]], None]) -> None:
        """Call `visit(step, keys, ids)` for each step. No thread begins one before all left the last."""
        ids = [self.read(i) for i in range(self.stages)]
        ids = [self.start(Int32(i), ids[i]) for i in range(self.stages - 1)] + ids[-1:]
        for step in cutlass.range(self.steps, unroll=1):
            latest = self.read(step + self.stages)
            cute.arch.cp_async_wait_group(self.stages - 2)
            self.copies.show()
            cute.arch.sync_threads()
            started = self.start(step + (self.stages - 1), ids[-1])
            visit(step, self.tile(step), ids[0])
            ids = ids[1:-1] + [started, latest]
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()
