"""The shapes and the inputs that the indexer is timed on."""

from collections.abc import Callable

import torch
from torch import Tensor

import keen_attn as ka

DEVICE, BACKEND = "cuda", "cute"

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "e4m3": torch.float8_e4m3fn}
QUERIES, HEADS, HEAD_DIM, TOPK = 32768, 32, 128, 2048
KEYS = [32768, 65536, 262144]
PATTERN_KEYS = 65536
DECODE = 16, 131072  # queries, keys

_DIGITS = 6  # in base 16, since e4m3 holds every integer up to 16

# From the ids of the keys to `spell`'s levels, base and step.
PATTERNS: dict[str, Callable[[Tensor], tuple[Tensor, float, float]]] = {
    "rising": lambda s: (s, 0.0, 1.0),
    "falling": lambda s: (s, 0.0, -1.0),
    "constant": lambda s: (0 * s, 1.0, 1.0),
    "clustered": lambda s: (_scrambled(s) % 8192, 1.0, 2.0**-23),  # only the last 13 bits differ
    "bursts": lambda s: (_scrambled(s) % 4096 + 4096 * (_scrambled(s // 1000) % 16), 0.0, 1.0),
}


def _scrambled(s: Tensor) -> Tensor:
    return (s * s % 1000003 * 48271 + s) % 1000003


def spell(q: Tensor, k: Tensor, weights: Tensor, levels: Tensor, base: float, step: float) -> None:
    """Rewrite the inputs in place, so that every query scores key `s` exactly `base + step * levels[s]`.

    Levels are integers below 2 ** 24. A key holds its level's digits and a 1, and one head reads each. The
    other heads keep their values and get no weight, so the tensor cores work as hard as on random inputs.
    """
    used, places = _DIGITS + 1, 16 ** torch.arange(_DIGITS, device=q.device)
    k[:, :_DIGITS] = (levels[:, None] // places % 16).float()
    k[:, _DIGITS] = torch.ones(len(k), device=q.device)
    q[:, :used] = torch.eye(used, q.shape[2], device=q.device)
    weights.zero_()
    weights[:, :_DIGITS], weights[:, _DIGITS] = step * places, base


class Batch:
    """One causal sequence whose last tokens are the queries. Scores are random, or one of `PATTERNS`."""

    def __init__(self, queries: int, keys: int, dtype: str, pattern: str | None = None) -> None:
        self.q, self.k = (
            torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).to(DTYPES[dtype])
            for shape in [(queries, HEADS, HEAD_DIM), (keys, HEAD_DIM)]
        )
        self.weights = torch.randn(queries, HEADS, device=DEVICE) / 64
        self.k_scale = torch.ones(keys, device=DEVICE) if dtype == "e4m3" else None
        cu_seqlens = torch.tensor([0, keys], device=DEVICE)
        self.starts, self.ends = ka.causal_ranges(cu_seqlens, queries, offset=keys - queries)
        if pattern:
            spell(self.q, self.k, self.weights, *PATTERNS[pattern](torch.arange(keys, device=DEVICE)))

    def select(self) -> Tensor:
        return ka.dsa_topk(
            self.q, self.k, self.weights, self.starts, self.ends, TOPK, k_scale=self.k_scale, backend=BACKEND
        )

    def flops(self) -> int:
        """Of the products over the pairs that are seen."""
        return 2 * HEADS * HEAD_DIM * int((self.ends - self.starts).sum())
