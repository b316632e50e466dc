"""Turn a small dense language model into one with DeepSeek sparse attention (DSA). It predicts bytes.

In each layer an indexer picks a few keys for every token, and attention reads only those. The choice has no
gradient, so the indexer has a loss of its own: it learns to rank the keys as the attention does. The model
first trains densely. In the warm-up it is frozen, and the indexers learn from it. Then all trains sparsely.

After each stage, held-out documents give the loss with dense and with sparse attention, and the share of the
dense attention's mass that the chosen keys hold.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import documents
import keen_attn as ka
import training
from documents import Batch
from training import count

Ranges = tuple[Tensor, Tensor]


class Sizes(NamedTuple):
    width: int
    heads: int
    value_dim: int
    rope_dim: int  # columns that carry the position: the last of a key, and of an index key
    index_heads: int
    index_dim: int


SIZES = {"cpu": Sizes(64, 4, 24, 16, 4, 32), "cuda": Sizes(256, 16, 512, 64, 16, 128)}
STAGES = {"dense": 0.5, "warm-up": 0.2, "sparse": 0.3}  # each with its share of the steps


def rotate(x: Tensor, positions: Tensor, columns: int) -> Tensor:
    """Rotary position embedding of the last `columns` of `[tokens, heads, D]`."""
    rates = 1000 ** -torch.linspace(0, 1, columns // 2, device=x.device)
    angles = positions[:, None, None] * rates
    cos, sin = angles.cos(), angles.sin()
    rest, a, b = x.split([x.shape[2] - columns, columns // 2, columns // 2], 2)
    return torch.cat([rest, a * cos - b * sin, a * sin + b * cos], 2).to(x.dtype)


class Heads(nn.Module):
    """Queries for several heads, and one key that they share."""

    def __init__(self, width: int, heads: int, dim: int, rope_dim: int) -> None:
        super().__init__()
        self.project, self.dim, self.rope_dim = nn.Linear(width, (heads + 1) * dim), dim, rope_dim

    def forward(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        both = F.rms_norm(self.project(x).unflatten(1, (-1, self.dim)), (self.dim,), eps=1e-6)
        both = rotate(both, positions, self.rope_dim)
        return both[:, 1:], both[:, 0]  # slices of one tensor: the kernels read them in place


class SparseAttention(nn.Module):
    def __init__(self, sizes: Sizes, options: argparse.Namespace) -> None:
        super().__init__()
        self.value_dim, self.topk, self.backend = sizes.value_dim, options.topk, options.backend
        self.heads = Heads(sizes.width, sizes.heads, sizes.value_dim + sizes.rope_dim, sizes.rope_dim)
        self.index_heads = Heads(sizes.width, sizes.index_heads, sizes.index_dim, sizes.rope_dim)
        self.index_weights = nn.Linear(sizes.width, sizes.index_heads)
        self.sink = nn.Parameter(torch.zeros(sizes.heads))
        self.output = nn.Linear(sizes.heads * sizes.value_dim, sizes.width)

    def forward(self, x: Tensor, batch: Batch, ranges: Ranges, stage: str) -> tuple[Tensor, Tensor]:
        """The layer's output, and a number for each token.

        That is the indexer's loss, which is 0 in the dense stage. Under "mass" the layer attends densely, and
        the number is the share of that attention which falls on the chosen keys.
        """
        q, kv = self.heads(x, batch.positions)
        scale = self.heads.dim**-0.5
        shared = {"scale": scale, "sink": self.sink}
        # Dense attention with heads of 576 has no kernel.
        dense_backend = "auto" if self.backend == "cute" else self.backend
        if stage != "sparse":
            operands = q, kv[:, None], kv[:, None, : self.value_dim], batch.offsets
            out, dense_lse = ka.attention_packed(
                *operands, causal=True, return_lse=True, **shared, backend=dense_backend
            )
        if stage == "dense":
            return self.output(out.flatten(1)), x.new_zeros(len(x))

        # Detached, so that the indexer's loss trains the indexer alone.
        indexer = *self.index_heads(x.detach(), batch.positions), self.index_weights(x.detach())
        scales = {"index_scale": self.index_heads.dim**-0.5, "attn_scale": scale}
        if stage == "warm-up":
            loss = ka.dsa_warmup_loss(*indexer, q, kv, *ranges, **scales, backend=self.backend)
            return self.output(out.flatten(1)), loss

        ids = ka.dsa_topk(*indexer, *ranges, self.topk, backend=self.backend)
        sparse_out, lse = ka.sparse_mla(q, kv, ids, value_dim=self.value_dim, **shared, backend=self.backend)
        if stage == "mass":
            return self.output(out.flatten(1)), (lse - dense_lse).exp().mean(1)
        loss = ka.dsa_indexer_loss(*indexer, q, kv, ids, **scales, backend=self.backend)
        return self.output(sparse_out.flatten(1)), loss


class LanguageModel(nn.Module):
    def __init__(self, sizes: Sizes, options: argparse.Namespace) -> None:
        super().__init__()
        width, layers = sizes.width, range(options.layers)
        self.embedding, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.norm = nn.RMSNorm(width, elementwise_affine=False)
        self.attentions = nn.ModuleList(SparseAttention(sizes, options) for _ in layers)
        self.networks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in layers
        )
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=module.in_features**-0.5)

    def forward(self, batch: Batch, stage: str) -> Tensor:
        """`[2, tokens]`: the model's loss, and the mean of its layers' numbers."""
        ranges = ka.causal_ranges(batch.offsets, len(batch.tokens))
        x, numbers = self.embedding(batch.tokens), []
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            for attention, network in zip(self.attentions, self.networks, strict=True):
                attended, number = attention(self.norm(x), batch, ranges, stage)
                numbers.append(number)
                x = x + attended
                x = x + network(self.norm(x))
        loss = F.cross_entropy(self.head(self.norm(x)), batch.successors, reduction="none")
        return torch.stack([loss, torch.stack(numbers).mean(0)])


def train(model: LanguageModel, texts: list[bytes], stage: str, options: argparse.Namespace) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(stage == "sparse" or (".index_" in name) == (stage == "warm-up"))
    steps = math.ceil(options.steps * STAGES[stage])
    optimizer, schedule = training.make_optimizer(model, options.lr, steps)
    with tqdm(range(steps), desc=stage, unit="step", mininterval=1) as bar:
        for _ in bar:
            drawn = [texts[index] for index in torch.randint(len(texts), (options.batch_size,)).tolist()]
            losses = model(documents.pack(drawn, options.device), stage).mean(1)
            optimizer.zero_grad()
            losses.sum().backward()
            optimizer.step()
            schedule.step()
            bar.set_postfix_str(
                "model loss {:.3f}  indexer loss {:.3f}".format(*losses.tolist()), refresh=False
            )


@torch.no_grad()
def evaluate(model: LanguageModel, texts: list[bytes], options: argparse.Namespace) -> str:
    size = options.batch_size
    batches = [
        documents.pack(texts[first : first + size], options.device) for first in range(0, len(texts), size)
    ]
    (sparse, _), (dense, mass) = (
        torch.cat([model(batch, stage) for batch in batches], 1).mean(1).tolist()
        for stage in ("sparse", "mass")
    )
    return f"dense loss {dense:.3f}  sparse loss {sparse:.3f}  mass on the chosen keys {mass:.3f}"


def make_parser() -> argparse.ArgumentParser:
    parser = training.make_parser(__doc__, lr=6e-3)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text file; with none, Python's language reference")
    add("--steps", type=count, default=800, help="optimiser steps of the three stages together")
    add("--batch-size", type=count, default=4, help="documents in a step")
    add("--max-length", type=count, default=256, help="tokens in a document")
    add("--topk", type=count, default=16, help="keys that a token attends to")
    add("--layers", type=count, default=2, help="DSA layers")
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        training.check(options)
        texts = documents.read(options.text, options.max_length)
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")
    print(
        f"{options.text or 'the Python language reference'}: {len(texts):,} documents, "
        f"{sum(map(len, texts)):,} bytes; device {options.device}, backend {options.backend}",
        flush=True,
    )
    held = slice(None, None, max(20, len(texts) // 100))
    held_out = texts[held]
    del texts[held]

    torch.manual_seed(options.seed)
    model = LanguageModel(SIZES[torch.device(options.device).type], options).to(options.device)
    try:
        print(f"{'before training':20}{evaluate(model, held_out, options)}", flush=True)
        for stage in STAGES:
            train(model, texts, stage, options)
            print(f"{'after ' + stage:20}{evaluate(model, held_out, options)}", flush=True)
    except ka.UnsupportedError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
