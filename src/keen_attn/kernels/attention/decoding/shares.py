"""How the decoding sweep's blocks share out a batch. Each finds its own share, so none waits for a planner.

A *team* has a block for each of up to eight neighbouring heads, whose keys lie side by side. An item is a
tile of tokens with such heads, and *costs* its steps and a few more for starting and ending. All costs lie
end to end on a *line*, of which each team has an equal *share*. An item that reaches into several shares is
split there. If it may not be, it goes whole to the share that has its middle.
"""

import functools
from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.decoding.work import bands_log2, tokens_log2
from keen_attn.kernels.attention.schedule.masks import Span
from keen_attn.kernels.attention.schedule.plan import Item, Plan
from keen_attn.kernels.attention.schedule.problem import Damage, Sequence
from keen_attn.kernels.attention.stages.audit import Audit
from keen_attn.kernels.device import ptx
from keen_attn.kernels.specs.decoding import THREADS, WARPS

_OVERHEAD = 12  # of an item, in steps of one warp
_SLACK = 16  # a share may grow by one part in this many to hold whole items
_TEAM_LOG2 = 3
_LONGEST_LINE = 2**30


@dataclass(frozen=True)
class Teams:
    plan: Plan
    audit: Audit
    size_log2: Int32
    count: Int32
    turns: Int32  # that a team takes to go through all the heads
    tokens_log2: Int32
    most_cost: Int32  # of an item, which keeps the line within an int32

    @staticmethod
    def of(plan: Plan, audit: Audit) -> "Teams":
        """On the host."""
        problem, heads, size_log2 = plan.problem, plan.heads, Int32(0)
        for size in (2 << i for i in range(_TEAM_LOG2)):
            size_log2 += Int32((heads & (size - 1) == 0) & (problem.blocks >= size))
        tiles, turns = (
            ptx.divide(problem.rows_q, plan.sweep.tile_rows) + problem.batch + 2,
            heads >> size_log2,
        )
        most_cost = ptx.most(ptx.divide(ptx.divide(_LONGEST_LINE, tiles), turns), 1)
        return Teams(plan, audit, size_log2, problem.blocks >> size_log2, turns, tokens_log2(plan), most_cost)

    @property
    def size(self) -> Int32:
        return Int32(1) << self.size_log2

    @property
    def blocks(self) -> Int32:
        return self.count << self.size_log2

    @property
    def own(self) -> Int32:
        return ptx.block() >> self.size_log2

    @property
    def member(self) -> Int32:
        return ptx.block() & (self.size - 1)

    def keys_of(self, sequence: Sequence, tile: Int32) -> Span:
        rows = tile << self.tokens_log2, ptx.least((tile + 1) << self.tokens_log2, sequence.len_q)
        (keys,) = self.plan.mask.keys_of(sequence, rows)
        return keys


@dataclass(frozen=True)
class _Request:
    sequence: Sequence
    tiles: Int32
    cost: Int32  # of each item
    length: Int32  # on the line

    @staticmethod
    def of(teams: Teams, faulty: Boolean, damage: Damage, index: Int32) -> "_Request":
        """Spare rows see nothing, which is how they get their zeros. The middle tile stands for all."""
        plan, sweep, problem = teams.plan, teams.plan.sweep, teams.plan.problem
        sequence = problem.sequence(index)
        spare, len_q = index != sequence.index, ptx.most(sequence.len_q, 0)
        sequence = replace(sequence, len_k=ptx.select(spare, 0, sequence.len_k))
        included = teams.audit.admits(faulty, damage, index)
        if plan.most_decoded is not None:
            included &= spare | (len_q <= plan.most_decoded)
        tiles = ptx.select(included, ((len_q - 1) >> teams.tokens_log2) + 1, 0)
        start, end = teams.keys_of(sequence, (tiles - 1) >> 1)
        rows = ptx.least(len_q, Int32(1) << teams.tokens_log2) * ptx.least(problem.group, sweep.packed_heads)
        steps = ptx.ceil_divide(ptx.most(end - start, 0), sweep.tile_columns) << bands_log2(rows)
        cost = ptx.select(tiles > 0, ptx.least(steps + _OVERHEAD, teams.most_cost), 0)
        return _Request(sequence, tiles, cost, tiles * teams.turns * cost)

    def tile(self, rank: Int32) -> Int32:
        """They come from both ends in turn, so that any run of them costs the same under a causal mask."""
        return ptx.select(rank & 1 == 0, rank >> 1, self.tiles - 1 - (rank >> 1))


@dataclass(frozen=True)
class Piece:
    """What a share has of an item."""

    item: Item
    index: Int32  # of the block's head, among the plan's
    keys: Span
    is_own: Boolean


