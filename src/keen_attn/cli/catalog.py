"""Which kernels each operator has. No other part of the command knows a launcher."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import torch

from keen_attn.cli import scores
from keen_attn.expressions import parse
from keen_attn.kernels.launch import (
    dense_mla,
    hstu,
    indexer,
    indexer_loss,
    indexer_paged,
    paged,
    softmax,
    sparse,
    sparse_paged,
    warmup_loss,
)
from keen_attn.kernels.launch.attention import make_spec
from keen_attn.kernels.launch.families import family_of
from keen_attn.kernels.specs import KernelSpec
from keen_attn.kernels.specs.indexer import HEAD_DIM, RangesSpec
from keen_attn.kernels.specs.scoring import Changes
from keen_attn.kernels.specs.warmup import Job, WarmupDivergenceSpec
from keen_attn.kernels.specs.wide import INDEX_DIM, VALUE_DIM, DivergenceSpec

_BOTH = False, True


class Sizes(NamedTuple):
    """One choice of `precompile`'s options. The defaults are those that `info`, `check` and `bench` use."""

    dtype: torch.dtype = torch.bfloat16
    head_dims: tuple[int, int] = (
        128,
        128,
    )  # D and Dv of HSTU and softmax attention, and D of the warm-up loss
    mask: Any = "band"
    page_size: int = 32
    index_heads: int = 32
    latent_dim: int = 576  # D of sparse MLA
    changes: Changes = Changes()  # of the scores


class Kernels(NamedTuple):
    """Both functions take a target first."""

    unsupported: Callable[[str, Sizes], list[str]]
    specs: Callable[[str, Sizes], list[KernelSpec]]  # of every pass, for sizes that are supported


def _hstu_unsupported(target: str, v: Sizes) -> list[str]:
    lacking = ["boolean mask"] * (v.mask == "boolean") + ["BlockMask"] * _has_blocks(v) + [*v.changes.extras]
    return hstu.unsupported(target, v.dtype, *v.head_dims, v.changes) + [
        f"HSTU attention takes no {x}" for x in lacking
    ]


def _has_blocks(v: Sizes) -> bool:
    return bool(parse(v.changes.expression).find("seen"))


def _paged_unsupported(target: str, v: Sizes) -> list[str]:
    rules = {
        "pages need Dv equal to D": v.head_dims[0] == v.head_dims[1],
        "pages need 16 keys or more": v.page_size >= 16,
        "paged HSTU has no modified scores": not any(v.changes),
    }
    return _hstu_unsupported(target, v) + [rule for rule, holds in rules.items() if not holds]


def _hstu(arch: str, v: Sizes) -> list[KernelSpec]:
    return [
        make_spec(hstu.variant_of(v.dtype, *v.head_dims, v.mask, back, changes=v.changes), arch)
        for back in _BOTH
    ]


def _paged(arch: str, v: Sizes) -> list[KernelSpec]:
    besides = _BOTH if v.mask == "targets" else (False,)
    return [
        make_spec(hstu.variant_of(v.dtype, *v.head_dims, v.mask, False, v.page_size, x), arch)
        for x in besides
    ]


def _softmax_unsupported(target: str, v: Sizes) -> list[str]:
    return softmax.unsupported(target, v.dtype, *v.head_dims, v.changes)


def _softmax(arch: str, v: Sizes) -> list[KernelSpec]:
    changes, mask = v.changes, "blocks" if _has_blocks(v) else v.mask
    if "lse" in changes.extras:  # a sink is then applied outside the kernels
        changes = changes._replace(extras=tuple(x for x in changes.extras if x != "sink"))
    plain = [softmax.variant_of(v.dtype, *v.head_dims, mask, back, changes=changes) for back in _BOTH]
    anchors = (
        family_of(arch).anchors
        and softmax.stats_width(*v.head_dims, False) > 2
        and softmax.may_anchor(plain[1], arch)
    )
    specs = [make_spec(dataclasses.replace(x, anchored=y), arch) for y in _BOTH[: 1 + anchors] for x in plain]
    if softmax.may_decode(plain[0]):
        specs.append(make_spec(dataclasses.replace(plain[0], decodes=True), softmax.warp_level(arch)))
    return [*specs]


def _with_scores(v: Sizes) -> Sizes:
    """Those of `check`'s problem."""
    bias = torch.zeros(1, 2, 2, 2, dtype=v.dtype, requires_grad=True)
    return v._replace(changes=scores.changes_of(softcap=1.0, bias=bias, sink=True))


def _dtypes(v: Sizes) -> tuple[torch.dtype, torch.dtype]:
    """Of paged queries and their cache."""
    return torch.bfloat16 if v.dtype.itemsize == 1 else v.dtype, v.dtype


