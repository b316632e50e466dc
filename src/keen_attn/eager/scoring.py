"""Applying a call's `Scoring` to one block of scores at a time, and summing the tables' gradients."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from keen_attn.eager.blocks import FULL, PARTIAL, most_scores
from keen_attn.eager.dropout import kept
from keen_attn.eager.expression import Evaluation
from keen_attn.eager.packing import Group
from keen_attn.expressions import COORDINATES, parse
from keen_attn.options import Scoring, Tensors


class Scored(NamedTuple):
    """A block, as a matrix for each sequence and key head."""

    scores: Tensor  # modified, and -inf for padding and for what a `BlockMask` hides
    keep: Tensor | None  # under dropout
    evaluation: Evaluation | None  # if the scores were modified


class Scorer:
    def __init__(self, tensors: Tensors, scoring: Scoring, kv_heads: int) -> None:
        self.tensors, self.scoring, self.expression = tensors, scoring, parse(scoring.expression)
        self.tables = [tensors[f"table{slot}"] for slot in range(self.expression.count("table"))]
        q, self.members = tensors["q"], tensors["q"].shape[1] // kv_heads
        self.heads = torch.arange(q.shape[1], dtype=torch.int32, device=q.device).view(1, kv_heads, 1, -1, 1)
        gradients = {slot: tensors.get(f"dtable{slot}") for slot in range(len(self.tables))}
        self.sums = {slot: _sums_for(x) for slot, x in gradients.items() if x is not None}

    def apply(self, scores: Tensor, group: Group, rows: slice, keys: Tensor) -> Scored:
        """`scores` are scaled. `keys` has the position of each of their columns."""
        scores, scoring, tensors = scores.unflatten(2, (-1, self.members)), self.scoring, self.tensors
        batch = self.heads.new_tensor(group.sequences).view(-1, 1, 1, 1, 1)
        query, key = group.queries.positions[rows].int().view(1, 1, -1, 1, 1), keys.int().view(1, 1, 1, 1, -1)
        if (first_keys := tensors.get("first_keys")) is not None:  # `[B]`, of groups that leave some out
            key = key + first_keys[batch]
        place = batch, self.heads, query, key
        inputs = dict(zip(COORDINATES, place, strict=True), score=scores)
        numbers = {"integer": scoring.integers, "real": scoring.reals}
        evaluation = Evaluation(self.expression, inputs, numbers, self.tables)

        shown = group.queries.real[:, None, rows, None, None] & group.keys.real[:, None, None, None, keys]
        if (blocks := tensors.get("blocks")) is not None:
            height, width = scoring.block_size
            kinds = blocks[batch % len(blocks), self.heads % blocks.shape[1], query // height, key // width]
            seen = evaluation.result("seen")
            shown = shown & (kinds != 0 if seen is None else (kinds == FULL) | ((kinds == PARTIAL) & seen))
        modified = evaluation.result("modified")
        result = scores if modified is None else modified.to(scores.dtype).expand_as(scores)
        keep = kept(tensors["seed"], scoring.dropout, *place).flatten(2, 3) if scoring.dropout else None
        result = result.where(shown, -math.inf).flatten(2, 3)
        return Scored(result, keep, None if modified is None else evaluation)

    def differentiate(self, scored: Scored, gradient: Tensor) -> Tensor:
        """The scaled scores' gradient, from that of the modified ones, which is zero at hidden ones."""
        if scored.evaluation is None:
            return gradient
        unfolded = gradient.unflatten(2, (-1, self.members))
        return scored.evaluation.differentiate(unfolded, self.sums).flatten(2, 3)

    def finish(self, factor: float = 1.0) -> None:
        """Write the tables' gradients, times `factor`."""
        for slot, total in self.sums.items():
            gradient = self.tensors[f"dtable{slot}"]
            gradient.copy_(total.mul_(factor).view(gradient.shape))


def _sums_for(gradient: Tensor) -> Tensor:
    """An element of a small table may take so many terms that fp32 would stop counting them."""
    is_small = gradient.numel() <= most_scores(gradient) and not gradient.is_mps
    dtype = torch.float64 if is_small or gradient.dtype == torch.float64 else torch.float32
    if gradient.dtype == dtype:
        return gradient.zero_().view(-1)
    return gradient.new_zeros(gradient.numel(), dtype=dtype)
