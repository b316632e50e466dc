"""The compiled function of each pass, which launches all its kernels. The weighting's module chooses those.

Tensors are `[rows, heads, width]`. A padded variant takes `[batch, heads, rows, width]`, or with offsets
`[1, rows, heads, width]`. A cache is `[pages, 2, page_size, heads, width]`, or with a block table
`k` and `v` are `[pages, page_size, heads, width]`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream

from keen_attn.expressions import parse
from keen_attn.kernels.attention.call import Call
from keen_attn.kernels.attention.passes import hstu, softmax
from keen_attn.kernels.attention.passes.family import Launches
from keen_attn.kernels.attention.scoring.bias_sums import BiasSums
from keen_attn.kernels.attention.scoring.operations import held_as
from keen_attn.kernels.attention.stages import bias_gradient
from keen_attn.kernels.attention.stages.normalisers import Lse
from keen_attn.kernels.attention.stages.splits import SplitSums
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import ELEMENT_TYPES, GlobalTensor, fake_tensor, integers
from keen_attn.kernels.specs.attention import Addresses, AttentionSpec, Numbers, Tiling
from keen_attn.kernels.specs.scoring import address_names, bias_slot, number_count, numbered

_WEIGHTINGS: dict[str, Any] = {"silu": hstu, "softmax": softmax}
_NUMBERS, _ADDRESSES = len(Numbers._fields), len(Addresses._fields)


def build(spec: AttentionSpec, family: Launches) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    def fake(name: str) -> cute.Tensor:
        cached = spec.tabled and name in ("k", "v")
        dtype = "float16" if cached and spec.quantised else spec.dtypes[name in ("v", "out")]
        return fake_tensor(ELEMENT_TYPES[dtype], 5 if name == "kv_cache" else 3 + (spec.padded or cached))

    tensors = (fake(name) if name else None for name in spec.operands)
    reals = [held_as(node.dtype)(0) for node in numbered(parse(spec.expression), "real")]
    reals += [Float32(0)] * ("scales" in spec.extras)
    numbers = integers(_NUMBERS + number_count(spec.changes))
    others = (
        (Float32(0), Float32(0), *reals),
        numbers,
        integers(_ADDRESSES + len(address_names(spec.changes))),
    )
    return _Pass(spec, family).run, (*tensors, *others, make_fake_stream(use_tvm_ffi_env_stream=True))


@dataclass(frozen=True)
class _Pass:
    spec: AttentionSpec
    family: Launches

    @cute.jit
    def run(
        self,
        q: Any,
        k: Any,
        v: Any,
        kv_cache: Any,
        out: Any,
        dout: Any,
        dq: Any,
        dk: Any,
        dv: Any,
        factors: tuple,
        numbers: tuple,
        addresses: tuple,
        stream: Any,
    ) -> None:
        tensors = q, k, v, kv_cache, out, dout, dq, dk, dv
        self.launch(tensors, factors, numbers, addresses, stream)

    def launch(self, tensors: Any, factors: tuple, numbers: tuple, addresses: tuple, stream: Any) -> None:
        n, at = Numbers(*numbers[:_NUMBERS]), Addresses(*addresses[:_ADDRESSES])
        further = numbers[_NUMBERS:], addresses[_ADDRESSES:]
        if self.spec.padded:
            tensors = (_rows_first(x, at.cu_seqlens_q != 0) for x in tensors)
        q, k, v, cache, out, dout, *gradients = tensors
        columns = (k, v) if cache is None else tuple(cache[None, i, None, None, None] for i in range(2))
        call = Call(n, at, factors, further, q, columns[0], (), None, self.spec)
        if self.spec.backward:
            differentiate = partial(_WEIGHTINGS[self.spec.weighting].differentiate, self.family)
            learns, sweep = bias_slot(self.spec.expression) in self.spec.learned, self.spec.sweeps[0]
            if learns:
                bias_gradient.clear(BiasSums.of(call.scoring.program, sweep), call.plan(sweep), stream)
            call.choose(differentiate, (((q, dout), columns), out, tuple(gradients), stream))
            if learns:
                bias_gradient.finish(BiasSums.of(call.scoring.program, sweep), stream)
        else:
            call.choose(
                partial(_attend, self.family), (((q,), columns, (k, v) * self.spec.beside), out, stream)
            )


def _attend(
    family: Launches, call: Call, sweeps: tuple[Tiling], operands: Any, out: Any, stream: Any
) -> None:
    spec = call.spec
    weighting, saved = _WEIGHTINGS[spec.weighting].forward(call, operands[1][1])
    plan, sums = call.plan(sweeps[0], may_split=call.n.sums >= 0 if spec.may_split else None), None
    if spec.may_split:
        sums = SplitSums(call.sums, plan.heads, plan.sweep.split_rows, spec.value_dim, spec.softmax)
    family.attend(call.writing((out, *saved)), plan, weighting, operands, out, sums, stream)
    if sums is not None and not spec.decodes:
        sums.merge(
            plan, GlobalTensor.of(out), weighting.factor if spec.softmax else weighting.value_scale, stream
        )
    if "lse" in spec.extras:
        length = ptx.select(call.at.cu_seqlens_q != 0, 1, call.lengths[0])
        Lse(weighting, call.scoring.at["lse"], plan.problem.heads, length).write(stream)


def _rows_first(x: cute.Tensor | None, packed: Any) -> Any:
    """A padded tensor as `[batch, rows, heads, width]`, with the leading stride of `Problem.padded`."""
    if x is None or cute.rank(x) != 4:
        return x
    rows, heads = (ptx.select(packed, x.shape[i], x.shape[3 - i]) for i in (1, 2))
    row, head = (ptx.select(packed, x.stride[i], x.stride[3 - i], Int64) for i in (1, 2))
    skew = ptx.select(Int32(x.shape[0]) == 1, 0, x.stride[0] - ptx.wide(rows, row), Int64)
    layout = cute.make_layout((x.shape[0], rows, heads, x.shape[3]), stride=(skew, row, head, 1))
    return cute.make_tensor(x.iterator, layout)
