"""The tiles of DSA's kernels over FP8 caches, and of dense MLA's. They follow from the budgets alone."""

from dataclasses import replace
from typing import Any

from keen_attn.kernels.specs.dense_mla import DenseMlaSpec
from keen_attn.kernels.specs.dsa_paged import PagedIndexerSpec, PagedSparseSpec
from keen_attn.kernels.specs.indexer import MAX_HEADS
from keen_attn.kernels.specs.tuning import sm90_wide
from keen_attn.kernels.specs.wide import ROWS, VALUE_DIM, SparseTiling
from keen_attn.runtime.targets import HOPPER, LIMITS

_FEW_HEADS = 16  # these are bound by memory, so Hopper too takes the warp-level kernel for them
_ROOMY = 163 * 1024


def _converts(arch: str) -> bool:
    """From Hopper on. Ada could too, but `KEEN_ATTN_ARCH` lets an Ampere GPU run its kernels."""
    return LIMITS[arch].vector_adds


def sparse(dtype: Any, width: int, heads: int, arch: str) -> PagedSparseSpec:
    converts = _converts(arch)
    if arch != HOPPER or heads <= _FEW_HEADS:
        tiling = _warp_tiling(heads, LIMITS[arch].shared_bytes)
        return PagedSparseSpec(dtype, width, tiling, converts, half_band=heads <= 8)
    sweep = sm90_wide.sparse_forward(width)
    if width > VALUE_DIM:  # the accumulating warpgroups then hold their weights
        sweep = replace(sweep, registers=(40, 136, 168, 168))
    return PagedSparseSpec(dtype, width, SparseTiling(ROWS, sweep.tile_columns), converts, sweep)


def dense(dtype: Any, width: int, heads: int, arch: str) -> DenseMlaSpec:
    if arch == HOPPER and heads > _FEW_HEADS:
        sweep = sm90_wide.sparse_forward(width)
        return DenseMlaSpec(dtype, width, SparseTiling(ROWS, sweep.tile_columns), sweep)
    tiling = _warp_tiling(heads, LIMITS[arch].shared_bytes)
    if tiling.residents > 2:  # fewer blocks with deeper rings leave fewer pieces to merge
        tiling = replace(tiling, stages=tiling.stages + 1, residents=2)
    return DenseMlaSpec(dtype, width, tiling)


def _warp_tiling(heads: int, shared_bytes: int) -> SparseTiling:
    """A block has a crew of four for each 16 heads, and eight threads for each key of a step."""
    if heads > _FEW_HEADS:
        return SparseTiling(32, 32, stages=3 if shared_bytes >= _ROOMY else 2, crew=4)
    stages, residents = 3 if shared_bytes > _ROOMY else 2, 3 if shared_bytes >= _ROOMY else 2
    return SparseTiling(16, 16, stages, crew=4, residents=residents)


def indexer(heads: int, request_rows: int, arch: str) -> PagedIndexerSpec:
    group = next(n for n in (4, 2, 1) if request_rows % n == 0 and n * heads <= MAX_HEADS)
    stages = 4 if LIMITS[arch].shared_bytes >= _ROOMY else 2
    return PagedIndexerSpec(heads, group, stages, _converts(arch), arch == HOPPER)
