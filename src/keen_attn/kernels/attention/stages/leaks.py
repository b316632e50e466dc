"""The last kernels of the anchored softmax backward, which put each row's *leak* right.

The leak is the sum of a row's rounded score gradients, which should be 0. It is taken out of `dq` along the
row's anchor. In a peaked row it also stands for the anchor's own gradient, so it is added to that key's `dk`,
through an fp32 *patch*. Only the patches in use are cleared, and that happens in `deltas`.

The first kernel also estimates each row's errors, and further blocks of the second give the `verdicts`.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.attention.stages.finish import THREADS, QuerySums, load_eight, row_blocks, row_share
from keen_attn.kernels.attention.stages.group_sums import GroupSums
from keen_attn.kernels.attention.stages.plane_sums import PlaneSums
from keen_attn.kernels.attention.stages.verdicts import Estimates, Judge, hypot
from keen_attn.kernels.attention.weights.anchored import PEAKED, Anchored
from keen_attn.kernels.attention.weights.place import Place
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor
from keen_attn.kernels.specs.attention import ANCHORED_CHUNK

_NARROW = 3.0  # the `log_total` below which the anchor certainly stands for the row's keys
# A delta's relative error is at most this for each key of a chunk, and this many roundings from the rest.
_CUT_PER_KEY, _REST_ERROR = 1.5e-8, 1 / 256


@dataclass(frozen=True)
class LeakSums(QuerySums):
    """After the sums of `dq`: each row's leak and probe, int32 `[key heads, keys]` flags, and the verdicts.

    All that starts as zeros. Then come fp32 `[key heads, keys, width]` patches. Once a probe has been read,
    its place says whether the row's `dq` is settled, or else may need the mean key.
    """

    keys: Int32
    key_heads: Int32
    batch: Int32
    groups: GroupSums | None  # if a sweep adds to `dq`. They lie just before it, and start as zeros too

    def leak_at(self, head: Int32, row: Int32 | int) -> Int64:
        return self.address + super().size + (ptx.wide(head, self.rows) + row) * 8

    def flag_at(self, head: Int32, key: Int32 | int) -> Int64:
        return self.leak_at(self.heads, 0) + (ptx.wide(head, self.keys) + key) * 4

    @property
    def verdicts(self) -> Int64:
        return self.flag_at(self.key_heads, 0)

    @property
    def size(self) -> Int64:
        return (self.verdicts + ptx.wide(self.batch, self.heads + 1) * 4 - self.address + 15) & -16

    @property
    def first_zero(self) -> Int64:
        """From here to the patches, all must be cleared. A sweep by queries overwrites `dq` and the leaks."""
        return self.flag_at(Int32(0), 0) & -16 if self.groups is None else self.groups.dk.address

    @property
    def end(self) -> Int64:
        return self.patch_at(self.key_heads, Int32(0), Int32(0))

    def pair_at(self, head: Int32, row: Int32, feature: int) -> Int64:
        """The two of those eight features that an accumulator gives this thread."""
        return self.feature_at(head, row, Int32(feature)) + (ptx.lane() & 3) * 8

    def patch_at(self, head: Int32, key: Int32, feature: Int32) -> Int64:
        return self.address + self.size + ((ptx.wide(head, self.keys) + key) * self.width + feature) * 4

    def key_head(self, head: Int32) -> Int32:
        return ptx.divide(head, ptx.divide(self.heads, self.key_heads))

    def store(self, place: Place, dq: cute.Tensor, first_feature: int = 0) -> None:
        """With `store_leaks`, a sweep by queries leaves what a sweep by keys would have added up."""
        for half, (head, row, exists) in enumerate(place.queries()):
            for i in range(half * 2, cute.size(dq), 4):
                address = self.pair_at(head, row, first_feature + i // 4 * 8)
                ptx.store("global", address, dq[i], dq[i + 1], when=exists)

    def store_leaks(self, place: Place, leaks: list[tuple[Float32, Float32]]) -> None:
        for words, (head, row, exists) in zip(leaks, place.queries(), strict=True):
            ptx.store("global", self.leak_at(head, row), *words, when=exists & (ptx.lane() & 3 == 0))


@dataclass(frozen=True)
class PlaneLeakSums(LeakSums, PlaneSums):
    """With the warp-level family's layout of `dq`."""


