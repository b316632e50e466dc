"""The run-time facts of a pass, as its compiled function sees them on the host."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.attention.schedule.carry import Carry
from keen_attn.kernels.attention.schedule.masks import Blocks, Booleans, Intervals, Mask, Targets, Window
from keen_attn.kernels.attention.schedule.pages import Pages
from keen_attn.kernels.attention.schedule.plan import Plan, Redo
from keen_attn.kernels.attention.schedule.problem import Ints, Lengths, Offsets, Problem
from keen_attn.kernels.attention.scoring.arguments import Arguments
from keen_attn.kernels.attention.stages import planner
from keen_attn.kernels.attention.stages.audit import Audit, Result
from keen_attn.kernels.attention.stages.finish import QuerySums
from keen_attn.kernels.attention.stages.verdicts import CENTERED, MEAN_KEYS
from keen_attn.kernels.attention.weights.modified import Modifier
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import Addresses, AttentionSpec, Numbers, Tiling


@dataclass(frozen=True)
class Call:
    """Each sweep's plan follows from these."""

    n: Numbers
    at: Addresses
    factors: tuple[
        Float32, ...
    ]  # two for the weighting, then an expression's reals, then any scale of values
    further: tuple[tuple[Int64, ...], tuple[Int64, ...]]  # the numbers and addresses that follow `n` and `at`
    q: cute.Tensor
    k: cute.Tensor  # or the keys of a cache, by pages
    results: tuple[Result, ...]  # that the next planner is to mark where metadata is bad
    verdicts: Int64 | None  # if the sweeps redo some heads
    spec: cutlass.Constexpr[AttentionSpec]

    @property
    def scoring(self) -> Arguments:
        return Arguments(self.spec.changes, self.factors[2:], *self.further)

    def modifier(self, scale: Float32) -> Modifier | None:
        if not self.spec.modifies:
            return None
        unit = 1.0 / scale if self.spec.softmax and not self.spec.bends else None
        return Modifier(self.scoring.program, scale, unit, self.spec.bends, self.spec.backward)

    @property
    def sums(self) -> Int64:
        return self.at.scratch + self.n.sums

    @property
    def lengths(self) -> tuple[Int32, Int32]:
        """How many rows each index of a leading dimension has, in `q` and `k`."""
        return Int32(self.q.shape[-3]), Int32(self.k.shape[-3])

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
        return Int32(self.q.shape[0] * self.q.shape[1] if self.spec.padded else self.q.shape[0])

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
        n, at, spec, heads = self.n, self.at, self.spec, Int32(self.q.shape[-2])
        counts = Ints(at.num_targets, n.num_targets_step), Ints(at.num_contexts, n.num_contexts_step)
        offsets, group = Offsets if spec.padded else Ints, ptx.divide(heads, Int32(self.k.shape[-2]))
        return Problem(
            *(Int32(n.batch), self.rows_q, Int32(n.rows_k), heads, group, group, Int32(n.sm_count)),
            *(
                offsets(at.cu_seqlens_q, n.cu_q_step),
                (Lengths if spec.tabled else offsets)(at.cu_seqlens_k, n.cu_k_step),
            ),
            counts if spec.mask == "targets" else None,
            paged=spec.page_size > 0,
            padded=spec.padded,
        )

    @property
    def pages(self) -> Pages | None:
        if not self.spec.page_size:
            return None
        # A block table's rows are evenly spaced. Without one, ids count up from 0.
        n, at, ints = self.n, self.at, Offsets if self.spec.tabled else Ints
        ids, first_ids = ints(at.page_ids, n.page_ids_step), ints(at.page_indptr, n.page_indptr_step)
        left = Int32(n.left) if self.spec.tabled else None
        return Pages(ids, Int32(n.id_count), first_ids, Int32(self.k.shape[0]), Int32(n.page_size_log2), left)

    def plan(self, sweep: Tiling, index: int = 0, may_split: Boolean | None = None) -> Plan:
        n, problem, further, redo = self.n, self.problem, self.at.scratch + index * self.n.sweep_bytes, None
        members = Int32(n.members) if sweep.adds_dq else problem.group
        problem = dataclasses.replace(problem, members=members, blocks=problem.blocks * sweep.residents)
        steps = (
            Int32(n.query_chunk if sweep.by_keys else n.key_chunk) >> (sweep.tile_columns - 1).bit_length()
        )
        carry = Carry(n.carry + further, steps, sweep, self.spec.carry_width(sweep))
        if self.verdicts is not None:
            redo = Redo(self.verdicts, problem.heads, MEAN_KEYS if sweep.finds_mean_key else CENTERED)
        mask, limit = self._mask(n.table + further), Int32(n.most_decoded) if self.spec.tabled else None
        return Plan(problem, mask, n.plan + further, may_split, carry, redo, limit, sweep)

    def planned(
        self, sweeps: tuple[Tiling, ...], stream: Any, cleared: QuerySums | None = None
    ) -> list[Plan]:
        self.make_plans(plans := [self.plan(x, i) for i, x in enumerate(sweeps)], stream, cleared)
        return plans

    @property
    def audit(self) -> Audit:
        settings = self.scoring.settings
        longest = (settings.most_queries, settings.most_keys) if self.spec.modifies else None
        return Audit(self.problem, self.pages, self.results, self.at.mailbox, self.spec.beside, longest)

    def make_plans(self, plans: list[Plan], stream: Any, cleared: QuerySums | None = None) -> None:
        """Launch the kernels that fill their lists and mask tables. One of those also clears any sums."""
        follows = self.verdicts is not None or not plans  # a kernel of the same pass
        planner.launch(self.audit, plans, cleared, stream, self.spec.sweeps[0].chains, follows)

    def _mask(self, table: Int64) -> Mask:
        n, kind, intervals = self.n, self.spec.mask, None
        steps = n.batch_stride, n.head_stride, n.query_stride, n.key_stride
        booleans: Booleans | Blocks | None = None
        rule: Window | Targets = Window(Int32(n.left), Int32(n.right))
        if kind == "targets":
            rule = Targets(Int32(n.group_size), Int32(n.max_attn_len), Int32(n.min_full_attn_len))
        if kind == "intervals":
            bounds, skew = Ints(self.at.bounds, n.bounds_step), n.bounds_skew if self.spec.padded else None
            intervals = Intervals(bounds, Int32(n.interval_count), n.interval_bytes, n.end_bytes, table, skew)
        if kind == "boolean":
            shape = self.q.shape[0], self.q.shape[2], self.q.shape[1], self.k.shape[1]
            sizes = tuple(ptx.select(step == 0, 1, size) for step, size in zip(steps, shape, strict=True))
            booleans = Booleans(self.at.allowed, steps, sizes, table)
        if kind == "blocks":
            scoring = self.scoring
            size = scoring.settings.block_queries, scoring.settings.block_keys
            booleans = Blocks(self.at.allowed, steps, size, scoring.program)
        return Mask(rule, intervals, booleans, self.spec.modifies)