@dataclass(frozen=True)
class Line:
    """It lies in shared memory, since a walk has no registers to spare.

    Each thread measures a *stretch* of requests. First come their starts, then each warp's sum and highest
    cost, each warp's cursor, the block's summary, and the present piece.
    """

    teams: Teams
    address: Int32

    @property
    def _cursor(self) -> Int32:
        """The warp's latest request, its start, and what is `following`."""
        # The assembler then knows that all lanes have the same piece, and keeps it in uniform registers.
        return (
            self.address
            + (THREADS + 2 * WARPS) * 4
            + Int32(cute.arch.make_warp_uniform(ptx.thread() >> 5)) * 16
        )

    @property
    def _summary(self) -> Int32:
        return self.address + (THREADS + 6 * WARPS) * 4

    def keep(self, piece: Piece) -> None:
        """For the block. A barrier must lie between this and `kept`, and another before the next piece."""
        piece.item.store("shared", self._summary + 32, when=ptx.thread() == 0)
        ptx.store("shared", self._summary + 24, piece.index, when=ptx.thread() == 0)

    def kept(self) -> tuple[Item, Int32]:
        """The piece's `item` and `index`."""
        return Item.load("shared", self._summary + 32), ptx.load("shared", self._summary + 24)

    def following(self) -> Int32:
        """Where the share's next item starts after the one that the warp has found, or -1."""
        return ptx.load("shared", self._cursor + 8)

    def lay_out(self) -> tuple[Boolean, Int32]:
        """For the block: whether the audit finds a fault, and where its share starts, or -1."""
        teams, warp, sums = self.teams, ptx.thread() >> 5, self.address + THREADS * 4
        faulty, damage = teams.audit.survey()
        length, highest = _measure(teams, faulty, damage)
        through, highest = ptx.running_sum(length), cute.arch.warp_redux_sync(highest, "max")
        for i, value in enumerate((through, highest)):
            ptx.store("shared", sums + (i * WARPS + warp) * 4, value, when=ptx.lane() == 31)
        cute.arch.sync_threads()

        totals, highests = (ptx.load("shared", sums + i * WARPS * 4, WARPS) for i in range(2))
        before = sum(ptx.select(warp > i, x, 0) for i, x in enumerate(totals))
        total, highest = sum(totals), functools.reduce(ptx.most, highests, Int32(1))
        share = ptx.most(ptx.ceil_divide(total, teams.count), _OVERHEAD)
        whole = ptx.ceil_divide(share, highest) * highest
        share = ptx.select(whole - share <= ptx.divide(share, _SLACK), whole, share)
        ptx.store("shared", self.address + ptx.thread() * 4, before + through - length)
        ptx.store("shared", self._cursor, -1, 0, when=ptx.lane() == 0)
        ptx.store("shared", self._summary, total, share, damage.first, damage.end, when=ptx.thread() == 0)
        ptx.store("shared", self._summary + 16, faulty, when=ptx.thread() == 0)
        cute.arch.sync_threads()
        return faulty, ptx.select(teams.own * share < total, teams.own * share, -1)

    @cute.jit
    def find(self, position: Int32) -> Piece:
        """For a warp. It searches from its cursor, or from the position's stretch if that is later."""
        total, share, first_damaged, end_damaged = ptx.load("shared", self._summary, 4)
        faulty = ptx.load("shared", self._summary + 16) != 0
        starts, passed = ptx.load("shared", self.address + ptx.lane() * 16, 4), Int32(0)
        for i in cutlass.range_constexpr(4):
            passed += Int32(starts[i] <= position)
        stretch = cute.arch.warp_redux_sync(passed, "add") - 1
        index, start = ptx.load("shared", self._cursor, 2)
        index = ptx.most(index, stretch * _stretch(self.teams) - 1) - 1
        start = ptx.most(start, ptx.load("shared", self.address + stretch * 4))
        request = _Request(Sequence(*[Int32(0)] * 7), Int32(0), Int32(0), Int32(0))
        while start + request.length <= position:
            index, start = index + 1, start + request.length
            request = _Request.of(self.teams, faulty, Damage(first_damaged, end_damaged), index)
        piece, following = self._piece(request, start, position, total, share)
        cute.arch.sync_warp()
        ptx.store("shared", self._cursor, index, start, following, 0, when=ptx.lane() == 0)
        cute.arch.sync_warp()
        return piece

    def _piece(
        self, request: _Request, start: Int32, position: Int32, total: Int32, share: Int32
    ) -> tuple[Piece, Int32]:
        teams, plan, cost = self.teams, self.teams.plan, request.cost
        low, high = teams.own * share, ptx.least((teams.own + 1) * share, total)
        number = ptx.divide(position - start, cost)
        rank, start = ptx.divide(number, teams.turns), start + number * cost
        index = ((number - rank * teams.turns) << teams.size_log2) + teams.member
        tile = request.tile(rank)
        row = tile << teams.tokens_log2

        may_split, middle = plan.may_split & (cost > 2 * _OVERHEAD), start + (cost >> 1)
        ends = (ptx.divide(x, share) for x in (start, start + cost - 1))
        first, last = (ptx.select(may_split, x, teams.own) for x in ends)
        # The next item to be split starts in share `last` or later, so no two splits have the same slot.
        item = Item(request.sequence, row, teams.own - first, last - first + 1, first + teams.own, cost)

        keys, width = teams.keys_of(request.sequence, tile), plan.sweep.tile_columns
        rate = Float32(ptx.most(keys[1] - keys[0], 0)) * ptx.real("rcp.approx.ftz", Float32(cost))
        cuts = (ptx.clamp((keys[0] + Int32(rate * Float32(x - start))) & -width, *keys) for x in (low, high))
        own = tuple(map(ptx.select, (teams.own > first, teams.own < last), cuts, keys))
        is_own = may_split | ((low <= middle) & (middle < high))
        return Piece(item, index, own, is_own), ptx.select(start + cost < high, start + cost, -1)


def _stretch(teams: Teams) -> Int32:
    return ptx.ceil_divide(teams.plan.problem.batch + 2, THREADS)


@cute.jit
def _measure(teams: Teams, faulty: Boolean, damage: Damage) -> tuple[Int32, Int32]:
    """The length of the thread's stretch, and the highest cost of an item in it."""
    length, highest, first = Int32(0), Int32(0), ptx.thread() * _stretch(teams) - 1
    end = ptx.least(first + _stretch(teams), teams.plan.problem.batch + 1)
    for index in cutlass.range(first, end, unroll=1):
        request = _Request.of(teams, faulty, damage, index)
        length, highest = length + request.length, ptx.most(highest, request.cost)
    return length, highest