def _softmax_paged_unsupported(target: str, v: Sizes) -> list[str]:
    lacks = v.mask != "band" or _has_blocks(v) or "dropout" in v.changes.extras
    reasons = paged.unsupported(target, *_dtypes(v), *v.head_dims, v.changes.expression)
    return reasons + ["paged softmax attention has no dropout, and no mask but a band"] * lacks


def _softmax_paged(arch: str, v: Sizes) -> list[KernelSpec]:
    changes = v.changes._replace(extras=v.changes.extras + ("scales",) * (v.dtype.itemsize == 1))
    decoding, prefill = paged.variants_of(arch, *_dtypes(v), v.head_dims, v.page_size, changes)
    specs: list[KernelSpec] = [make_spec(decoding, softmax.warp_level(arch))]
    return specs if prefill is None else [*specs, make_spec(prefill, paged.prefill_arch(arch, v.page_size))]


def _dense_mla(arch: str, v: Sizes) -> list[KernelSpec]:
    """For any number of heads."""
    return [dense_mla.make_spec(arch, v.dtype, v.latent_dim, heads) for heads in (16, 64)]


def _indexer(arch: str, v: Sizes) -> list[KernelSpec]:
    scalings = _BOTH if v.dtype == torch.float8_e4m3fn else (False,)
    return [*(indexer.make_spec(arch, v.dtype, v.index_heads, scaled) for scaled in scalings), RangesSpec()]


def _sparse(arch: str, v: Sizes) -> list[KernelSpec]:
    backwards = (sparse.make_spec(v.dtype, v.latent_dim, True, exact, arch=arch) for exact in _BOTH)
    return [*(sparse.make_spec(v.dtype, v.latent_dim, saves=saves, arch=arch) for saves in _BOTH), *backwards]


def _indexer_paged(arch: str, v: Sizes) -> list[KernelSpec]:
    """For any number of queries in a request."""
    return [*dict.fromkeys(indexer_paged.make_spec(arch, v.index_heads, rows) for rows in (1, 2, 4))]


def _sparse_unsupported(target: str, v: Sizes) -> list[str]:
    return sparse.unsupported(target, v.dtype, v.latent_dim, VALUE_DIM)


def _sparse_paged(arch: str, v: Sizes) -> list[KernelSpec]:
    """For any number of heads."""
    return [sparse_paged.make_spec(arch, v.dtype, v.latent_dim, heads) for heads in (8, 16, 64)]


def _loss(arch: str, v: Sizes) -> list[KernelSpec]:
    sums = (indexer_loss.head_sums_spec(v.dtype, width, arch=arch) for width in (v.latent_dim, INDEX_DIM))
    return [
        *sums,
        DivergenceSpec(),
        *(indexer_loss.gradients_spec(v.dtype, exact, arch=arch) for exact in _BOTH),
    ]


def _warmup(arch: str, v: Sizes) -> list[KernelSpec]:
    walks = (warmup_loss.make_spec(job, v.dtype, v.head_dims[0], arch=arch) for job in get_args(Job))
    return [*walks, WarmupDivergenceSpec(), RangesSpec()]


KERNELS = {
    "hstu": Kernels(_hstu_unsupported, _hstu),
    "hstu-paged": Kernels(_paged_unsupported, _paged),
    "softmax": Kernels(_softmax_unsupported, _softmax),
    "softmax-scores": Kernels(_softmax_unsupported, lambda arch, v: _softmax(arch, _with_scores(v))),
    "softmax-paged": Kernels(_softmax_paged_unsupported, _softmax_paged),
    "dense-mla": Kernels(_sparse_unsupported, _dense_mla),
    "indexer": Kernels(
        lambda target, v: indexer.unsupported(target, v.dtype, HEAD_DIM, v.index_heads, 1), _indexer
    ),
    "indexer-paged": Kernels(
        lambda target, v: indexer.unsupported(target, torch.float8_e4m3fn, HEAD_DIM, v.index_heads, 1),
        _indexer_paged,
    ),
    "sparse-mla": Kernels(_sparse_unsupported, _sparse),
    "sparse-paged": Kernels(_sparse_unsupported, _sparse_paged),
    "indexer-loss": Kernels(
        lambda target, v: indexer_loss.unsupported(target, v.dtype, INDEX_DIM, v.latent_dim), _loss
    ),
    "warmup-loss": Kernels(
        lambda target, v: warmup_loss.unsupported(target, v.dtype, INDEX_DIM, v.head_dims[0]), _warmup
    ),
}
