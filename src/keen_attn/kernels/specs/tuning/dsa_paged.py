"""The tiles of DSA's kernels over FP8 caches, and of dense MLA's. Only Hopper's were timed."""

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
        spec = PagedSparseSpec(dtype, width, tiling, converts, half_band=heads <= 8)
        return _with_codes(spec, LIMITS[arch].shared_bytes) if spec.keeps_codes else spec
    # With mantissas the accumulating warpgroups hold their weights. Without, a key has two addresses.
    registers = (40, 136, 168, 168) if width > VALUE_DIM else (48, 144, 160, 160)
    # Staged keys take the room of the third stage of tiles, which a `lead` needs.
    sweep = replace(sm90_wide.sparse_forward(width), registers=registers, kept_stages=2, lead=0)
    return PagedSparseSpec(dtype, width, SparseTiling(ROWS, sweep.tile_columns), converts, sweep)


def dense(dtype: Any, width: int, heads: int, arch: str) -> DenseMlaSpec:
    if arch == HOPPER and heads > _FEW_HEADS:
        sweep = sm90_wide.sparse_forward(width)
        return DenseMlaSpec(dtype, width, SparseTiling(ROWS, sweep.tile_columns), True, sweep)
    tiling = _warp_tiling(heads, LIMITS[arch].shared_bytes)
    if tiling.residents > 2:  # fewer blocks with larger rings leave fewer pieces to merge
        columns, stages = (32, 2) if arch == HOPPER else (tiling.columns, tiling.stages + 1)
        tiling = replace(tiling, columns=columns, stages=stages, residents=2)
    return DenseMlaSpec(dtype, width, tiling, _converts(arch))


def _warp_tiling(heads: int, shared_bytes: int) -> SparseTiling:
    """A block has a crew of four for each 16 heads, and eight threads for each key of a step."""
    if heads > _FEW_HEADS:
        return SparseTiling(32, 32, stages=3 if shared_bytes >= _ROOMY else 2, crew=4)
    stages, residents = 3 if shared_bytes > _ROOMY else 2, 3 if shared_bytes >= _ROOMY else 2
    return SparseTiling(16, 16, stages, crew=4, residents=residents)


def _with_codes(spec: PagedSparseSpec, shared_bytes: int) -> PagedSparseSpec:
    """Eight heads have the registers for four blocks, whose copies are faster if L1 keeps some room."""
    if shared_bytes <= _ROOMY:
        columns = 32 if shared_bytes == _ROOMY else 16
        return replace(spec, tiling=SparseTiling(16, columns, 3, crew=4, residents=2))
    if spec.half_band:
        return replace(spec, tiling=SparseTiling(16, 16, 3, crew=4, residents=4), carveout=70)
    return replace(spec, tiling=SparseTiling(16, 32, 4, crew=4, residents=2))


def indexer(heads: int, request_rows: int, arch: str) -> PagedIndexerSpec:
    group = next(n for n in (4, 2, 1) if request_rows % n == 0 and n * heads <= MAX_HEADS)
    stages = 4 if LIMITS[arch].shared_bytes >= _ROOMY else 2
    return PagedIndexerSpec(heads, group, stages, _converts(arch), arch == HOPPER)
