"""Judging the anchored backward: for each sequence and head, whether its gradients can be trusted.

`leaks` leaves four estimates for each row. Each is a norm over the row's features or keys, so their root sums
of squares over a sequence estimate a head's relative errors. `docs/numerics.md` derives them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from keen_attn.kernels.attention.schedule.plan import Redo
from keen_attn.kernels.attention.schedule.problem import Problem
from keen_attn.kernels.attention.stages.finish import THREADS
from keen_attn.kernels.device import ptx

MEAN_KEYS, CENTERED = 1, 2  # the verdicts that are not 0: what a head needs

# In units of `Judge.rounding`. Rounding alone gives about 0.85 and 0.6, and the error limits are 2.5 and 3.
_DQ_LIMIT, _SCORES_LIMIT = 1.75, 1.5


class Estimates(NamedTuple):
    dq: Float32
    dq_error: Float32  # what the anchor leaves of the leak, for not being the mean key
    scores: Float32  # the gradients of the scores
    scores_error: Float32  # what a wrong delta has put in them


def hypot(a: Float32, b: Float32) -> Float32:
    """Of two norms. Their squares would underflow in a saturated row."""
    larger, smaller = ptx.real("max.NaN", a, b), ptx.real("min", a, b)
    ratio = smaller * ptx.real("rcp.approx.ftz", ptx.larger(larger, 1e-37))
    return larger * ptx.real("sqrt.approx.ftz", ratio * ratio + 1.0)


@dataclass(frozen=True)
class Judge:
    problem: Problem
    estimates: Int64  # `[heads, rows]` of `Estimates`
    verdicts: Redo  # which start as zeros
    tally: Int64  # 0, or three int32 counts of heads, one for each verdict
    dtype: Constexpr[Any]

    def estimates_at(self, head: Int32, row: Int32) -> Int64:
        return self.estimates + (ptx.wide(head, self.problem.rows_q) + row) * 16

    @property
    def rounding(self) -> float:
        """The dtype's largest relative rounding error."""
        return 2.0**-8 if self.dtype is cutlass.BFloat16 else 2.0**-11

    @property
    def blocks(self) -> Int32:
        return self.problem.batch * self.problem.heads

    @cute.jit
    def judge(self, block: Int32) -> None:
        """For a block, which needs `THREADS // 2` bytes of shared memory."""
        index, group = ptx.divide(block, self.problem.heads), self.problem.group
        head, sequence = block - index * self.problem.heads, self.problem.sequence(index)
        norms = [Float32(0.0)] * 4
        for row in cutlass.range(ptx.thread(), sequence.len_q, THREADS * 4, unroll=1):
            norms = self.add_rows(
                norms, self.estimates_at(head, sequence.q_start + row), sequence.len_q - row
            )
        total = Estimates(*_across_block(norms))
        unit = self.rounding
        verdict = ptx.select(total.dq_error <= total.dq * (_DQ_LIMIT * unit), 0, MEAN_KEYS)
        verdict = ptx.select(total.scores_error <= total.scores * (_SCORES_LIMIT * unit), verdict, CENTERED)
        ptx.fetch_add("global", self.tally + verdict * 4, 1, when=(self.tally != 0) & (ptx.thread() == 0))
        if verdict > 0:
            # A key head's `dk` is redone with all the query heads of its group.
            first = ptx.select(verdict == CENTERED, ptx.divide(head, group) * group, head)
            for member in cutlass.range(ptx.thread(), ptx.select(verdict == CENTERED, group, 1), THREADS):
                ptx.raise_to(self.verdicts.at(index, first + member), verdict)
            ptx.raise_to(self.verdicts.at(index), verdict, when=ptx.thread() == 0)

    def add_rows(self, norms: list[Float32], address: Int64, left: Int32) -> list[Float32]:
        code = "ld.global.v4.f32 { %0, %1, %2, %3 }, [%4];"
        a, b, c, d = (
            ptx.asm(code, address + row * 16, returns=[Float32] * 4, when=row < left)
            for row in range(0, THREADS * 4, THREADS)
        )
        return [hypot(norms[i], hypot(hypot(a[i], b[i]), hypot(c[i], d[i]))) for i in range(4)]


def _across_block(norms: list[Float32]) -> list[Float32]:
    def across_lanes(norms: Any, lanes: int) -> list[Float32]:
        for distance in (1, 2, 4, 8, 16)[: lanes.bit_length() - 1]:
            norms = [hypot(x, cute.arch.shuffle_sync_bfly(x, distance)) for x in norms]
        return norms

    base, warps = ptx.shared_base(), THREADS // 32
    ptx.store("shared", base + (ptx.thread() >> 5) * 16, *across_lanes(norms, 32), when=ptx.lane() == 0)
    cute.arch.sync_threads()
    return across_lanes(ptx.load("shared", base + (ptx.lane() & (warps - 1)) * 16, 4, Float32), warps)
