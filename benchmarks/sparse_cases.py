"""The shapes and the inputs that sparse MLA and the indexer's loss are timed on."""

from typing import Any

import torch
from torch import Tensor

import keen_attn as ka
import trained_indexer
from measure import Call

DEVICE, BACKEND = "cuda", "cute"

QUERIES, KEYS, TOPK = 4096, 8192, 2048
HEADS = [64, 128]
HEAD_DIM, VALUE_DIM = 576, 512
LAYER_HEADS, INDEX_HEADS, INDEX_DIM = 64, 32, 128  # GLM-5's
LAYER_TOKENS = [32768, 65536, 131072, 262144]
WARMUP_TOKENS, WARMUP_DIM, PACKED_DOCUMENT = [32768, 131072], 192, 4096
DECODE_QUERIES, DECODE_KEYS = [1, 4, 16, 64], 131072

PATTERNS = ["random", "overlapping", "trained"]
_NOISE = 0.1  # how much of an overlapping key's score differs between queries. The rest, up to 1, is its own


def draw_ids(queries: int, keys: int, pattern: str) -> Tensor:
    """Ascending ids for the last tokens of one causal sequence. Each sees `TOPK` keys or more."""
    if pattern == "trained":
        return trained_indexer.ids(keys, TOPK, DEVICE, BACKEND)[-queries:]
    scores = torch.rand(queries, keys, device=DEVICE)
    if pattern == "overlapping":
        scores = _NOISE * scores + torch.rand(keys, device=DEVICE)
    return (scores + 1).tril_(keys - queries).topk(TOPK).indices.sort().values.int()


def overlap(ids: Tensor) -> float:
    """The fraction of a query's ids that the query before it has too."""
    before, after = ids[:-1], ids[1:]
    places = torch.searchsorted(before, after).clamp_(max=ids.shape[1] - 1)
    return (before.gather(1, places) == after).float().mean().item()


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def _indexer(queries: int, keys: int) -> list[Tensor]:
    operands = _normal(queries, INDEX_HEADS, INDEX_DIM), _normal(keys, INDEX_DIM)
    return [*operands, torch.randn(queries, INDEX_HEADS, device=DEVICE) / INDEX_HEADS**0.5]


class Batch:
    """The last tokens of one causal sequence. With no `pattern` of ids, only `layer` can run."""

    def __init__(self, queries: int, keys: int, heads: int, pattern: str | None) -> None:
        self.q, self.kv = _normal(queries, heads, HEAD_DIM), _normal(keys, HEAD_DIM)
        self.dout, self.dloss = _normal(queries, heads, VALUE_DIM), torch.ones(queries, device=DEVICE)
        self.index_q, self.index_k, self.weights = _indexer(queries, keys)
        self.offsets = torch.tensor([0, keys], device=DEVICE)
        self.ids = draw_ids(queries, keys, pattern) if pattern else None
        self.scale = HEAD_DIM**-0.5

    def attend(self, q: Tensor, kv: Tensor, ids: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        return ka.sparse_mla(q, kv, ids, scale=self.scale, value_dim=VALUE_DIM, backend=BACKEND, **options)

    def loss(self, indexer: list[Tensor], ids: Tensor) -> Tensor:
        scales = {"index_scale": INDEX_DIM**-0.5, "attn_scale": self.scale}
        return ka.dsa_indexer_loss(*indexer, self.q, self.kv, ids, **scales, backend=BACKEND)

    def forward(self) -> Tensor:
        return self.attend(self.q, self.kv, self.ids)[0]

    def prepare_backward(self, deterministic: bool = False) -> Call:
        """Run the forward, and return a call of its backward alone."""
        leaves = _leaves(self.q, self.kv)
        out = self.attend(*leaves, self.ids, deterministic=deterministic)[0]
        return lambda: torch.autograd.grad(out, leaves, self.dout, retain_graph=True)

    def train_attention(self, ids: Tensor) -> tuple[Tensor, ...]:
        leaves = _leaves(self.q, self.kv)
        return torch.autograd.grad(self.attend(*leaves, ids)[0], leaves, self.dout)

    def train_indexer(self, ids: Tensor) -> tuple[Tensor, ...]:
        leaves = _leaves(self.index_q, self.index_k, self.weights)
        return torch.autograd.grad(self.loss(leaves, ids), leaves, self.dloss)

    def select(self) -> Tensor:
        ranges = ka.causal_ranges(self.offsets, len(self.q), offset=len(self.kv) - len(self.q))
        return ka.dsa_topk(self.index_q, self.index_k, self.weights, *ranges, TOPK, backend=BACKEND)

    def layer(self) -> tuple[Tensor, ...]:
        """Top-k, attention and loss, then one backward through both. Returns the five gradients."""
        ids = self.select()
        q, kv, *indexer = leaves = _leaves(self.q, self.kv, self.index_q, self.index_k, self.weights)
        results = self.attend(q, kv, ids)[0], self.loss(indexer, ids)
        return torch.autograd.grad(results, leaves, (self.dout, self.dloss))

    def flops(self, backward: bool) -> int:
        """Of the attention's products."""
        widths = 3 * HEAD_DIM + 2 * VALUE_DIM if backward else HEAD_DIM + VALUE_DIM
        return 2 * self.q.shape[1] * self.ids.numel() * widths


class Warmup:
    """Causal documents of one length, whose heads have their own keys."""

    def __init__(self, tokens: int, document: int) -> None:
        self.q, self.k = (_normal(tokens, LAYER_HEADS, WARMUP_DIM) for _ in range(2))
        self.indexer, self.dloss = _indexer(tokens, tokens), torch.ones(tokens, device=DEVICE)
        self.ends = torch.arange(1, tokens + 1, device=DEVICE)
        self.starts = (self.ends - 1) // document * document

    def loss(self, indexer: list[Tensor]) -> Tensor:
        scales = {"index_scale": INDEX_DIM**-0.5, "attn_scale": WARMUP_DIM**-0.5}
        return ka.dsa_warmup_loss(*indexer, self.q, self.k, self.starts, self.ends, **scales, backend=BACKEND)

    def forward(self) -> Tensor:
        return self.loss(self.indexer)

    def train(self) -> tuple[Tensor, ...]:
        leaves = _leaves(*self.indexer)
        return torch.autograd.grad(self.loss(leaves), leaves, self.dloss)

    def flops(self) -> int:
        """Of both passes, with three products of the attention and four of the indexer."""
        widths = 3 * LAYER_HEADS * WARMUP_DIM + 4 * INDEX_HEADS * INDEX_DIM
        return 2 * widths * int((self.ends - self.starts).sum())


def _leaves(*tensors: Tensor) -> list[Tensor]:
    return [x.detach().requires_grad_() for x in tensors]