@dataclass(frozen=True)
class Repair:
    softmax: Anchored
    sums: LeakSums
    judge: Judge
    lengths: tuple[Int32, Int32]  # of `q` and `k`, in their second dimension
    q: GlobalTensor
    k: GlobalTensor
    dq: GlobalTensor
    dk: GlobalTensor

    @property
    def span(self) -> int:
        """A row of `dq` stays within one warp, whose threads take eight features of each span."""
        return min(self.sums.span, 256)

    @property
    def residents(self) -> int:
        return 2 if self.sums.width <= 256 else 1

    def leak_and_probe(self, head: Int32, row: Int32) -> tuple[Float32, Float32]:
        total, probe = ptx.load("global", self.sums.leak_at(head, row), 2, Float32)
        return self.softmax.unexpected(total, head, row), probe

    def run(self, stream: Any) -> None:
        sums, shared = self.sums, {"block": [THREADS, 1, 1], "stream": stream, "use_pdl": self.sums.chains}
        _fix_dq(self).launch(
            grid=[row_blocks(sums.rows, sums.heads, self.span), 1, 1],
            min_blocks_per_mp=self.residents,
            preferred_smem_carveout=0,
            **shared,
        )
        blocks = self.judge.blocks + row_blocks(sums.keys, sums.key_heads, sums.span)
        _fix_dk(self).launch(grid=[blocks, 1, 1], smem=THREADS // 2, **shared)


def _read(
    x: GlobalTensor, row: Int32, head: Int32, feature: Int32, length: Int32, when: Boolean
) -> list[Float32]:
    return x.load(row, head, feature, when, ptx.divide(row, length))


@cute.kernel
def _fix_dq(repair: Repair) -> None:
    ptx.admit_successor(repair.sums.chains)
    ptx.await_predecessor(repair.sums.chains)
    _fix_queries(repair)


def _fix_queries(r: Repair) -> None:
    sums = r.sums
    head, owns, first = row_share(sums.heads, r.span)
    features = [first + further for further in range(0, sums.width, r.span)]
    if sums.chains:  # which only GPUs with bulk copies do
        _prefetch(r)
    key_head, rows = sums.key_head(head), [ptx.least(own, sums.rows - 1) for own in owns]
    totals = [[x for feature in features for x in sums.load_own(head, row, feature)] for row in rows]
    anchors = [r.softmax.load_anchor(head, row) for row in rows]
    scales = [r.softmax.scale_after(r.softmax.gain(head, row)) for row in rows]
    leaks, probes = zip(*(r.leak_and_probe(head, row) for row in rows), strict=True)
    # Each quarter of a row's lanes will estimate the errors of one of the four rows.
    lanes = r.span // 8
    judged = owns[0] + ptx.divide(ptx.lane() & (lanes - 1), lanes // 4) * (owns[1] - owns[0])
    delta = ptx.load("global", r.softmax.deltas.at(head, ptx.least(judged, sums.rows - 1)), 1, Float32)
    sequences = [ptx.divide(row, r.lengths[0]) for row in rows]
    cute.arch.sync_warp()  # or the assembler waits for the first anchor before it starts the other loads

    def key(i: int, row: Int32, when: Boolean) -> list[Int32]:
        return [x for feature in features for x in r.k.load_words(row, key_head, feature, when, sequences[i])]

    keys = [key(i, anchor.key, anchor.key >= 0) for i, anchor in enumerate(anchors)]
    others = [key(i, anchor.other, anchor.log_total >= _NARROW) for i, anchor in enumerate(anchors)]
    squares = []
    for i, own in enumerate(owns):
        anchor_key, other = r.k.unpack(keys[i]), r.k.unpack(others[i])
        dq = [total - leaks[i] * x for total, x in zip(totals[i], anchor_key, strict=True)]
        for j, feature in enumerate(features):
            scaled = [x * scales[i] for x in dq[j * 8 :][:8]]
            r.dq.store(own, head, feature, scaled, own < sums.rows, sequences[i])
        unit = ptx.real("rcp.approx.ftz", _magnitude(leaks[i], probes[i]))  # keeps the squares in range
        apart = (x - y for x, y in zip(anchor_key, other, strict=True))
        squares.append([sum(x * x for x in values) for values in ((x * unit for x in dq), apart)])

    saves = (ptx.lane() & (lanes // 4 - 1) == 0) & (judged < sums.rows)
    _estimate(r, head, ptx.least(judged, sums.rows - 1), delta, _share_out(squares, lanes), saves)

    peaked = [
        ptx.select((own < sums.rows) & (anchor.log_total < PEAKED), anchor.key, -1)
        for own, anchor in zip(owns, anchors, strict=True)
    ]
    for feature in features:
        _patch_if_peaked(r, head, feature, rows, peaked, [x * y for x, y in zip(leaks, scales, strict=True)])


def _prefetch(r: Repair) -> None:
    """Ask L2 for the sums and anchors of the block that will follow this one, so that memory never idles."""
    sums, count, panel = r.sums, 4 * THREADS * 8 // r.span, ptx.thread()
    block = Int32(cute.arch.grid_dim()[0]) - 1 - ptx.block() - r.judge.problem.blocks * r.residents
    tile, panels = ptx.divide(block, sums.heads), sums.width // sums.panel
    head, row = block - tile * sums.heads, tile * count
    address = ptx.select(panel < panels, sums.at(head, panel, row), r.softmax.anchor_at(head, row), Int64)
    size = ptx.select(panel < panels, count * sums.panel * 4, count * 16)
    exists = (block >= 0) & (panel <= panels) & (row + count <= sums.rows)
    ptx.asm("cp.async.bulk.prefetch.L2.global [%0], %1;", address, size, when=exists)


def _magnitude(leak: Float32, probe: Float32) -> Float32:
    return ptx.larger(ptx.larger(ptx.real("abs", leak), ptx.real("abs", probe)), 1e-36)


def _share_out(rows: list[Any], lanes: int) -> list[Float32]:
    """Sum four rows' numbers over their `lanes`. Each quarter of those gets the sums of one row."""
    for step in range(int(math.log2(lanes)) - 1, -1, -1):
        upper, middle = ptx.lane() & 1 << step != 0, len(rows) // 2
        pairs = zip(rows[:middle], rows[middle:], strict=True) if middle else [(rows[0], rows[0])]
        rows = [
            [
                ptx.select(upper, high, low, Float32)
                + cute.arch.shuffle_sync_bfly(ptx.select(upper, low, high, Float32), 1 << step)
                for low, high in zip(*pair, strict=True)
            ]
            for pair in pairs
        ]
    return rows[0]


def _estimate(
    r: Repair, head: Int32, row: Int32, delta: Float32, squares: list[Float32], saves: Boolean
) -> None:
    """`squares` are those of `dq` over the `_magnitude`, and of the anchor's distance from the other key."""
    softmax, anchor = r.softmax, r.softmax.load_anchor(head, row)
    dq, distance = (ptx.real("sqrt.approx.ftz", square) for square in squares)
    leak, probe = r.leak_and_probe(head, row)
    peaked, narrow = anchor.log_total < PEAKED, anchor.log_total < _NARROW
    size, measured = ptx.real("abs", probe), ptx.real("abs", leak)

    # A wrong delta adds the weights times the leak. Their norm is about the root of the largest.
    spread = ptx.select(narrow, measured, measured * ptx.exp2(0.5 - 0.5 * anchor.log_total), Float32)
    # A peaked row's leak is a true gradient, so the error of its delta can only be bounded.
    others = ptx.larger(ptx.exp2(anchor.log_total) - 1.0, 0.0)
    cut = Float32(ptx.least(anchor.reach, 2 * ANCHORED_CHUNK)) * _CUT_PER_KEY + _REST_ERROR * r.judge.rounding
    bound = ptx.real("abs", delta) * (ptx.real("min", cut, others) * others * 2.0**softmax.lift)
    estimates = Estimates(
        dq * _magnitude(leak, probe),
        ptx.select(narrow, 0.0, measured * distance, Float32),
        ptx.select(peaked, hypot(size, measured), size, Float32),
        ptx.select(peaked, bound, spread, Float32),
    )
    ptx.store("global", r.judge.estimates_at(head, row), *estimates, when=saves)
    settled = ptx.select(peaked, 1.0, 0.0, Float32)
    ptx.store("global", r.sums.leak_at(head, row) + 4, settled, when=saves)


@cute.jit
def _patch_if_peaked(
    r: Repair, head: Int32, feature: Int32, rows: list[Int32], anchors: list[Int32], leaks: list[Float32]
) -> None:
    if (anchors[0] & anchors[1] & anchors[2] & anchors[3]) >= 0:
        _patch(r, head, feature, rows, anchors, leaks)


def _patch(
    r: Repair, head: Int32, feature: Int32, rows: list[Int32], anchors: list[Int32], leaks: list[Float32]
) -> None:
    """Rows with the same anchor are summed first, since a sink is every row's."""
    key_head, pending = r.sums.key_head(head), [Float32(0.0)] * 8
    queries = [
        _read(r.q, row, head, feature, r.lengths[0], x >= 0) for row, x in zip(rows, anchors, strict=True)
    ]
    for anchor, following, leak, query in zip(anchors, [*anchors[1:], -1], leaks, queries, strict=True):
        pending = [x - leak * y for x, y in zip(pending, query, strict=True)]
        ends, address = (anchor >= 0) & (anchor != following), r.sums.patch_at(key_head, anchor, feature)
        for first in (0, 4):
            r.sums.add_floats(address + first * 4, pending[first : first + 4], ends & r.sums.inside(feature))
        ptx.store("global", r.sums.flag_at(key_head, anchor), 1, when=ends & (feature == 0))
        pending = [ptx.select((anchor >= 0) & ~ends, x, 0.0, Float32) for x in pending]


@cute.kernel
def _fix_dk(repair: Repair) -> None:
    ptx.admit_successor(repair.sums.chains)
    ptx.await_predecessor(repair.sums.chains)
    if ptx.block() < repair.judge.blocks:
        repair.judge.judge(ptx.block())
    else:
        _fix_keys(repair)


def _fix_keys(r: Repair) -> None:
    head, keys, feature = row_share(r.sums.key_heads, r.sums.span)
    code = "ld.global.b32 %0, [%1];"
    flags = [
        ptx.asm(code, r.sums.flag_at(head, key), returns=[Int32], when=key < r.sums.keys) for key in keys
    ]
    for key, flag in zip(keys, flags, strict=True):
        _add_patch_if((flag != 0) & r.sums.inside(feature), r, key, head, feature)


@cute.jit
def _add_patch_if(flagged: Boolean, r: Repair, key: Int32, head: Int32, feature: Int32) -> None:
    if flagged:
        _add_patch(r, key, head, feature)


def _add_patch(r: Repair, key: Int32, head: Int32, feature: Int32) -> None:
    before = _read(r.dk, key, head, feature, r.lengths[1], Boolean(True))
    patch = load_eight(r.sums.patch_at(head, key, feature))
    dk = [x + y for x, y in zip(before, patch, strict=True)]
    r.dk.store(key, head, feature, dk, Boolean(True), ptx.divide(key, r.lengths[1]))
