"""Merge the splits of a row's keys, with one block for each row."""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from keen_attn.kernels.device import ptx
from keen_attn.kernels.indexer.merge import THREADS, Team, merge_row
from keen_attn.kernels.indexer.problem import IndexProblem


@cute.jit
def merge(problem: IndexProblem, stream: Any) -> None:
    if problem.split_groups > 0:
        _merge(problem).launch(
            grid=[1, problem.split_rows, 1], block=[THREADS, 1, 1], smem=Team.shared_bytes(), stream=stream
        )


@cute.kernel
def _merge(problem: IndexProblem) -> None:
    merge_row(problem, Team(Int32(1), ptx.shared_base()), Int32(cute.arch.block_idx()[1]))
