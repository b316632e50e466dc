"""From a value of `precompile --scores` to what it changes in a kernel."""

import pkgutil
from typing import Any

import torch

from keen_attn.kernels.specs.scoring import Changes
from keen_attn.ops.block_mask import is_block_mask
from keen_attn.ops.scoring import compose

_WORDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "softcap": {"softcap": 50.0},
    "dropout": {"dropout_p": 0.1},
    "sink": {"sink": True},
    "lse": {"return_lse": True},
}
_EXTRAS = {"dropout_p": "dropout", "sink": "sink", "return_lse": "lse"}
_KEYWORDS = {"softcap", "bias", "score_mod", "mask", *_EXTRAS}


def parse(text: str) -> Changes:
    """Words or `MODULE:NAME`s, joined by `+`. Such a name is a dict of `ka.attention`'s keywords."""
    keywords: dict[str, Any] = {}
    for part in text.split("+"):
        keywords |= _WORDS[part] if part in _WORDS else _imported(part)
    try:
        return changes_of(**keywords)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise SystemExit(f"keen-attn: --scores {text}: {error}") from None


def changes_of(
    softcap: Any = None, bias: Any = None, score_mod: Any = None, mask: Any = None, **others: Any
) -> Changes:
    """Of `ka.attention`'s keywords, whose tensors are on the CPU."""
    shape = (1, 1, 1, 1, *(bias.shape if isinstance(bias, torch.Tensor) else ()))[-4:]
    q, k = torch.empty(*shape[:3], 0), torch.empty(1, 1, shape[3], 0)
    tables, scoring = compose(q, k, shape[0], softcap, bias, score_mod, mask and mask.mask_mod)
    learned = tuple(slot for slot, table in enumerate(tables) if table is not None and table.requires_grad)
    given = {name for name, x in others.items() if isinstance(x, torch.Tensor) or x}
    return Changes(
        scoring.expression, learned, tuple(extra for name, extra in _EXTRAS.items() if name in given)
    )


def _imported(name: str) -> dict[str, Any]:
    if ":" not in name:
        raise SystemExit(f"keen-attn: --scores takes {', '.join(_WORDS)} or MODULE:NAME, got {name!r}")
    try:
        keywords = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SystemExit(f"keen-attn: --scores cannot import {name}: {error}") from None
    if not isinstance(keywords, dict) or keywords.keys() - _KEYWORDS:
        raise SystemExit(f"keen-attn: {name} must be a dict with keys among {', '.join(sorted(_KEYWORDS))}")
    if "mask" in keywords and not is_block_mask(keywords["mask"]):
        raise SystemExit(f"keen-attn: the mask in {name} must be a BlockMask; --masks names the other kinds")
    return keywords
