"""The tiles of sparse MLA and the indexer's loss. They follow from the budgets, and none has been timed."""

from typing import Any

from keen_attn.kernels.specs.wide import VALUE_DIM, FamilyName, SparseTiling, WarpSparseSpec
from keen_attn.runtime.targets import Limits

NAME: FamilyName = "sm80"
_ROOMY = 163 * 1024

# A crew of 4 keeps all four tensor cores of an SM busy with few heads. With 64 heads the registers allow only
# eight warps. Lower blocks are short of warps, so they take small tiles, and two share an SM.
_FORWARD = (
    SparseTiling(16, 16, crew=4, residents=2),
    SparseTiling(32, 16, crew=2, residents=2),
    SparseTiling(64, 32, crew=2),
)


def sparse(
    dtype: Any, width: int, backward: bool, exact: bool, saves: bool, limits: Limits
) -> WarpSparseSpec:
    if not backward:
        return WarpSparseSpec(dtype, width, False, _FORWARD, saves=saves)
    return WarpSparseSpec(dtype, width, True, _backward(limits), exact, limits.vector_adds and not exact)


def _backward(limits: Limits) -> tuple[SparseTiling, ...]:
    """Each block adds to all of its keys' sums, so it takes as many heads as shared memory holds."""
    heights = (16, 32, 64) if limits.shared_bytes >= _ROOMY else (16, 32)
    return tuple(SparseTiling(rows, 16, stages=1, crew=128 // rows, holds=rows < 64) for rows in heights)


def head_sums(width: int) -> SparseTiling:
    if width < VALUE_DIM:
        return SparseTiling(64, 32, stages=3, residents=4)
    return SparseTiling(64, 32, residents=2)  # a third stage would not fit in 99 KiB


INDEX_GRADIENTS = SparseTiling(64, 32, stages=3, residents=2)
