"""The indexer's loss, from each id's target and score: a block for each query."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from keen_attn.kernels.attention.weights.row_stats import NO_MAX
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import integers
from keen_attn.kernels.sparse.loss.norms import Norm
from keen_attn.kernels.sparse.selection import Selection
from keen_attn.kernels.specs.wide import SelectionNumbers

_WARPS = 8
_THREADS = _WARPS * 32
_MOST_TERMS = 2


@cute.jit
def _fold(combine: Constexpr[Any], terms: Constexpr[Any], totals: list, start: Int32, end: Int32) -> list:
    for index in cutlass.range(start + ptx.thread(), end, _THREADS, unroll=4):
        totals = list(map(combine, totals, terms(index)))
    return totals


@dataclass(frozen=True)
class Row:
    """The indices that a block's threads share out."""

    start: Int32
    end: Int32

    def reduce(
        self, combine: Callable[[Any, Any], Any], terms: Callable[[Int32], list[Float32]], initial: list[Any]
    ) -> list[Float32]:
        """Combine each of the terms over all indices, starting in every thread from its `initial` value."""
        places = [ptx.shared_base() + i * _WARPS * 4 for i in range(len(initial))]
        totals = _fold(combine, terms, list(map(Float32, initial)), self.start, self.end)
        cute.arch.sync_threads()
        for at, x in zip(places, totals, strict=True):
            for distance in (1, 2, 4, 8, 16):
                x = combine(x, cute.arch.shuffle_sync_bfly(x, distance))
            ptx.store("shared", at + (ptx.thread() >> 5) * 4, x, when=ptx.lane() == 0)
        cute.arch.sync_threads()
        of_warps = ([ptx.load("shared", at + i * 4, 1, Float32) for i in range(_WARPS)] for at in places)
        return [functools.reduce(combine, values) for values in of_warps]

    def norm(self, exponent: Callable[[Int32], Float32], earlier: Norm | None = None) -> Norm:
        """Of these exponents, together with any that had the `earlier` one."""
        (row_max,) = self.reduce(ptx.larger, lambda i: [exponent(i)], [earlier[0] if earlier else NO_MAX])
        (total,) = self.reduce(operator.add, lambda i: [ptx.real("ex2.approx", exponent(i) - row_max)], [0.0])
        if earlier:
            total += ptx.real("ex2.approx", earlier[0] - row_max + earlier[1])
        return row_max, ptx.real("lg2.approx", total)


def term(target: Float32, log_prob: Float32) -> Float32:
    """Of the loss, to base 2."""
    return target * (ptx.select(target == 0, 0.0, ptx.real("lg2.approx", target), Float32) - log_prob)


def launch(kernel: Any, rows: Int32, stream: Any) -> None:
    kernel.launch(grid=[rows, 1, 1], block=[_THREADS, 1, 1], smem=_MOST_TERMS * _WARPS * 4, stream=stream)


@dataclass(frozen=True)
class _Call:
    selection: Selection
    targets: Int64  # fp32 `[queries, ids]`, summed over the heads
    scores: Int64  # likewise. They are replaced by the slopes of the loss
    loss: Int64  # fp32 `[queries]`
    factor: Float32  # from a score to an exponent of 2

    def at(self, table: Int64, index: Int32) -> Int64:
        return table + (ptx.wide(ptx.block(), self.selection.count) + index) * 4

    def exponent(self, index: Int32) -> tuple[Boolean, Float32]:
        """Whether an id counts, and its exponent, which is -inf otherwise."""
        counts = self.selection.counts(self.selection.read(ptx.block(), index, Boolean(True)))
        score = ptx.load("global", self.at(self.scores, index), 1, Float32)
        return counts, ptx.select(counts, score * self.factor, -math.inf, Float32)

    def settle(self, index: Int32, row_max: Float32, log_total: Float32) -> Float32:
        """Write an id's slope, and return its term of the loss, to base 2."""
        counts, exponent = self.exponent(index)
        target = ptx.load("global", self.at(self.targets, index), 1, Float32) / Float32(self.selection.heads)
        log_prob = exponent - row_max - log_total
        slope = ptx.real("ex2.approx", log_prob) - target
        ptx.store("global", self.at(self.scores, index), ptx.select(counts, slope, 0.0, Float32))
        return ptx.select(counts, term(target, log_prob), 0.0, Float32)


@cute.kernel
def _diverge(call: _Call) -> None:
    row = Row(Int32(0), call.selection.count)
    norm = row.norm(lambda index: call.exponent(index)[1])
    loss = row.reduce(operator.add, lambda index: [call.settle(index, *norm)], [0.0])[0] * math.log(2)
    ptx.store("global", call.loss + ptx.wide(ptx.block(), 4), loss, when=ptx.thread() == 0)


@cute.jit
def _run(loss: cute.Tensor, factor: Float32, numbers: tuple, addresses: tuple, stream: Any) -> None:
    """`addresses` are those of the targets and the scores. The loss is a tensor, which names the device."""
    selection = Selection.of(numbers)
    call = _Call(selection, addresses[0], addresses[1], Int64(loss.iterator.toint()), factor)
    launch(_diverge(call), selection.queries, stream)


def build() -> tuple[Callable[..., Any], tuple[Any, ...]]:
    loss = make_fake_tensor(Float32, (cute.sym_int(),), (1,), assumed_align=4)
    numbers, stream = integers(len(SelectionNumbers._fields)), make_fake_stream(use_tvm_ffi_env_stream=True)
    return _run, (loss, Float32(0), numbers, integers(2), stream)
