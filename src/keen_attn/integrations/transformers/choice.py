"""An indexer's projections for a batch: choosing keys with them, and their loss."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.integrations.transformers.slots import through_batch
from keen_attn.ops.backends import Backend
from keen_attn.ops.indexer import dsa_topk
from keen_attn.ops.indexer_loss import dsa_indexer_loss, dsa_warmup_loss


class Settings(NamedTuple):
    """What a changed layer and its indexer know."""

    indexer_backend: Backend
    attention_backend: Backend
    stage: str | None  # `train_indexer`
    counted: bool  # whether this release of transformers masks DSA layers with running counts of the tokens
    group: Any  # the model's function for a `Pooling`, if it has one


class Lesson(NamedTuple):
    """The attention that an indexer learns from. Its keys are in the order of the indexer's own."""

    q: Tensor  # [B, S, H, D]
    k: Tensor  # [B, K, D] or [B, K, H, D]
    scale: float
    extra_lse: Tensor | None = None  # [B * S, H]


class Scorer(NamedTuple):
    q: Tensor  # [B, S, Hi, Di]
    k: Tensor  # [B, K, Di]
    weights: Tensor  # [B, S, Hi], with every scale in them
    bounds: Tensor  # [B, S, 2]

    def choose(self, topk: int, backend: Backend) -> Tensor:
        """`[B, S, topk]` ids, which count through the whole batch."""
        ids = dsa_topk(*self._operands(), *self._ranges(), min(topk, self.k.shape[1]), backend=backend)
        return ids.unflatten(0, self.q.shape[:2])

    def loss(self, lesson: Lesson, ids: Tensor | None, real: Tensor, backend: Backend) -> Tensor:
        """The mean over the real tokens, on the chosen ids or else on all keys in bounds."""
        k, spare = lesson.k, self.k.shape[1] - lesson.k.shape[1]
        if spare != 0:  # a cache may give either of the two more room
            k = F.pad(k, (0, 0) * (k.ndim - 2) + (0, spare))
        function: Callable[..., Tensor] = dsa_warmup_loss if ids is None else dsa_indexer_loss
        losses = function(
            *self._operands(),
            lesson.q.flatten(0, 1),
            k.flatten(0, 1),
            *(self._ranges() if ids is None else [ids.flatten(0, 1)]),
            index_scale=1.0,
            attn_scale=lesson.scale,
            extra_lse=lesson.extra_lse,
            backend=backend,
        )
        return torch.where(real.flatten(), losses, 0).sum() / real.sum().clamp(min=1)

    def _operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q.flatten(0, 1), self.k.flatten(0, 1), self.weights.flatten(0, 1)

    def _ranges(self) -> tuple[Tensor, Tensor]:
        bounds = through_batch(self.bounds, self.k.shape[1]).flatten(0, 1)
        return bounds[:, 0], bounds[:, 1]


def learning(lesson: Lesson | None) -> AbstractContextManager[Any]:
    """An indexer with no lesson needs no autograd."""
    return torch.no_grad() if lesson is None else nullcontext()
