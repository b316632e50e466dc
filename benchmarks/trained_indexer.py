"""Ids from an indexer that has learnt to follow the attention of a one-layer, byte-level language model.

Both train on Python's language reference. Neighbouring queries then share more of their ids.
"""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import keen_attn as ka

STEPS, HEADS, INDEX_HEADS, DIM = 300, 4, 8, 128
_WIDTH, _CONTEXT = HEADS * DIM, 4  # a token's features depend on that many bytes


class Model(nn.Module):
    def __init__(self, backend: str) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, _WIDTH // _CONTEXT), nn.Linear(_WIDTH, 256)
        self.qkv, self.index = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, (INDEX_HEADS + 1) * DIM)
        self.weights, self.backend = nn.Linear(_WIDTH, INDEX_HEADS), backend

    def forward(self, text: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The sum of both losses, and what `ka.dsa_topk` takes."""
        x = self.embedding(text[:-1].unfold(0, _CONTEXT, 1)).flatten(1)
        offsets = torch.tensor([0, len(x)], device=x.device)
        q, k, v = self.qkv(x).view(len(x), 3, HEADS, DIM).unbind(1)
        q, k, index = map(_with_positions, (q, k, self.index(x.detach()).view(len(x), -1, DIM)))
        out = ka.attention_packed(q, k, v, offsets, causal=True, backend=self.backend)
        loss = F.cross_entropy(self.head(x + out.flatten(1)), text[_CONTEXT:])
        indexer, ranges = (
            (index[:, 1:], index[:, 0], self.weights(x.detach())),
            ka.causal_ranges(offsets, len(x)),
        )
        scales = {"index_scale": DIM**-0.5, "attn_scale": DIM**-0.5}
        warmup = ka.dsa_warmup_loss(*indexer, q, k, *ranges, **scales, backend=self.backend)
        return loss + warmup.mean(), (*indexer, *ranges)


def _with_positions(x: Tensor) -> Tensor:
    rates = 1e4 ** -torch.linspace(0, 1, DIM // 2, device=x.device)
    angles = torch.arange(len(x), device=x.device)[:, None, None] * rates
    turned = torch.complex(*x.float().chunk(2, 2)) * torch.exp(1j * angles)
    return torch.view_as_real(turned).flatten(2).to(x.dtype)


def ids(keys: int, topk: int, device: str, backend: str) -> Tensor:
    """`[keys, topk]`, for a stretch of the text that it has not trained on."""
    text = torch.tensor(list("\n\n".join(topics.values()).encode()), device=device)
    length, model = keys + _CONTEXT, Model(backend).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for start in torch.randint(length, len(text) - length, (STEPS,)).tolist():
        with torch.autocast(device, torch.bfloat16):
            loss, _ = model(text[start : start + length])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        return ka.dsa_topk(*model(text[:length])[1], topk, backend=backend)
