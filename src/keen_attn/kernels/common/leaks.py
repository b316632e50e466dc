"""The last kernels of the anchored softmax backward, which put each row's *leak* right.

The leak is the sum of a row's rounded score gradients, which should be 0. It is taken out of `dq` along the
row's anchor. In a peaked row it also stands for the anchor's own gradient, so it is added to that key's `dk`,
through an fp32 *patch*. Only the patches in use are cleared, and that happens in `centres`.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from keen_attn.kernels.common import ptx
from keen_attn.kernels.common.anchored import PEAKED, Anchored
from keen_attn.kernels.common.finish import Destination, QuerySums, launch_by_rows, load_eight, row_share
from keen_attn.kernels.common.group_sums import GroupSums

_NARROW = 3.0  # the log of a normaliser below which the anchor certainly stands for the row's keys


@dataclass(frozen=True)
class LeakSums(QuerySums):
    """After the sums of `dq`: fp32 `[heads, rows]` leaks, and int32 `[key heads, keys]` flags of patches.

    All that starts as zeros. Then come fp32 `[key heads, keys, width]` patches.
    """

    keys: Int32
    key_heads: Int32
    groups: GroupSums | None  # if a sweep adds to `dq`. They lie just before it, and start as zeros too

    def leak_at(self, head: Int32, row: Int32 | int) -> Int64:
        return self.address + super().size + (ptx.wide(head, self.rows) + row) * 4

    def flag_at(self, head: Int32, key: Int32 | int) -> Int64:
        return self.leak_at(self.heads, 0) + (ptx.wide(head, self.keys) + key) * 4

    @property
    def size(self) -> Int64:
        return (self.flag_at(self.key_heads, 0) - self.address + 15) & -16

    @property
    def first_zero(self) -> Int64:
        """From here to the patches, all must be cleared. A sweep by queries overwrites `dq` and the leaks."""
        return self.flag_at(Int32(0), 0) & -16 if self.groups is None else self.groups.dk.address

    def patch_at(self, head: Int32, key: Int32, feature: Int32) -> Int64:
        return self.address + self.size + ((ptx.wide(head, self.keys) + key) * self.width + feature) * 4

    def key_head(self, head: Int32) -> Int32:
        return ptx.divide(head, ptx.divide(self.heads, self.key_heads))

    def store(self, place: Any, dq: cute.Tensor, first_feature: int = 0) -> None:
        """With `store_leaks`, a sweep by queries leaves what a sweep by keys would have added up."""
        for half, (head, row, exists) in enumerate(place.queries()):
            for i in range(half * 2, cute.size(dq), 4):
                address = self.feature_at(head, row, Int32(first_feature + i // 4 * 8))
                ptx.store("global", address + (ptx.lane() & 3) * 8, dq[i], dq[i + 1], when=exists)

    def store_leaks(self, place: Any, leaks: list[Float32]) -> None:
        for leak, (head, row, exists) in zip(leaks, place.queries(), strict=True):
            ptx.store("global", self.leak_at(head, row), leak, when=exists & (ptx.lane() & 3 == 0))


@dataclass(frozen=True)
class Repair:
    softmax: Anchored
    sums: LeakSums
    lengths: tuple[Int32, Int32]  # of `q` and `k`, in their second dimension
    q: Destination
    k: Destination
    dq: Destination
    dk: Destination

    @property
    def span(self) -> int:
        """A row of `dq` stays within one warp, whose threads take eight features of each span."""
        return min(self.sums.width, 256)

    def run(self, stream: Any) -> None:
        sums = self.sums
        launch_by_rows(_fix_dq(self), sums.rows, sums.heads, self.span, stream)
        launch_by_rows(_fix_dk(self), sums.keys, sums.key_heads, sums.width, stream)


def _read(
    x: Destination, row: Int32, head: Int32, feature: Int32, length: Int32, when: Boolean
) -> list[Float32]:
    """Eight features, or zeros."""
    address = x.at(row, head, feature, ptx.divide(row, length))
    code = "ld.global.v4.b32 { %0, %1, %2, %3 }, [%4];"
    words = ptx.asm(code, address, returns=[Int32] * 4, when=when & (feature < x.width))
    return [value for word in words for value in ptx.unpack(x.dtype, word)]


@cute.kernel
def _fix_dq(repair: Repair) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    _fix_queries(repair)


def _fix_queries(r: Repair) -> None:
    sums, scale = r.sums, r.softmax.score_scale
    head, owns, first = row_share(sums.heads, r.span)
    features = [first + further for further in range(0, sums.width, r.span)]
    key_head, rows = sums.key_head(head), [ptx.least(own, sums.rows - 1) for own in owns]
    anchors, log_totals = zip(*(r.softmax.load_anchor(head, row) for row in rows), strict=True)
    leaks = [ptx.load("global", sums.leak_at(head, row), 1, Float32) for row in rows]
    totals = [[x for feature in features for x in sums.load(head, row, feature)] for row in rows]
    keys = [
        [x for feature in features for x in _read(r.k, anchor, key_head, feature, r.lengths[1], anchor >= 0)]
        for anchor in anchors
    ]

    peaked = []
    for i, own in enumerate(owns):
        applies = (log_totals[i] < _NARROW) | _helps(r, totals[i], keys[i], leaks[i])
        leak = ptx.select(applies, leaks[i], 0.0, Float32)
        dq = [(total - leak * key) * scale for total, key in zip(totals[i], keys[i], strict=True)]
        for j, feature in enumerate(features):
            r.dq.store(own, head, feature, dq[j * 8 :], own < sums.rows, ptx.divide(own, r.lengths[0]))
        peaked.append(ptx.select((own < sums.rows) & (log_totals[i] < PEAKED), anchors[i], -1))
    for feature in features:
        _patch_if_peaked(r, head, feature, rows, peaked, leaks)


def _helps(r: Repair, total: list[Float32], key: list[Float32], leak: Float32) -> Boolean:
    """In a diffuse row, whether the correction exceeds rounding noise, and does not inflate `dq`."""
    unit = ptx.real("rcp.approx.ftz", leak)  # which keeps the squares in range
    before = [x * unit for x in total]
    norms = [
        sum(x * x for x in vector)
        for vector in (before, [x - y for x, y in zip(before, key, strict=True)], key)
    ]
    for step in range(int(math.log2(r.span // 8))):
        norms = [x + cute.arch.shuffle_sync_bfly(x, 1 << step) for x in norms]
    noise = 2.0**-8 if r.dq.dtype is cutlass.BFloat16 else 2.0**-11
    return (norms[2] > norms[0] * noise**2) & (norms[1] < norms[0] * 4.0)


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
            code = "red.global.add.v4.f32 [%0], { %1, %2, %3, %4 };"
            ptx.asm(code, address + first * 4, *pending[first : first + 4], when=ends)
        ptx.store("global", r.sums.flag_at(key_head, anchor), 1, when=ends & (feature == 0))
        pending = [ptx.select((anchor >= 0) & ~ends, x, 0.0, Float32) for x in pending]


@cute.kernel
def _fix_dk(repair: Repair) -> None:
    cute.arch.griddepcontrol_wait()
    _fix_keys(repair)


def _fix_keys(r: Repair) -> None:
    head, keys, feature = row_share(r.sums.key_heads, r.sums.width)
    code = "ld.global.b32 %0, [%1];"
    flags = [
        ptx.asm(code, r.sums.flag_at(head, key), returns=[Int32], when=key < r.sums.keys) for key in keys
    ]
    for key, flag in zip(keys, flags, strict=True):
        _add_patch_if(flag != 0, r, key, head, feature)


@cute.jit
def _add_patch_if(flagged: Boolean, r: Repair, key: Int32, head: Int32, feature: Int32) -> None:
    if flagged:
        _add_patch(r, key, head, feature)


def _add_patch(r: Repair, key: Int32, head: Int32, feature: Int32) -> None:
    before = _read(r.dk, key, head, feature, r.lengths[1], Boolean(True))
    patch = load_eight(r.sums.patch_at(head, key, feature))
    dk = [x + y * r.softmax.score_scale for x, y in zip(before, patch, strict=True)]
    r.dk.store(key, head, feature, dk, Boolean(True), ptx.divide(key, r.lengths[1]))
