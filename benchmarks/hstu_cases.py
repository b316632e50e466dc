"""The inputs of the HSTU benchmarks, and keen-attn's calls on them. All are bf16, random normal."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import keen_attn as ka
from measure import Call

DEVICE, BACKEND, HEADS = "cuda", "cute", 4


class Shape(NamedTuple):
    batch: int
    head_dim: int
    longest: int
    jagged: bool = False  # whether lengths are drawn uniformly from 1 to `longest`

    def lengths(self) -> Tensor:
        if not self.jagged:
            return torch.full((self.batch,), self.longest)
        return torch.randint(1, self.longest + 1, (self.batch,), generator=torch.Generator().manual_seed(0))


SHAPES = {
    "d64_2k": Shape(32, 64, 2048),
    "d128_4k": Shape(32, 128, 4096),
    "d256_4k": Shape(32, 256, 4096),
    "d128_jagged_2k": Shape(128, 128, 2048, jagged=True),
    "d64_jagged_256": Shape(512, 64, 256, jagged=True),
}
WINDOW = 256  # keys before a query's own
SERVING, SERVING_TARGETS, PAGE_SIZE = Shape(8, 256, 3968 + 256), 256, 32
HISTORIES = [Shape(1, 128, 65536), Shape(8, 128, 16384), Shape(64, 128, 4096), Shape(8, 256, 4096)]
SMALL = Shape(4, 128, 256)


@dataclass
class Batch:
    """Packed sequences. Queries are each sequence's last `queries` tokens, or all of them."""

    shape: Shape
    queries: int | None = None

    def __post_init__(self) -> None:
        self.lengths = self.shape.lengths()
        query_lengths = self.lengths if self.queries is None else torch.full_like(self.lengths, self.queries)
        self.cu_q = offsets(query_lengths)
        self.cu_k = self.cu_q if self.queries is None else offsets(self.lengths)
        self.q, self.dout, self.k, self.v = (
            torch.randn(int(lengths.sum()), HEADS, self.shape.head_dim, device=DEVICE, dtype=torch.bfloat16)
            for lengths in (query_lengths, query_lengths, self.lengths, self.lengths)
        )
        self.alpha = self.shape.head_dim**-0.5
        # The rivals always divide by the longest length.
        self.keywords = {"scaling_seqlen": self.shape.longest, "alpha": self.alpha, "backend": BACKEND}

    def passes(self, **mask: Any) -> dict[str, Call]:
        arguments, keywords = (self.q, self.k, self.v, self.cu_q, self.cu_k), self.keywords | mask
        backward = partial(ka.hstu_attention_backward, self.dout, *arguments, **keywords)
        return {
            "forward": partial(ka.hstu_attention_forward, *arguments, **keywords),
            "backward": backward,
            "deterministic": partial(backward, deterministic=True),
        }

    def causal_flops(self, name: str) -> float:
        """Two products forward and five backward, over the pairs that are seen."""
        pairs = int((self.lengths * (self.lengths + 1) // 2).sum())
        return (2 if name == "forward" else 5) * 2 * HEADS * self.shape.head_dim * pairs

    def causal_intervals(self) -> "ka.Intervals":
        ends = torch.cat([torch.arange(1, length + 1) for length in self.lengths.tolist()])
        return ka.Intervals(F.pad(ends[:, None, None], (1, 0)).to(DEVICE, torch.int32))

    def paged(self, mask: "ka.Targets", beside: bool) -> Call:
        """The same keys in shuffled pages. The queries are the targets, and all lengths fill whole pages."""
        batch, cached = self.shape.batch, self.shape.longest - (self.queries if beside else 0)
        k, v = (x.unflatten(0, (batch, -1)) for x in (self.k, self.v))
        pages = torch.stack([x[:, :cached].reshape(-1, PAGE_SIZE, *x.shape[2:]) for x in (k, v)], 1)
        page_ids = torch.randperm(len(pages), device=DEVICE)
        kv_cache = torch.empty_like(pages).index_copy_(0, page_ids, pages)
        page_indptr = offsets(torch.full((batch,), cached // PAGE_SIZE))
        targets = {"k": k[:, cached:].flatten(0, 1), "v": v[:, cached:].flatten(0, 1)} if beside else {}
        arguments = (self.q, kv_cache, self.cu_q, self.cu_k, page_ids.int(), page_indptr)
        return partial(ka.hstu_attention_paged, *arguments, mask=mask, **targets, **self.keywords)


def offsets(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0)).to(DEVICE, torch.int32)
