"""The warm-up loss, a slab at a time: a block for each query.

A query's norm and loss are those of the slabs so far. When a slab raises the norm, it adds the rise to the
loss, times the *mass* of the earlier targets.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import integers
from keen_attn.kernels.sparse.loss.divergence import Row, launch, term
from keen_attn.kernels.sparse.warmup.slab import Slab
from keen_attn.kernels.specs.warmup import SlabNumbers


@dataclass(frozen=True)
class _Call:
    slab: Slab  # whose table has the indexer's scores
    targets: Int64  # another such table
    loss: Int64  # fp32 `[queries]`
    masses: Int64  # likewise
    factor: Float32  # from a score to an exponent of 2


def _add_slab(call: _Call, row: Row) -> None:
    slab, query = call.slab, ptx.block()
    places = [table + ptx.wide(query, 4) for table in (call.loss, call.masses)]
    loss, mass = (ptx.load("global", at, 1, Float32) for at in places)
    earlier = slab.norms.load(query, slab.indexer)

    def exponent(key: Int32) -> Float32:
        return ptx.real("mul.rn", ptx.load("global", slab.at(query, key), 1, Float32), call.factor)

    def terms(key: Int32) -> list[Float32]:
        target = ptx.load("global", slab.at(query, key) - slab.table + call.targets, 1, Float32)
        return [term(target, exponent(key) - row_max - log_total), target]

    row_max, log_total = row.norm(exponent, earlier)
    own_loss, own_mass = row.reduce(operator.add, terms, [0.0, 0.0])
    rise = ptx.select(mass == 0, 0.0, (row_max - earlier[0]) + (log_total - earlier[1]), Float32)
    slab.norms.store(query, slab.indexer, (row_max, log_total), ptx.thread() == 0)
    for at, value in zip(
        places, (loss + (own_loss + mass * rise) * math.log(2), mass + own_mass), strict=True
    ):
        ptx.store("global", at, value, when=ptx.thread() == 0)


@cute.kernel
def _diverge(call: _Call) -> None:
    start, end = call.slab.range(ptx.block())
    ptx.choose(start < end, lambda: _add_slab(call, Row(start, end)))


@cute.jit
def _run(loss: cute.Tensor, factor: Float32, numbers: tuple, addresses: tuple, stream: Any) -> None:
    """`addresses` are those of the targets and the masses. The loss is a tensor, which names the device."""
    call = _Call(Slab.of(numbers), addresses[0], Int64(loss.iterator.toint()), addresses[1], factor)
    launch(_diverge(call), call.slab.queries, stream)


def build() -> tuple[Callable[..., Any], tuple[Any, ...]]:
    loss = make_fake_tensor(Float32, (cute.sym_int(),), (1,), assumed_align=4)
    numbers, stream = integers(len(SlabNumbers._fields)), make_fake_stream(use_tvm_ffi_env_stream=True)
    return _run, (loss, Float32(0), numbers, integers(2), stream)
