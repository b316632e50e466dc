"""Frozen descriptions of kernels, and the sizes of the scratch that host and device must agree on."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

from keen_attn.kernels.specs.variant import Variant

Output = Literal["out", "dq", "dk", "dv"]

MAX_ROWS = 2**30  # keeps sums of two positions inside an int32
# Limits of every `Sweep`, which bound the size of plans, mask tables and the stream of steps.
MIN_TILE, MAX_RESIDENTS, MAX_STAGES = 64, 3, 8
ITEM_BYTES = 48  # one `Item` of a plan; the plan's header takes as much
ROW_STATS_BYTES = 8  # what `RowStats` hold for one query and head
SPLIT_STATS_BYTES = 16  # what a softmax split holds for a row beside its sums
TABLE_ROW_BYTES = 256  # what a mask table holds for one query tile
REACH_BYTES = 32  # and for one tile of a sweep's rows
CARRY_MARKS = 32  # the words that a `Carry` has for each row beside its sums
ANCHORED_CHUNK = 4096  # the keys that a softmax sweep with gradients sums at once


def padded_size(size: int, choices: tuple[int, ...] = (32, 64, 128, 256, 512)) -> int:
    return min(choice for choice in choices if choice >= size)


class Tiling:
    """One launch. A block keeps a tile of *rows* and streams the tiles of *columns* that they need.

    Rows are queries when the outputs are `out` or `dq` alone, and keys otherwise. Each side has two
    operands: the one that makes scores (q or k), then the one that is weighted (dout or v).
    """

    outputs: tuple[Output, ...]
    tile_columns: int
    residents: int  # blocks on each SM
    slices: int = 1  # of the outputs' features, each of which has blocks of its own
    finds_deltas: bool = False  # itself, from `out` as a third row operand, which spares the pass a kernel
    bias_stages: int = 0  # tiles of a dense bias that each warpgroup has in shared memory
    # Whether all sequences go through one head before the next, so that they find its bias in L2.
    head_by_head: bool = False
    family: ClassVar[str]  # the package that has its kernel
    packed_heads: ClassVar[int] = 1  # the most query heads whose rows share a piece of work
    splits_per_block: ClassVar[int] = 1  # decoding has one at each end of a block's share
    chains: ClassVar[bool]  # whether a kernel may start before the one that it follows has ended

    @property
    def tile_rows(self) -> int:
        raise NotImplementedError

    @property
    def split_rows(self) -> int:
        """How many rows of results a piece of work can have."""
        return self.tile_rows * self.packed_heads

    @property
    def page_rows(self) -> int:
        """The most keys that it copies from a page at once."""
        return self.tile_columns

    @property
    def score_parts(self) -> int:
        """Over how many equal slices of the features a score is summed, before those are added in pairs."""
        return 1

    @property
    def tile_shape(self) -> tuple[int, int]:
        """Queries by keys."""
        return (self.tile_columns, self.tile_rows) if self.by_keys else (self.tile_rows, self.tile_columns)

    @property
    def boolean_tile_bytes(self) -> int:
        """What the table of a boolean mask holds for a tile: two words for each consumer, then its flags."""
        return self.tile_rows * 16 + 16

    @property
    def by_keys(self) -> bool:
        return "dk" in self.outputs or "dv" in self.outputs

    @property
    def differentiates(self) -> bool:
        """Whether it needs the gradient of the scores, and so the second row operand."""
        return "dq" in self.outputs or "dk" in self.outputs

    @property
    def finds_mean_key(self) -> bool:
        """If it is among those that redo a head."""
        return self.outputs == ("out",)

    @property
    def adds_dq(self) -> bool:
        """Whether it also adds its share of `dq` to an fp32 buffer, in an order that varies by run."""
        return self.by_keys and "dq" in self.outputs


@dataclass(frozen=True)
class Sweep(Tiling):
    """On Hopper."""

    family, chains = "sm90", True

    outputs: tuple[Output, ...]
    warpgroups: int  # of consumers, with 64 rows each
    tile_columns: int
    column_stages: tuple[int, int]
    row_stages: tuple[int, int] = (1, 1)
    # How many leading features of each row operand stay in registers, to spare shared-memory bandwidth.
    held: tuple[int, int] = (0, 0)
    # Whether the warpgroups use the tensor cores strictly in turn.
    take_turns: bool = False
    # How many columns of scores are weighted while the product that was started after them still runs.
    overlap: int = 0
    # Whether consumers wait for their next operands while products run. That takes spare stages.
    looks_ahead: bool = False
    # Whether a sweep by keys reads row statistics early, or else they queue behind its products.
    reads_ahead: bool = False
    # Whether *plain* steps, which begin no item and hide no score, get a loop without those branches.
    plain_loop: bool = False
    # The first feature of `dq` and how many, if the registers cannot hold them all.
    features: tuple[int, int] | None = None
    residents: int = 1  # blocks on each SM
    producer_registers: int = 40  # with fewer, the scheduler and loaders spill
    exchange_stages: int = 2  # tiles through which the warpgroups share their scores' gradients, for `dq`
    gradient_parts: int = 1  # the weights' gradients may be found in halves, which spares registers
    finds_deltas: bool = False
    bias_stages: int = 0
    head_by_head: bool = False

    def __post_init__(self) -> None:
        assert 2 <= self.column_stages[0] and max(self.column_stages) <= MAX_STAGES
        assert set(self.row_stages) <= {1, 2, 4}, "the count of items wraps"
        assert MIN_TILE <= self.tile_columns <= 128, "a thread's share of a mask is two words"
        assert self.residents <= MAX_RESIDENTS
        assert self.column_stages[1] > 1 or not self.looks_ahead, "it would wait for a buffer that it holds"
        assert self.warpgroups > 1 or not self.take_turns
        assert self.warpgroups == 2 or not self.adds_dq
        assert self.gradient_parts == 1 or self.adds_dq
        assert self.by_keys or not self.reads_ahead
        assert self.outputs == ("dq",) or not self.finds_deltas
        assert not (self.bias_stages and self.finds_deltas), "each takes the last tensor map"
        assert self.exchange_stages == 2 or self.take_turns, "a turn keeps a warp off what its siblings read"

    @property
    def tile_rows(self) -> int:
        return 64 * self.warpgroups

    @property
    def row_parts(self) -> int:
        """Unless they share their rows, each warpgroup gets new ones as soon as it is done with its own."""
        return 1 if self.adds_dq else self.warpgroups

    @property
    def consumer_registers(self) -> int:
        """Each thread's share of what the block has at launch and the producers give up."""
        groups = 1 + self.warpgroups
        pool = 512 // (self.residents * groups) // 8 * 8 * groups
        return (pool - self.producer_registers) // self.warpgroups // 8 * 8

    def reads_rows_once(self, operand: int, widths: tuple[int, int]) -> bool:
        """Whether a row operand goes to registers whole, which frees its buffer for the next item at once."""
        return self.held[operand] == widths[operand] and not (self.adds_dq and operand == 0)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Variant):
    """A variant with its sweeps. The true head sizes are read at run time, and may be less than its `widths`.

    Its `page_size` is how many keys are copied from a page at once.
    """

    sweeps: tuple[Tiling, ...]
    long: tuple[Tiling, ...] = ()  # no more than `sweeps`, and faster in their place on long sequences
    redo: tuple[Tiling, ...] = ()  # of the anchored backward, for the heads that fail its check

    @staticmethod
    def tuned(
        variant: Variant, sweeps: Any, long: Any = (), redo: Any = (), **changes: Any
    ) -> "AttentionSpec":
        """Paged keys are always read by the first choice of sweeps."""
        if variant.page_size:
            long, changes["page_size"] = (), math.gcd(variant.page_size, sweeps[0].page_rows)
        return AttentionSpec(**vars(variant) | changes, sweeps=sweeps, long=long, redo=redo)

    def __post_init__(self) -> None:
        assert self.dtypes[0] == self.dtypes[1] or not (self.backward or self.wide or self.page_size)
        assert self.padded or self.mask not in ("boolean", "blocks")

    @property
    def variant(self) -> Variant:
        """The one that stands for all with this spec."""
        return Variant.of(self.values)

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """The names of the tensors that its compiled function takes, with "" for each that is left out."""
        keys = ("k", "v") if self.beside or self.tabled or not self.page_size else ("", "")
        out = "out" * (self.softmax or not self.backward)
        gradients = (name * self.backward for name in ("dout", "dq", "dk", "dv"))
        return "q", *keys, "kv_cache" * (self.page_size > 0 and not self.tabled), out, *gradients

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("dq", "dk", "dv") if self.backward else ("out",)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.operands if name and name not in self.outputs)

    @property
    def dq_width(self) -> int:
        """Of `QuerySums`."""
        return self.head_dim + -self.head_dim % 32

    @cached_property
    def may_split(self) -> bool:
        """Whether a plan may divide a tile's keys among blocks."""
        needs_whole_rows = self.anchored or self.tabled or {"sink", "lse"} & {*self.extras}
        return self.decodes or not (self.backward or needs_whole_rows or max(self.widths) > 256)

    @property
    def blackwell(self) -> bool:
        return self.sweeps[0].family == "sm100"

    @property
    def wide(self) -> bool:
        """Whether its sweeps are those of `sm90/wide_dense.py`."""
        return self.head_dim > 256 and self.sweeps[0].family == "sm90"

    @property
    def all_sweeps(self) -> tuple[Tiling, ...]:
        return self.sweeps + self.long + self.redo

    @cached_property
    def most_sweeps(self) -> int:
        """That need a plan at the same time."""
        return max(len(self.sweeps), len(self.redo))

    @cached_property
    def least_tile(self) -> int:
        """Of rows or columns. It bounds the size of plans and mask tables."""
        return min(MIN_TILE, *(side for sweep in self.all_sweeps for side in sweep.tile_shape))

    def hides_padding(self, sweep: Tiling) -> bool:
        """Whether the zeros that fill up a tile of keys would have a weight that counts."""
        return self.modifies or (self.softmax and (sweep.adds_dq or not sweep.by_keys))

    def carry_width(self, sweep: Tiling) -> int:
        """The most sums that a block has for one row. With no other bound, an SM has at most 2 ** 15."""
        if sweep.adds_dq and sweep.family == "sm90" and self.head_dim > 128:
            return sum(self.widths)
        width = max(self.head_dim, self.value_dim) * (1 + sweep.differentiates) // sweep.slices
        return min(width, 2**15 // (sweep.tile_rows * sweep.residents))

    @cached_property
    def carry_bytes(self) -> int:
        """The most that any sweep's `Carry` takes, for each SM."""
        return max(
            sweep.residents * sweep.slices * sweep.tile_rows * (CARRY_MARKS + self.carry_width(sweep)) * 4
            for sweep in self.all_sweeps
        ) * (not self.decodes)  # which carries in shared memory


class Numbers(NamedTuple):
    """The integers that a pass takes at run time. They follow from its tensors' layouts and its options.

    A `_step` goes with the address of the same name: see `Ints`.
    """

    # Offsets in the scratch.
    sums: Any  # of `QuerySums`, `SplitSums` or softmax's deltas; with -1, nothing is split
    gains: Any  # for `find_gains`, in softmax's fp16 backward
    carry: Any
    table: Any
    plan: Any
    sweep_bytes: Any  # how much further each later sweep has those last three

    long: Any  # whether to run the spec's sweeps for long sequences
    sm_count: Any
    batch: Any
    rows_k: Any  # with pages, the most keys that one sequence can have
    cu_q_step: Any
    cu_k_step: Any
    key_chunk: Any  # how many keys a `Carry`'s chunk has in a sweep by queries: a power of two
    query_chunk: Any  # and how many queries in a sweep by keys
    members: Any  # see `Problem`

    left: Any
    right: Any
    num_targets_step: Any = 0
    num_contexts_step: Any = 0
    group_size: Any = 0
    max_attn_len: Any = 0
    min_full_attn_len: Any = 0

    bounds_step: Any = 0
    interval_count: Any = 0
    interval_bytes: Any = 0
    end_bytes: Any = 0
    bounds_skew: Any = 0  # see `Problem.padded`

    batch_stride: Any = 0  # of a boolean mask, or of a block mask's kinds
    head_stride: Any = 0
    query_stride: Any = 0
    key_stride: Any = 0

    page_ids_step: Any = 0
    page_indptr_step: Any = 0
    id_count: Any = 0
    page_size_log2: Any = 0
    most_decoded: Any = 0  # with a block table, the queries of the longest request that is no prefill


class Addresses(NamedTuple):
    """What else a pass takes. From `stats` on they are the operators' tensors of those names, or 0."""

    scratch: Any
    mailbox: Any
    tally: Any  # see `Judge`
    stats: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    num_targets: Any
    num_contexts: Any
    bounds: Any
    allowed: Any
    page_ids: Any
    page_indptr: Any
