"""From each kind of spec to the function that is compiled for it. Importing this imports CuTe DSL."""

from collections.abc import Callable
from typing import Any

from keen_attn.kernels.attention.decoding import sweep as decoding
from keen_attn.kernels.attention.passes import compiled
from keen_attn.kernels.attention.sm80 import launch as sm80_attention
from keen_attn.kernels.attention.sm90 import launch as sm90_attention
from keen_attn.kernels.attention.sm100 import launch as sm100_attention
from keen_attn.kernels.indexer import ranges
from keen_attn.kernels.indexer.paged import select as paged_indexer
from keen_attn.kernels.indexer.sm80 import select as sm80_indexer
from keen_attn.kernels.indexer.sm90 import select as sm90_indexer
from keen_attn.kernels.sparse import passes as sparse
from keen_attn.kernels.sparse.dense import call as dense_mla
from keen_attn.kernels.sparse.loss import divergence, gradients, head_sums
from keen_attn.kernels.sparse.paged import call as paged_sparse
from keen_attn.kernels.sparse.sm80 import dense as sm80_dense
from keen_attn.kernels.sparse.sm80 import few_heads
from keen_attn.kernels.sparse.sm80 import launch as sm80_sparse
from keen_attn.kernels.sparse.sm80 import paged as sm80_paged
from keen_attn.kernels.sparse.sm80.gather import WarpProducts
from keen_attn.kernels.sparse.sm90 import launch as sm90_sparse
from keen_attn.kernels.sparse.sm90 import paged as sm90_paged
from keen_attn.kernels.sparse.sm90.walk_products import WarpgroupProducts
from keen_attn.kernels.sparse.warmup import compiled as warmup
from keen_attn.kernels.sparse.warmup import divergence as warmup_divergence
from keen_attn.kernels.specs.attention import AttentionSpec
from keen_attn.kernels.specs.dense_mla import DenseMlaSpec
from keen_attn.kernels.specs.dsa_paged import PagedIndexerSpec, PagedSparseSpec
from keen_attn.kernels.specs.indexer import IndexerSpec, RangesSpec, WarpIndexerSpec
from keen_attn.kernels.specs.warmup import WarmupDivergenceSpec, WarmupSpec
from keen_attn.kernels.specs.wide import (
    DivergenceSpec,
    HeadSumsSpec,
    IndexGradientsSpec,
    SparseSpec,
    WarpSparseSpec,
)

_ATTENTION: dict[str, Any] = {
    "sm80": sm80_attention,
    "sm90": sm90_attention,
    "sm100": sm100_attention,
    "decoding": decoding,
}
_PRODUCTS: dict[str, Any] = {"sm80": WarpProducts(), "sm90": WarpgroupProducts()}

# Each gives a `@cute.jit` function, and the fake arguments to trace it with.
BUILDERS: dict[type, Callable[[Any], tuple[Callable[..., Any], tuple[Any, ...]]]] = {
    AttentionSpec: lambda spec: compiled.build(spec, _ATTENTION[spec.sweeps[0].family]),
    IndexerSpec: sm90_indexer.build,
    WarpIndexerSpec: sm80_indexer.build,
    PagedIndexerSpec: paged_indexer.build,
    RangesSpec: lambda spec: ranges.build(),
    PagedSparseSpec: lambda spec: paged_sparse.build(
        spec, (sm90_paged if spec.sweep else few_heads if spec.keeps_codes else sm80_paged).launch
    ),
    DenseMlaSpec: lambda spec: dense_mla.build(spec, (sm90_sparse if spec.sweep else sm80_dense).launch),
    SparseSpec: lambda spec: sparse.build(spec, sm90_sparse.launch),
    WarpSparseSpec: lambda spec: sparse.build(spec, sm80_sparse.launch),
    HeadSumsSpec: lambda spec: head_sums.build(spec, _PRODUCTS[spec.family]),
    DivergenceSpec: lambda spec: divergence.build(),
    IndexGradientsSpec: lambda spec: gradients.build(spec, _PRODUCTS[spec.family]),
    WarmupSpec: warmup.build,
    WarmupDivergenceSpec: lambda spec: warmup_divergence.build(),
}
