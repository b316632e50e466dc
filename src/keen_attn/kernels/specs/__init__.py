"""Frozen descriptions of kernels. They hold no tensor and no length, and import no compiler."""

from keen_attn.kernels.specs.attention import AttentionSpec
from keen_attn.kernels.specs.dense_mla import DenseMlaSpec
from keen_attn.kernels.specs.dsa_paged import PagedIndexerSpec, PagedSparseSpec
from keen_attn.kernels.specs.indexer import AnyIndexerSpec, RangesSpec
from keen_attn.kernels.specs.warmup import WarmupDivergenceSpec, WarmupSpec
from keen_attn.kernels.specs.wide import (
    DivergenceSpec,
    HeadSumsSpec,
    IndexGradientsSpec,
    SparseSpec,
    WarpSparseSpec,
)

KernelSpec = (
    AttentionSpec
    | AnyIndexerSpec
    | PagedIndexerSpec
    | RangesSpec
    | PagedSparseSpec
    | DenseMlaSpec
    | SparseSpec
    | WarpSparseSpec
    | HeadSumsSpec
    | DivergenceSpec
    | IndexGradientsSpec
    | WarmupSpec
    | WarmupDivergenceSpec
)
