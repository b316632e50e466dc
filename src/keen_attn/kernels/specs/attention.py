"""Frozen descriptions of kernels, and the sizes of the scratch that host and device must agree on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

MaskKind = Literal["band", "targets", "intervals", "boolean"]
Output = Literal["out", "dq", "dk", "dv"]

MAX_ROWS = 2**30  # keeps sums of two positions inside an int32
# Limits of every `Sweep`, which bound the size of plans, mask tables and the stream of steps.
MIN_TILE, MAX_RESIDENTS, MAX_STAGES = 64, 3, 8
ITEM_BYTES = 48  # one `Item` of a plan; the plan's header takes as much
ROW_STATS_BYTES = 8  # what `RowStats` hold for one query and head
TABLE_ROW_BYTES = 256  # what a mask table holds for one query tile
REACH_BYTES = 32  # and for one tile of a sweep's rows
CARRY_MARKS = 32  # the words that a `Carry` has for each row beside its sums
ANCHORED_CHUNK = 4096  # the keys that a softmax sweep with gradients sums at once


class Tiling:
    """One launch. A block keeps a tile of *rows* and streams the tiles of *columns* that they need.

    Rows are queries when the outputs are `out` or `dq` alone, and keys otherwise. Each side has two
    operands: the one that makes scores (q or k), then the one that is weighted (dout or v).
    """

    outputs: tuple[Output, ...]
    tile_columns: int
    residents: int  # blocks on each SM
    slices: int = 1  # of the outputs' features, each of which has blocks of its own
    family: ClassVar[str]  # the package that has its kernel
    chains: ClassVar[bool]  # whether a kernel may start before the one that it follows has ended

    @property
    def tile_rows(self) -> int:
        raise NotImplementedError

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
    # Whether *plain* steps, which begin no item and hide no score, get a loop without those branches.
    plain_loop: bool = True
    # The first feature of `dq` and how many, if the registers cannot hold them all.
    features: tuple[int, int] | None = None
    residents: int = 1  # blocks on each SM
    producer_registers: int = 40  # with fewer, the scheduler and loaders spill

    def __post_init__(self) -> None:
        assert 2 <= self.column_stages[0] and max(self.column_stages) <= MAX_STAGES
        assert set(self.row_stages) <= {1, 2, 4}, "the count of items wraps"
        assert MIN_TILE <= self.tile_columns <= 128, "a thread's share of a mask is two words"
        assert self.residents <= MAX_RESIDENTS
        assert self.column_stages[1] > 1 or not self.looks_ahead, "it would wait for a buffer that it holds"
        assert self.warpgroups > 1 or not self.take_turns
        assert self.warpgroups == 2 or not self.adds_dq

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


@dataclass(frozen=True)
class AttentionSpec:
    """One pass of attention. Head sizes are the padded ones; the true ones are read at run time."""

    dtype: Literal["float16", "bfloat16"]
    head_dim: int
    value_dim: int
    mask: MaskKind
    sweeps: tuple[Tiling, ...]
    long: tuple[Tiling, ...] = ()  # no more than `sweeps`, and faster in their place on long sequences
    page_rows: int = 0  # keys copied from a page at once; 0 without a cache
    beside: bool = False  # whether the targets stand beside the cache
    softmax: bool = False  # or else HSTU
    anchored: bool = False  # whether this is softmax's anchored backward, or the forward that saves for it
    redo: tuple[Tiling, ...] = ()  # of the anchored backward, for the heads that fail its check
    modifications: tuple[str, ...] = ()  # of the scores. The bits of their values follow all other numbers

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

    def carry_width(self, sweep: Tiling) -> int:
        """The most sums that a block has for one row. An SM has no more than 2 ** 15 in all."""
        width = max(self.head_dim, self.value_dim) * (1 + sweep.differentiates) // sweep.slices
        return min(width, 2**15 // (sweep.tile_rows * sweep.residents))

    @cached_property
    def carry_bytes(self) -> int:
        """The most that any sweep's `Carry` takes, for each SM."""
        return max(
            sweep.residents * sweep.slices * sweep.tile_rows * (CARRY_MARKS + self.carry_width(sweep)) * 4
            for sweep in self.all_sweeps
        )

    def __str__(self) -> str:
        outputs = ", ".join("+".join(sweep.outputs) for sweep in self.sweeps)
        paged = ", paged" if self.page_rows else ""
        name = "anchored softmax" if self.anchored else "softmax" if self.softmax else "HSTU"
        details = f"{self.dtype}, {self.head_dim}/{self.value_dim}, {self.mask} mask{paged}"
        return f"{name} {outputs} ({', '.join((details, *self.modifications))})"


class Numbers(NamedTuple):
    """The integers that a pass takes at run time. A name with a `_step` is an address: see `Ints`."""

    plan: Any  # the address of scratch for a `Plan`
    sweep_bytes: Any  # how much further each later sweep has its plan, its table and its carry
    sums: Any  # of `QuerySums`, `SplitSums` or softmax's deltas; with 0, nothing is split
    long: Any  # whether to run the spec's sweeps for long sequences
    sm_count: Any
    batch: Any
    rows_k: Any  # with pages, the most keys that one sequence can have
    cu_q: Any
    cu_q_step: Any
    cu_k: Any
    cu_k_step: Any
    left: Any
    right: Any
    num_targets: Any
    num_targets_step: Any
    num_contexts: Any
    num_contexts_step: Any
    group_size: Any
    max_attn_len: Any
    min_full_attn_len: Any
    bounds: Any
    bounds_step: Any
    interval_count: Any
    interval_bytes: Any
    end_bytes: Any
    table: Any
    carry: Any
    key_chunk: Any  # how many keys a `Carry`'s chunk has in a sweep by queries: a power of two
    query_chunk: Any  # and how many queries in a sweep by keys
    mailbox: Any


class PageNumbers(NamedTuple):
    """What a paged pass takes after its `Numbers`."""

    ids: Any
    ids_step: Any
    id_count: Any
    indptr: Any
    indptr_step: Any
    size_log2: Any


class SoftmaxNumbers(NamedTuple):
    """What a softmax pass takes after its `Numbers`."""

    stats: Any  # 0 if the forward saves nothing
    members: Any  # see `Problem`
    gains: Any  # the address of scratch for `find_gains`, in an fp16 backward
    tally: Any  # see `Judge`
    bounds_skew: Any  # see `Problem.padded`
    allowed: Any  # the address of a boolean mask, then its strides
    batch_step: Any
    head_step: Any
    query_step: Any
    key_step: Any
