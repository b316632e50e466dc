"""The compiled function of sparse MLA over FP8 caches, in either family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.runtime import make_fake_stream

from keen_attn.kernels.device.tensors import ELEMENT_TYPES, fake_tensor, integers
from keen_attn.kernels.sparse.paged.caches import Cache, Caches, TwoLists
from keen_attn.kernels.sparse.passes import Launch, Passes
from keen_attn.kernels.sparse.selection import Selection
from keen_attn.kernels.specs.dsa_paged import CacheNumbers, PagedSparseSpec
from keen_attn.kernels.specs.wide import SelectionNumbers


def _sources(numbers: tuple, spec: PagedSparseSpec) -> tuple[TwoLists, Caches]:
    selection, (count, ids, row_bytes), first, extra = numbers
    fields = vars(Selection.of(selection)) | {"rows": spec.tiling.rows}
    lists = TwoLists(**fields, first_count=Int32(count), extra_ids=ids, extra_row_bytes=row_bytes)
    return lists, Caches(Cache.of(first), Cache.of(extra), Int32(count), ELEMENT_TYPES[spec.dtype], spec)


@dataclass(frozen=True)
class _Call:
    passes: Passes

    @cute.jit
    def run(
        self, q: Any, out: Any, splits: Any, factors: tuple, numbers: tuple, more: tuple, stream: Any
    ) -> None:
        """`numbers` has tuples of `SelectionNumbers`, of the rest of `TwoLists`, and for each cache."""
        selection, caches = _sources(numbers, self.passes.spec)
        self.passes.attend(selection, caches, q, out, splits, factors, more, stream)


def build(spec: PagedSparseSpec, launch: Launch) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    tensors = [fake_tensor(ELEMENT_TYPES[spec.dtype]) for _ in range(3)]
    numbers = tuple(map(integers, (len(SelectionNumbers._fields), 3, *[len(CacheNumbers._fields)] * 2)))
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    call = _Call(Passes(spec, launch, headroom=int(spec.has_mantissas)))
    return call.run, (*tensors, (Float32(0), Float32(0)), numbers, integers(4), stream)
