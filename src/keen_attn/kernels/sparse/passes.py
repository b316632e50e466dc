"""The compiled functions of sparse MLA, in either family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from keen_attn.kernels.attention.stages.deltas import Deltas
from keen_attn.kernels.attention.weights.forward import lift_of
from keen_attn.kernels.attention.weights.rests import Rests
from keen_attn.kernels.attention.weights.row_stats import RowStats
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.attention.weights.terms import Extras
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import ELEMENT_TYPES, GlobalTensor, fake_tensor, integers
from keen_attn.kernels.sparse.gain import Gains
from keen_attn.kernels.sparse.gradients import Backward
from keen_attn.kernels.sparse.key_sums import KeySums
from keen_attn.kernels.sparse.merge import merge
from keen_attn.kernels.sparse.selection import Selection
from keen_attn.kernels.sparse.softmax import Attending, Normalisers, SparseCall
from keen_attn.kernels.specs.wide import ROWS, VALUE_DIM, SelectionNumbers, SparseSpec, WarpSparseSpec

Launch = Callable[[SparseCall, Any], None]  # of the sweep, on a stream


@dataclass(frozen=True)
class Passes:
    """Tensors are `[rows, heads, width]`. `factors` start with `scale * log2(e)` and `scale`, both above 0.

    What a forward saves has, for each row and head, 16 bytes for the `stats`. Then come any rests.
    """

    spec: Any
    launch: Launch
    headroom: int = 0  # how often a forward's weights may be doubled once they are rounded

    @cute.jit
    def forward(
        self, q: Any, kv: Any, out: Any, splits: Any, factors: tuple, numbers: tuple, more: tuple, stream: Any
    ) -> None:
        self.attend(Selection.of(numbers), GlobalTensor.of(kv), q, out, splits, factors, more, stream)

    @cute.jit
    def attend(
        self,
        selection: Selection,
        kv: Any,
        q: Any,
        out: Any,
        splits: Any,
        factors: tuple,
        more: tuple,
        stream: Any,
    ) -> None:
        """`more` has the addresses of `lse`, the sinks, and what is saved of `out` and of `splits`.

        Unsplit, those two are the same.
        """
        lse, sinks, saved, split_saved = more
        own_lse, own_sinks = [ptx.select(selection.splits > 1, 0, address, Int64) for address in (lse, sinks)]
        given = self.attending(splits, factors, own_lse, own_sinks, split_saved)
        self.launch(SparseCall(selection, kv, (GlobalTensor.of(q),), given, None, self.spec), stream)
        if selection.splits > 1:
            merge(given, self.attending(out, factors, lse, sinks, saved), selection, stream)

    def attending(self, out: Any, factors: tuple, lse: Int64, sinks: Int64, saved: Int64) -> Attending:
        softmax = _softmax(out, factors, saved, Int64(0), max(lift_of(out.element_type) - self.headroom, 0))
        normalisers = Normalisers(softmax, lse, sinks, Int32(out.shape[1]))
        return Attending(GlobalTensor.of(out), normalisers, _rests(out, saved) if self.spec.saves else None)

    @cute.jit
    def backward(
        self,
        q: Any,
        kv: Any,
        dout: Any,
        out: Any,
        dq: Any,
        factors: tuple,
        numbers: tuple,
        more: tuple,
        stream: Any,
    ) -> None:
        """The last factor is the lift.

        `more` has the addresses of what was saved, scratch for the deltas, the gradient of `lse`, the sinks,
        the pulls, the gains with room for `Deltas.squares`, the keys' lengths and `KeySums`.
        """
        spec, selection = self.spec, Selection.of(numbers)
        saved, deltas, dlse, sinks, pulls, gains, lengths, sums, per_unit = more
        softmax = _softmax(out, factors, saved, deltas, 0)
        rows = GlobalTensor.of(q), GlobalTensor.of(dout)
        squares = (
            gains + ptx.wide(selection.queries, 4) if cutlass.const_expr(spec.dtype == "float16") else None
        )
        sizes = selection.queries, selection.heads
        fields = softmax, rows[1], GlobalTensor.of(out), *sizes, _rests(out, saved), None, VALUE_DIM
        fewest, most = spec.tiling(1), spec.tiling(ROWS)
        if cutlass.const_expr(spec.family == "sm90"):
            Deltas(*fields, 1, False, squares).find(stream)
        elif selection.heads <= fewest.rows:
            Deltas(*fields, fewest.score_parts, True, squares).find(stream)
        else:
            Deltas(*fields, most.score_parts, True, squares).find(stream)
        normalisers = Normalisers(softmax, dlse, sinks, selection.heads)
        given = Backward(normalisers, GlobalTensor.of(out), GlobalTensor.of(dq), pulls, factors[2], gains)
        if cutlass.const_expr(spec.dtype == "float16"):
            Gains(given, selection, squares, lengths).find(stream)
        key_sums = KeySums(sums, per_unit, spec.width, spec.exact, spec.vector_adds, spec.family)
        self.launch(SparseCall(selection, GlobalTensor.of(kv), rows, given, key_sums, spec), stream)


def _softmax(out: Any, factors: tuple, saved: Int64, deltas: Int64, lift: int) -> Softmax:
    stats, delta_stats = (RowStats(address, Int32(out.shape[0])) for address in (saved, deltas))
    return Softmax(factors[0], 1.0 / factors[0], factors[1], stats, delta_stats, Int64(0), lift, Extras())


def _rests(out: Any, saved: Int64) -> Rests:
    rows, heads = Int32(out.shape[0]), Int32(out.shape[1])
    return Rests.of(saved + ptx.wide(rows, heads) * 16, heads, VALUE_DIM, out.element_type)


def build(spec: SparseSpec | WarpSparseSpec, launch: Launch) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    tensors, factors = (
        [fake_tensor(ELEMENT_TYPES[spec.dtype]) for _ in range(5)],
        tuple(Float32(0) for _ in range(3)),
    )
    numbers, stream = integers(len(SelectionNumbers._fields)), make_fake_stream(use_tvm_ffi_env_stream=True)
    if spec.backward:
        return Passes(spec, launch).backward, (*tensors, factors, numbers, integers(9), stream)
    return Passes(spec, launch).forward, (*tensors[:4], factors[:2], numbers, integers(4), stream)
