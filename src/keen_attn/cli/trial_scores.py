"""A check's calls of kernels with modified scores.

A variant has only the text of an expression, so these make up its tables and numbers, and give them straight
to the operator.
"""

from typing import Any

import torch
from torch import Tensor

from keen_attn.expressions import DROPOUT_STEPS, parse
from keen_attn.kernels.specs.scoring import bias_slot, numbered
from keen_attn.kernels.specs.variant import Variant
from keen_attn.ops import hstu_dispatch, softmax_dispatch
from keen_attn.ops.flat_mask import flatten_mask, flatten_padded_mask
from keen_attn.options import HstuOptions, Scoring, SoftmaxOptions, Tables

_BLOCK = 48


def arguments(
    trial: Variant, q: Tensor, k: Tensor, longest: list[int], generator: torch.Generator
) -> dict[str, Tensor]:
    """The further tensors of a call. Elements are small and positive, which most functions can take."""
    found, expression = {}, parse(trial.expression)
    for node in numbered(expression, "table"):
        shape = [round(4096 ** (1 / max(len(node.arguments), 2)))] * len(node.arguments)
        if node.slot == bias_slot(trial.expression):
            axes = (expression.nodes[x].operation for x in node.arguments[:-2])
            shape = [*(1 if axis == "integer" else 2 for axis in axes), *longest]
        values = torch.rand(shape, generator=generator)
        values = values + 0.5 if node.is_real else values < 0.8 if node.dtype == "bool" else values * 4 + 1
        found[f"table{node.slot}"] = values.to(getattr(torch, node.dtype))
    if "sink" in trial.extras:
        found["sink"] = torch.randn(q.shape[1], generator=generator) + 8
    if "dropout" in trial.extras:
        found["seed"] = torch.tensor([1, 2], dtype=torch.int32)
    if trial.mask == "blocks":
        shape = [len(q), q.shape[1], *(-(-x.shape[2] // _BLOCK) for x in (q, k))]
        found["blocks"] = torch.randint(3, shape, generator=generator, dtype=torch.uint8)
    return found


def call(trial: Variant, backend: str, dout: Tensor, **given: Any) -> dict[str, Tensor]:
    learned = ["q", "k", "v", *(f"table{slot}" for slot in trial.learned), *["sink"] * ("sink" in given)]
    given |= {name: given[name].detach().requires_grad_(trial.backward) for name in learned}
    results = _forward(trial, backend, given)
    found = {name: x.detach() for name, x in zip(("out", "lse"), results, strict=False)}
    if trial.backward:
        incoming = (dout, dout[..., 0].float())[: len(results)]
        gradients = torch.autograd.grad(results, [given[name] for name in learned], incoming)
        found |= {f"d{name}": x for name, x in zip(learned, gradients, strict=True)}
    return found


def _forward(trial: Variant, backend: str, given: dict[str, Any]) -> tuple[Tensor, ...]:
    expression, (q, k, v) = parse(trial.expression), (given[name] for name in "qkv")
    tables, rate = Tables(*map(given.get, Tables._fields)), DROPOUT_STEPS // 4 * ("seed" in given)
    numbers = [3] * expression.count("integer"), [2.0] * expression.count("real")
    scoring = Scoring(trial.expression, *numbers, rate, [_BLOCK * ("blocks" in given)] * 2, [-1, -1])
    masks, offsets = (
        (given.get("causal", False), None, given.get("mask")),
        [given.get(f"cu_seqlens_{x}") for x in "qk"],
    )
    if offsets[0] is None:
        mask, allowed = flatten_padded_mask(*masks, q, k)
    else:
        mask, allowed = flatten_mask(*masks, q, len(offsets[0]) - 1), None
    if not trial.softmax:
        of_hstu = HstuOptions(
            given["cu_seqlens_q"], given["cu_seqlens_k"], mask, given["alpha"], 16, False, backend
        )
        return (hstu_dispatch.scored(q, k, v, tables, of_hstu, scoring, False),)
    options = SoftmaxOptions(offsets[0], offsets[1], allowed, mask, given["scale"], True, backend)
    requests = softmax_dispatch.Requests(
        "lse" in trial.extras, False, sum(1 << slot for slot in trial.learned), False
    )
    others = map(given.get, ("sink", "seed", "blocks"))
    return softmax_dispatch.scored(q, k, v, *others, tables, options, scoring, requests)[
        : 1 + requests.return_lse
    ]
