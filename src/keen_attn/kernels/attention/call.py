"""The host side of a pass: one compiled function that launches all its kernels.

It takes its tensors, two factors, and a tuple of integers that starts with the `Numbers`.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from keen_attn.kernels.attention.schedule.carry import Carry
from keen_attn.kernels.attention.schedule.masks import Booleans, Intervals, Mask, Targets, Window
from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.schedule.plan import Plan, Redo
from keen_attn.kernels.attention.schedule.problem import Ints, Offsets, Problem
from keen_attn.kernels.attention.stages import planner
from keen_attn.kernels.attention.stages.audit import Audit, Result
from keen_attn.kernels.attention.stages.finish import QuerySums
from keen_attn.kernels.attention.stages.verdicts import CENTERED, MEAN_KEYS
from keen_attn.kernels.attention.weights.modifications import MODIFICATIONS, Modification
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import ELEMENT_TYPES, GlobalTensor, fake_tensor
from keen_attn.kernels.specs.attention import AttentionSpec, Numbers, PageNumbers, SoftmaxNumbers, Tiling


def fake_arguments(spec: AttentionSpec, ranks: tuple[int, ...], more_numbers: int = 0) -> tuple[Any, ...]:
    """A rank of 0 stands for a tensor that is left out."""
    tensors = (fake_tensor(ELEMENT_TYPES[spec.dtype], rank) if rank else None for rank in ranks)
    numbers = tuple(Int64(0) for _ in range(len(Numbers._fields) + more_numbers + len(spec.modifications)))
    return *tensors, Float32(0), Float32(0), numbers, make_fake_stream(use_tvm_ffi_env_stream=True)


@dataclass(frozen=True)
class Call:
    """The run-time facts of one call, from which each sweep's plan follows."""

    n: Numbers
    more: Any  # the named numbers that follow
    modifications: tuple[Modification, ...]
    q: cute.Tensor
    k: cute.Tensor
    results: tuple[Result, ...]  # that the next planner is to mark where metadata is bad
    verdicts: Int64 | None  # if the sweeps redo some heads
    spec: cutlass.Constexpr[AttentionSpec]

    @staticmethod
    def of(spec: AttentionSpec, numbers: tuple, q: cute.Tensor, k: cute.Tensor, more: Any = None) -> "Call":
        count, end = len(Numbers._fields), len(numbers) - len(spec.modifications)
        values = zip(spec.modifications, numbers[end:], strict=True)
        modifications = tuple(MODIFICATIONS[name](Int32(bits).bitcast(Float32)) for name, bits in values)
        named = Numbers(*numbers[:count]), more and more(*numbers[count:end])
        return Call(*named, modifications, q, k, (), None, spec)

    def writing(self, by_queries: tuple[Any, ...], by_keys: tuple[Any, ...] = ()) -> "Call":
        """With these `results`, each a tensor or a `GlobalTensor`."""
        results = (
            Result(x if isinstance(x, GlobalTensor) else GlobalTensor.of(x), Int32(like.shape[-2]), of_keys)
            for side, like, of_keys in ((by_queries, self.q, False), (by_keys, self.k, True))
            for x in side
        )
        return dataclasses.replace(self, results=tuple(results))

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

    @property
    def problem(self) -> Problem:
        n, spec, heads = self.n, self.spec, Int32(self.q.shape[-2])
        counts = Ints(n.num_targets, n.num_targets_step), Ints(n.num_contexts, n.num_contexts_step)
        offsets, group = Offsets if spec.softmax else Ints, ptx.divide(heads, Int32(self.k.shape[-2]))
        return Problem(
            *(Int32(n.batch), self.rows_q, Int32(n.rows_k), heads, group, group, Int32(n.sm_count)),
            *(offsets(n.cu_q, n.cu_q_step), offsets(n.cu_k, n.cu_k_step)),
            counts if spec.mask == "targets" else None,
            paged=spec.page_rows > 0,
            padded=spec.softmax,
        )

    @property
    def pages(self) -> Pages | None:
        if not self.spec.page_rows:
            return None
        n: PageNumbers = self.more
        ids, first_ids = Ints(n.ids, n.ids_step), Ints(n.indptr, n.indptr_step)
        return Pages(ids, Int32(n.id_count), first_ids, Int32(self.k.shape[0]), Int32(n.size_log2))

    def plan(self, sweep: Tiling, index: int = 0, may_split: Boolean | None = None) -> Plan:
        n, problem, further, redo = self.n, self.problem, index * self.n.sweep_bytes, None
        members = Int32(self.more.members) if self.spec.softmax and sweep.adds_dq else problem.group
        problem = dataclasses.replace(problem, members=members, blocks=problem.blocks * sweep.residents)
        steps = (
            Int32(n.query_chunk if sweep.by_keys else n.key_chunk) >> (sweep.tile_columns - 1).bit_length()
        )
        carry = Carry(n.carry + further, steps, sweep, self.spec.carry_width(sweep))
        if self.verdicts is not None:
            redo = Redo(self.verdicts, problem.heads, CENTERED if sweep.differentiates else MEAN_KEYS)
        return Plan(problem, self._mask(n.table + further), n.plan + further, may_split, carry, redo, sweep)

    def make_plans(self, plans: list[Plan], stream: Any, cleared: QuerySums | None = None) -> None:
        """Launch the kernels that fill their lists and mask tables. One of those also clears any sums."""
        audit = Audit(self.problem, self.pages, self.results, self.n.mailbox, self.spec.beside)
        follows = self.verdicts is not None or not plans  # a kernel of the same pass
        planner.launch(audit, plans, cleared, stream, self.spec.sweeps[0].chains, follows)

    def _mask(self, table: Int64) -> Mask:
        n, kind, intervals, booleans = self.n, self.spec.mask, None, None
        rule: Window | Targets = Window(Int32(n.left), Int32(n.right))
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
