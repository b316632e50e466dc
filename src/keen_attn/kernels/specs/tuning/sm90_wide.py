"""How each wide sweep spends Hopper's 227 KiB of shared memory and 512 registers a lane.

The percentages were measured on an H200. An accumulating warpgroup needs 26 registers more than its sums.
"""

from dataclasses import replace
from typing import Any

from keen_attn.kernels.specs.attention import ROW_STATS_BYTES, Output, Sweep
from keen_attn.kernels.specs.wide import ROWS, VALUE_DIM, FamilyName, SparseSpec, SparseTiling, WideSweep
from keen_attn.runtime.targets import Limits

NAME: FamilyName = "sm90"
_ID_BYTES = 4


def sparse(dtype: Any, width: int, backward: bool, exact: bool, saves: bool, limits: Limits) -> SparseSpec:
    return SparseSpec(dtype, _sparse_backward(width) if backward else sparse_forward(width), exact, saves)


def sparse_forward(width: int) -> WideSweep:
    """The `lead` is worth 15%, and needs a third stage of keys: so smaller tiles, and rows in registers."""
    sweep = WideSweep(width, False, (40, 152, 160, 160), tile_columns=48, step_bytes=48 * _ID_BYTES)
    return replace(sweep, kept_stages=3, handoff_stages=2, step_stages=3, holds=True, lead=2)


def _sparse_backward(width: int) -> WideSweep:
    """One stage of keys is enough, since the next ones load while the scorer scatters."""
    registers = (24, 168, 160, 160) if width > VALUE_DIM else (40, 152, 160, 160)
    return WideSweep(width, True, registers, step_bytes=64 * _ID_BYTES, scatters=True)


def head_sums(width: int) -> SparseTiling:
    return SparseTiling(ROWS, 32, stages=3, residents=2 if width >= VALUE_DIM else 5)


INDEX_GRADIENTS = SparseTiling(ROWS, 64, stages=3, residents=2)


def dense_sweeps(backward: bool, anchored: bool) -> tuple[Sweep, ...]:
    """As the plan and the masks see them. In the backward, "out" is the mean key."""
    if not backward:
        return _sweeps("out")
    return _sweeps("dv", "dq", "dk") if anchored else _sweeps("dv") + dense_redo()


def dense_redo() -> tuple[Sweep, ...]:
    return _sweeps("dq", "dk", "out")


def _sweeps(*outputs: Output) -> tuple[Sweep, ...]:
    return tuple(Sweep((output,), 1, 64, (2, 2)) for output in outputs)


def dense(differentiates: bool, row_stats_count: int, corrects: bool) -> WideSweep:
    """Accumulating warpgroups that correct `dq` by their mean key need more registers to write it."""
    step_bytes = row_stats_count * ROWS * ROW_STATS_BYTES
    registers = (40, 120, 176, 176) if corrects else (40, 136, 168, 168)
    sweep = WideSweep(VALUE_DIM, differentiates, registers, step_bytes=step_bytes)
    if not differentiates:
        return replace(sweep, passing_stages=8, handoff_stages=2, step_stages=3, lead=5)
    # Two row operands leave room for three panels. Bursts give their loads time, which is worth 20%.
    if row_stats_count:
        return replace(sweep, passing_stages=3, bursts=(3, 5, 8), step_stages=1)
    return replace(sweep, passing_stages=3, bursts=(3, 6, 8), lead=2)
