"""The indexer's loss, from each id's target and score: a block for each query."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from keen_attn.kernels.attention.weights.softmax import NO_MAX
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import integers
from keen_attn.kernels.sparse.selection import Selection
from keen_attn.kernels.specs.wide import SelectionNumbers

_WARPS = 8
_THREADS = _WARPS * 32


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
        term = target * (ptx.select(target == 0, 0.0, ptx.real("lg2.approx", target), Float32) - log_prob)
        return ptx.select(counts, term, 0.0, Float32)


def _across_block(combine: Callable[[Any, Any], Any], x: Float32, use: int) -> Float32:
    for distance in (1, 2, 4, 8, 16):
        x = combine(x, cute.arch.shuffle_sync_bfly(x, distance))
    places = ptx.shared_base() + use * _WARPS * 4
    ptx.store("shared", places + (ptx.thread() >> 5) * 4, x, when=ptx.lane() == 0)
    cute.arch.sync_threads()
    return functools.reduce(combine, [ptx.load("shared", places + i * 4, 1, Float32) for i in range(_WARPS)])


@cute.kernel
def _diverge(call: _Call) -> None:
    row_max, total, loss = Float32(NO_MAX), Float32(0.0), Float32(0.0)
    for index in cutlass.range(ptx.thread(), call.selection.count, _THREADS, unroll=4):
        row_max = ptx.larger(row_max, call.exponent(index)[1])
    row_max = _across_block(ptx.larger, row_max, 0)
    for index in cutlass.range(ptx.thread(), call.selection.count, _THREADS, unroll=4):
        total += ptx.real("ex2.approx", call.exponent(index)[1] - row_max)
    log_total = ptx.real("lg2.approx", _across_block(operator.add, total, 1))
    for index in cutlass.range(ptx.thread(), call.selection.count, _THREADS, unroll=1):
        loss += call.settle(index, row_max, log_total)
    loss = _across_block(operator.add, loss, 2) * math.log(2)
    ptx.store("global", call.loss + ptx.wide(ptx.block(), 4), loss, when=ptx.thread() == 0)


@cute.jit
def _run(loss: cute.Tensor, factor: Float32, numbers: tuple, addresses: tuple, stream: Any) -> None:
    """`addresses` are those of the targets and the scores. The loss is a tensor, which names the device."""
    selection = Selection.of(numbers)
    call = _Call(selection, addresses[0], addresses[1], Int64(loss.iterator.toint()), factor)
    _diverge(call).launch(
        grid=[selection.queries, 1, 1], block=[_THREADS, 1, 1], smem=3 * _WARPS * 4, stream=stream
    )


def build() -> tuple[Callable[..., Any], tuple[Any, ...]]:
    loss = make_fake_tensor(Float32, (cute.sym_int(),), (1,), assumed_align=4)
    numbers, stream = integers(len(SelectionNumbers._fields)), make_fake_stream(use_tvm_ffi_env_stream=True)
    return _run, (loss, Float32(0), numbers, integers(2), stream)
