"""The host side of a pass: one compiled function that launches all its kernels.

It takes its tensors, two factors, and a tuple of integers that starts with the `Numbers`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.finish import QuerySums
from keen_attn.kernels.common.mask_table import MaskTable
from keen_attn.kernels.common.masks import Band, Booleans, Intervals, Mask, Targets
from keen_attn.kernels.common.plan import Plan
from keen_attn.kernels.common.problem import Ints, Offsets, Problem
from keen_attn.kernels.common.tensors import ELEMENT_TYPES, fake_tensor
from keen_attn.kernels.specs import AttentionSpec, Numbers, SoftmaxNumbers, Tiling


def fake_arguments(spec: AttentionSpec, ranks: tuple[int, ...], more_numbers: int = 0) -> tuple[Any, ...]:
    """A rank of 0 stands for a tensor that is left out."""
    tensors = (fake_tensor(ELEMENT_TYPES[spec.dtype], rank) if rank else None for rank in ranks)
    numbers = tuple(Int64(0) for _ in range(len(Numbers._fields) + more_numbers))
    return *tensors, Float32(0), Float32(0), numbers, make_fake_stream(use_tvm_ffi_env_stream=True)


@dataclass(frozen=True)
class Call:
    """The run-time facts of one call, from which each sweep's plan follows."""

    n: Numbers
    more: Any  # the named numbers that follow
    q: cute.Tensor
    k: cute.Tensor
    spec: cutlass.Constexpr[AttentionSpec]

    @staticmethod
    def of(spec: AttentionSpec, numbers: tuple, q: cute.Tensor, k: cute.Tensor, more: Any = None) -> "Call":
        count = len(Numbers._fields)
        return Call(Numbers(*numbers[:count]), more and more(*numbers[count:]), q, k, spec)

    @property
    def rows_q(self) -> Int32:
        return Int32(self.q.shape[0] * self.q.shape[1] if self.spec.softmax else self.q.shape[0])

    @cute.jit
    def choose(self, run: cutlass.Constexpr[Callable[..., None]], arguments: tuple) -> None:
        """Both choices of sweeps are in one object, so that a change of lengths compiles nothing."""
        if cutlass.const_expr(not self.spec.long):
            run(self, self.spec.sweeps, *arguments)
        else:
            if self.n.long != 0:
                run(self, self.spec.long, *arguments)
            else:
                run(self, self.spec.sweeps, *arguments)

    def plan(self, sweep: Tiling, index: int = 0, may_split: Boolean | None = None) -> Plan:
        n, spec, heads = self.n, self.spec, Int32(self.q.shape[-2])
        counts = Ints(n.num_targets, n.num_targets_step), Ints(n.num_contexts, n.num_contexts_step)
        offsets = Offsets if spec.softmax else Ints
        group = ptx.divide(heads, Int32(self.k.shape[-2]))
        members = Int32(self.more.members) if spec.softmax and sweep.adds_dq else group
        problem = Problem(
            *(Int32(n.batch), self.rows_q, Int32(n.rows_k)),
            *(heads, group, members, Int32(n.sm_count) * sweep.residents),
            *(offsets(n.cu_q, n.cu_q_step), offsets(n.cu_k, n.cu_k_step)),
            counts if spec.mask == "targets" else None,
            paged=spec.page_rows > 0,
            padded=spec.softmax,
        )
        further = index * n.sweep_bytes
        return Plan(problem, self._mask(n.table + further), n.plan + further, may_split, sweep)

    def _mask(self, table: Int64) -> Mask:
        n, kind, intervals, booleans = self.n, self.spec.mask, None, None
        rule: Band | Targets = Band(Int32(n.left), Int32(n.right))
        if kind == "targets":
            rule = Targets(Int32(n.group_size), Int32(n.max_attn_len), Int32(n.min_full_attn_len))
        if kind == "intervals":
            bounds, skew = Ints(n.bounds, n.bounds_step), self.more.bounds_skew if self.spec.softmax else None
            intervals = Intervals(bounds, Int32(n.interval_count), n.interval_bytes, n.end_bytes, table, skew)
        if kind == "boolean":
            more: SoftmaxNumbers = self.more
            steps = more.batch_step, more.head_step, more.query_step, more.key_step
            shape = self.q.shape[0], self.q.shape[2], self.q.shape[1], self.k.shape[1]
            sizes = tuple(ptx.select(step == 0, 1, size) for step, size in zip(steps, shape, strict=True))
            booleans = Booleans(more.allowed, steps, sizes, table)
        return Mask(rule, intervals, booleans)


def make_plans(plans: list[Plan], cleared: QuerySums | None, stream: Any) -> None:
    """Launch the kernels that fill their mask tables and their lists. One of those also clears any sums."""
    for plan in plans:
        if (table := MaskTable.of(plan)) is not None:
            table.fill(plan.problem, stream)
    plans[0].make(stream, False, *(() if cleared is None else (cleared.address, cleared.size)))
    for plan in plans[1:]:
        plan.make(stream, True)
