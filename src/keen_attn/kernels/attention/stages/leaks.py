"""The last kernels of the anchored softmax backward, which put each row's *leak* right.

The leak is the sum of a row's rounded score gradients, which should be 0. It is taken out of `dq` along the
row's anchor. In a peaked row it also stands for the anchor's own gradient, so it is added to that key's `dk`,
through an fp32 *patch*. Only the patches in use are cleared, and that happens in `deltas`.

The first kernel also estimates each row's errors, and further blocks of the second give the `verdicts`.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.attention.stages.finish import THREADS, QuerySums, load_eight, reversed_block
from keen_attn.kernels.attention.stages.group_sums import GroupSums
from keen_attn.kernels.attention.stages.plane_sums import PlaneSums
from keen_attn.kernels.attention.stages.verdicts import Estimates, Judge, hypot
from keen_attn.kernels.attention.weights.anchored import PEAKED, Anchored
from keen_attn.kernels.attention.weights.capped import LEAST_SLOPE, Capped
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
    def lanes(self) -> int:
        """That share a row. Each has up to four runs of eight features."""
        return max(self.sums.span // 32, 4)

    @property
    def residents(self) -> int:
        return 3 if self.sums.width > 64 else 4

    def features(self) -> list[Int32]:
        """The first of each of the thread's runs."""
        first = (ptx.lane() & (self.lanes - 1)) * 8
        return [first + further for further in range(0, self.sums.width, self.lanes * 8)]

    def leak_and_probe(self, head: Int32, row: Int32) -> tuple[Float32, Float32]:
        total, probe = ptx.load("global", self.sums.leak_at(head, row), 2, Float32)
        return self.softmax.unexpected(total, head, row), probe

    def run(self, stream: Any) -> None:
        sums, shared = self.sums, {"block": [THREADS, 1, 1], "stream": stream, "use_pdl": self.sums.chains}
        _fix_dq(self).launch(
            grid=[ptx.ceil_divide(sums.rows, THREADS // self.lanes) * sums.heads, 1, 1],
            min_blocks_per_mp=self.residents,
            preferred_smem_carveout=0,
            **shared,
        )
        blocks = self.judge.blocks + ptx.ceil_divide(sums.keys, THREADS) * sums.key_heads
        _fix_dk(self).launch(grid=[blocks, 1, 1], smem=THREADS // 2, **shared)


@cute.kernel
def _fix_dq(repair: Repair) -> None:
    ptx.admit_successor(repair.sums.chains)
    ptx.await_predecessor(repair.sums.chains)
    _fix_queries(repair)


def _fix_queries(r: Repair) -> None:
    sums, features = r.sums, r.features()
    head, tile = reversed_block(sums.heads)
    own = tile * (THREADS // r.lanes) + ptx.divide(ptx.thread(), r.lanes)
    exists, row = own < sums.rows, ptx.least(own, sums.rows - 1)
    anchor = r.softmax.load_anchor(head, row)
    totals = [sums.load(head, row, feature) for feature in features]
    scale, (leak, probe) = r.softmax.scale_after(r.softmax.gain(head, row)), r.leak_and_probe(head, row)
    delta = ptx.load("global", r.softmax.deltas.at(head, row), 1, Float32)
    if sums.chains:  # which only GPUs with bulk copies do
        _prefetch(r)
    key_head, sequence = sums.key_head(head), ptx.divide(row, r.lengths[0])
    cute.arch.sync_warp()  # or the assembler waits for the anchor before it starts the other loads

    keys, others = (
        [r.k.load_words(key, key_head, feature, when, sequence) for feature in features]
        for key, when in ((anchor.key, anchor.key >= 0), (anchor.other, anchor.log_total >= _NARROW))
    )
    unit = ptx.real("rcp.approx.ftz", _magnitude(leak, probe))  # keeps the squares in range
    squares = [Float32(0.0)] * 2
    for feature, total, key, other in zip(features, totals, keys, others, strict=True):
        dq = [x - leak * y for x, y in zip(total, r.k.unpack(key), strict=True)]
        r.dq.store(row, head, feature, [x * scale for x in dq], exists, sequence)
        apart = [x - y for x, y in zip(r.k.unpack(key), r.k.unpack(other), strict=True)]
        for i, values in enumerate(([x * unit for x in dq], apart)):
            squares[i] = sum((x * x for x in values), squares[i])

    saves = exists & (ptx.lane() & (r.lanes - 1) == 0)
    _estimate(r, head, row, delta, [ptx.sum_lanes(x, r.lanes) for x in squares], saves)
    peaked = ptx.select(exists & (anchor.log_total < PEAKED), anchor.key, -1)
    ptx.choose(cute.arch.vote_any_sync(peaked >= 0), lambda: _patch(r, head, row, peaked, -leak * scale))


def _prefetch(r: Repair) -> None:
    """Ask L2 for the sums and anchors of the block that will follow this one, so that memory never idles."""
    sums, count, panel = r.sums, THREADS // r.lanes, ptx.thread()
    block = Int32(cute.arch.grid_dim()[0]) - 1 - ptx.block() - r.judge.problem.blocks * r.residents
    tile, panels = ptx.divide(block, sums.heads), sums.width // sums.panel
    head, row = block - tile * sums.heads, tile * count
    address = ptx.select(panel < panels, sums.at(head, panel, row), r.softmax.anchor_at(head, row), Int64)
    size = ptx.select(panel < panels, count * sums.panel * 4, count * 16)
    exists = (block >= 0) & (panel <= panels) & (row + count <= sums.rows)
    ptx.asm("cp.async.bulk.prefetch.L2.global [%0], %1;", address, size, when=exists)


def _magnitude(leak: Float32, probe: Float32) -> Float32:
    return ptx.larger(ptx.larger(ptx.real("abs", leak), ptx.real("abs", probe)), 1e-36)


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
    if softmax.learns:  # a bias's gradient may be summed over many keys, and then so is that error
        spread = measured
    # A peaked row's leak is a true gradient, so the error of its delta can only be bounded.
    others = ptx.larger(ptx.exp2(anchor.log_total) - 1.0, 0.0)
    cut = Float32(ptx.least(anchor.reach, 2 * ANCHORED_CHUNK)) * _CUT_PER_KEY + _REST_ERROR * r.judge.rounding
    bound = ptx.real("abs", delta) * (ptx.real("min", cut, others) * others * 2.0**softmax.lift)
    if isinstance(softmax, Capped):
        # The leak has the mean slope as a factor. The norm of weights times slopes has at most its root.
        slope = softmax.row_slope(head, row)
        spread = ptx.real("min", measured, spread * ptx.real("rsqrt.approx.ftz", slope))
        # An anchor's gradient takes up the rounding of the others, which are larger by the drift.
        bound += ptx.real("abs", softmax.drift(head, row)) * (2 * r.judge.rounding)
        spread, bound = (ptx.select(slope >= LEAST_SLOPE, x, math.inf, Float32) for x in (spread, bound))
        # A sweep for the mean key weighs it by the slopes too.
        ptx.store("global", r.sums.leak_at(head, row), leak * ptx.real("rcp.approx.ftz", slope), when=saves)
    estimates = Estimates(
        dq * _magnitude(leak, probe),
        ptx.select(narrow, 0.0, measured * distance, Float32),
        ptx.select(peaked, hypot(size, measured), size, Float32),
        ptx.select(peaked, bound, spread, Float32),
    )
    ptx.store("global", r.judge.estimates_at(head, row), *estimates, when=saves)
    settled = ptx.select(peaked, 1.0, 0.0, Float32)
    ptx.store("global", r.sums.leak_at(head, row) + 4, settled, when=saves)


def _patch(r: Repair, head: Int32, row: Int32, anchor: Int32, factor: Float32) -> None:
    """Rows with the first peaked row's anchor are summed first, since a sink is every row's."""
    key_head, sequence = r.sums.key_head(head), ptx.divide(row, r.lengths[0])
    first = ptx.lowest_bit(cute.arch.vote_ballot_sync(anchor >= 0))
    joins = anchor == cute.arch.shuffle_sync(anchor, first)
    adds = (anchor >= 0) & (~joins | (ptx.lane() & -r.lanes == first))
    queries = [r.q.load_words(row, head, feature, anchor >= 0, sequence) for feature in r.features()]
    for feature, words in zip(r.features(), queries, strict=True):
        terms = [factor * x for x in r.q.unpack(words)]
        joint = [ptx.sum_lanes(ptx.select(joins, x, 0.0, Float32), nearest=r.lanes) for x in terms]
        terms = [ptx.select(joins, *choice, Float32) for choice in zip(joint, terms, strict=True)]
        for i in (0, 4):
            r.sums.add_floats(r.sums.patch_at(key_head, anchor, feature) + i * 4, terms[i : i + 4], adds)
    ptx.store("global", r.sums.flag_at(key_head, anchor), 1, when=adds & (ptx.lane() & (r.lanes - 1) == 0))


@cute.kernel
def _fix_dk(repair: Repair) -> None:
    ptx.admit_successor(repair.sums.chains)
    ptx.await_predecessor(repair.sums.chains)
    if ptx.block() < repair.judge.blocks:
        repair.judge.judge(ptx.block())
    else:
        _fix_keys(repair)


@cute.jit
def _fix_keys(r: Repair) -> None:
    """A warp looks at the flags of 32 keys, of which few are set as a rule."""
    head, tile = reversed_block(r.sums.key_heads)
    key, code = tile * THREADS + ptx.thread(), "ld.global.b32 %0, [%1];"
    flag = ptx.asm(code, r.sums.flag_at(head, key), returns=[Int32], when=key < r.sums.keys)
    flags = cute.arch.vote_ballot_sync(flag != 0)
    for place in cutlass.range(ptx.divide(ptx.lane(), r.lanes), 32, 32 // r.lanes, unroll=1):
        if (flags >> place) & 1 != 0:
            _add_patch(r, key - ptx.lane() + place, head)


def _add_patch(r: Repair, key: Int32, head: Int32) -> None:
    sequence, features = ptx.divide(key, r.lengths[1]), r.features()
    before = [r.dk.load_words(key, head, feature, Boolean(True), sequence) for feature in features]
    for feature, words in zip(features, before, strict=True):
        patch = load_eight(r.sums.patch_at(head, key, feature))
        dk = [x + y for x, y in zip(r.dk.unpack(words), patch, strict=True)]
        r.dk.store(key, head, feature, dk, Boolean(True), sequence)
