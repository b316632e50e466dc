"""The host side of each pass: one compiled function that launches all its kernels.

Each takes its tensors, `alpha`, `scale`, and a tuple of integers in the order of `specs.Numbers`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.finish import Destination, PartSums, QuerySums
from keen_attn.kernels.common.masks import Band, Intervals, Mask, Targets
from keen_attn.kernels.common.plan import Plan
from keen_attn.kernels.common.problem import Ints, Problem
from keen_attn.kernels.common.weighting import Silu
from keen_attn.kernels.sm90.gradient_sweep import GradientSweep
from keen_attn.kernels.sm90.loaders import Pages
from keen_attn.kernels.sm90.sweep import Job, launch
from keen_attn.kernels.sm90.tiles import fake_tensor
from keen_attn.kernels.sm90.value_sweep import ValueSweep
from keen_attn.kernels.specs import AttentionSpec, Numbers, Sweep


def build(spec: AttentionSpec) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    dtype = cutlass.BFloat16 if spec.dtype == "bfloat16" else cutlass.Float16
    tensor = functools.partial(fake_tensor, dtype)
    passes = _Passes(spec)
    if spec.page_rows:
        beside = (tensor(), tensor()) if spec.beside else (None, None)
        function, tensors = passes.paged, (tensor(), tensor(5), *beside, tensor())
    elif spec.sweeps[0].outputs == ("out",):
        function, tensors = passes.forward, tuple(tensor() for _ in range(4))
    else:
        function, tensors = passes.backward, tuple(tensor() for _ in range(7))
    numbers = tuple(Int64(0) for _ in Numbers._fields)
    return function, (
        *tensors,
        Float32(0),
        Float32(0),
        numbers,
        make_fake_stream(use_tvm_ffi_env_stream=True),
    )


@dataclass(frozen=True)
class _Passes:
    spec: AttentionSpec

    @cute.jit
    def forward(
        self, q: Any, k: Any, v: Any, out: Any, alpha: Float32, scale: Float32, numbers: tuple, stream: Any
    ) -> None:
        arguments = Silu.of(alpha, scale), ((q,), (k, v)), out, None, stream
        self._choose(self._attend, Numbers(*numbers), arguments)

    @cute.jit
    def paged(
        self,
        q: Any,
        cache: Any,
        k: Any,
        v: Any,
        out: Any,
        alpha: Float32,
        scale: Float32,
        numbers: tuple,
        stream: Any,
    ) -> None:
        n = Numbers(*numbers)
        ids, first_ids = Ints(n.page_ids, n.page_ids_step), Ints(n.page_indptr, n.page_indptr_step)
        pages = Pages(ids, Int32(n.page_id_count), first_ids, Int32(cache.shape[0]), Int32(n.page_size_log2))
        columns = cache[None, 0, None, None, None], cache[None, 1, None, None, None]
        beside = (k, v) if cutlass.const_expr(self.spec.beside) else ()
        self._choose(self._attend, n, (Silu.of(alpha, scale), ((q,), columns, beside), out, pages, stream))

    @cute.jit
    def backward(
        self,
        dout: Any,
        q: Any,
        k: Any,
        v: Any,
        dq: Any,
        dk: Any,
        dv: Any,
        alpha: Float32,
        scale: Float32,
        numbers: tuple,
        stream: Any,
    ) -> None:
        outputs = {"dq": Destination.of(dq), "dk": Destination.of(dk), "dv": Destination.of(dv)}
        arguments = Silu.of(alpha, scale), (q, dout), (k, v), outputs, stream
        self._choose(self._differentiate, Numbers(*numbers), arguments)

    @cute.jit
    def _choose(self, run: cutlass.Constexpr[Callable[..., None]], n: Numbers, arguments: tuple) -> None:
        """Both choices are in one object, so that a change of lengths compiles nothing."""
        if cutlass.const_expr(self.spec.long is None):
            run(self.spec.sweeps, n, *arguments)
        else:
            if n.long != 0:
                run((self.spec.long,), n, *arguments)
            else:
                run(self.spec.sweeps, n, *arguments)

    def _attend(
        self,
        sweeps: tuple[Sweep],
        n: Numbers,
        weighting: Silu,
        operands: Any,
        out: Any,
        pages: Pages | None,
        stream: Any,
    ) -> None:
        (sweep,) = sweeps
        plan = self._plan(n, sweep, operands[0][0], operands[1][0], n.sums != 0)
        sums, destination = (
            PartSums(n.sums, plan.heads, sweep.tile_rows, self.spec.value_dim),
            Destination.of(out),
        )
        launch(self.spec, weighting, [Job(plan, ValueSweep(destination, sums), operands, pages)], stream)
        sums.merge(plan, destination, weighting.value_scale, stream)

    def _differentiate(
        self,
        sweeps: tuple[Sweep, ...],
        n: Numbers,
        weighting: Silu,
        queries: Any,
        keys: Any,
        outputs: dict[str, Destination],
        stream: Any,
    ) -> None:
        jobs, sums = [], None
        for sweep in sweeps:
            plan = self._plan(n, sweep, queries[0], keys[0], None)
            n = n._replace(plan=n.plan + n.sweep_bytes, table=n.table + n.sweep_bytes)
            rows, columns = (keys, queries) if sweep.by_keys else (queries, keys)
            dv = outputs["dv"] if "dv" in sweep.outputs else None
            if sweep.adds_dq:
                sums = QuerySums(n.sums, plan.problem.rows_q, plan.problem.heads, self.spec.head_dim)
            if sweep.differentiates:
                jobs.append(
                    Job(
                        plan,
                        GradientSweep(outputs["dk" if sweep.by_keys else "dq"], dv, sums),
                        (rows, columns),
                    )
                )
            else:
                jobs.append(Job(plan, ValueSweep(outputs["dv"], None), (rows[:1], columns)))
        launch(self.spec, weighting, jobs, stream)
        if sums is not None:
            sums.round(outputs["dq"], weighting.score_scale, stream)

    def _plan(
        self, n: Numbers, sweep: Sweep, q: cute.Tensor, k: cute.Tensor, may_split: Boolean | None
    ) -> Plan:
        heads = Int32(q.shape[1])
        counts = Ints(n.num_targets, n.num_targets_step), Ints(n.num_contexts, n.num_contexts_step)
        problem = Problem(
            *(Int32(n.batch), Int32(q.shape[0]), Int32(n.rows_k)),
            *(heads, ptx.divide(heads, Int32(k.shape[-2])), Int32(n.sm_count) * sweep.residents),
            *(Ints(n.cu_q, n.cu_q_step), Ints(n.cu_k, n.cu_k_step)),
            counts if self.spec.mask == "targets" else None,
            self.spec.page_rows > 0,
        )
        rule: Band | Targets = Band(Int32(n.left), Int32(n.right))
        if self.spec.mask == "targets":
            rule = Targets(Int32(n.group_size), Int32(n.max_attn_len), Int32(n.min_full_attn_len))
        intervals = None
        if self.spec.mask == "intervals":
            bounds = Ints(n.bounds, n.bounds_step)
            intervals = Intervals(bounds, Int32(n.interval_count), n.interval_bytes, n.end_bytes, n.table)
        return Plan(problem, Mask(rule, intervals), n.plan, may_split, sweep)
