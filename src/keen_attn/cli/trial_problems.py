"""The calls of a check, and how their results are compared with the torch backend's."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import keen_attn as ka
from keen_attn.cli import trial_scores
from keen_attn.first_use.trial import Verdict
from keen_attn.kernels.specs.variant import Variant

# Of any row's L2 error, relative to that row or to a typical one. Rounding to bf16 leaves up to 5e-3.
LIMIT = 3e-2

_HEADS, _KV_HEADS = 4, 2


class Lengths(NamedTuple):
    queries: tuple[int, ...]
    keys: tuple[int, ...]


# The first has more tiles than a GPU has SMs, so blocks go on from one to another. The second has few queries
# for many keys, so it takes the kernels that split keys, and those for long sequences.
_RAGGED = (600, 0, 1, 257, *range(2, 90, 2), *(1, 2, 3) * 12)
_PACKED = Lengths(_RAGGED, _RAGGED), Lengths((5, 200), (1100, 700))
_PADDED = Lengths((70,) * 44, (150,) * 44), Lengths((270,), (700,))
_PADDED_MASKS = "boolean", "blocks"


def prepare(trial: Variant, device: torch.device) -> Callable[[], Verdict]:
    """Do all that needs no kernel, and return the rest. The references take none of the GPU's memory."""
    work = []
    for lengths in _PADDED if trial.mask in _PADDED_MASKS else _PACKED:
        arguments = _arguments(trial, lengths)
        wide = _convert(arguments, lambda x: x.float() if x.is_floating_point() else x)
        further = trial_scores.arguments(
            trial, arguments["q"], arguments["k"], [*map(max, lengths)], torch.Generator().manual_seed(1)
        )
        wide, placed = wide | further, _convert(arguments | further, lambda x: x.to(device))
        work.append((placed, _call(trial, "torch", **wide)))

    def run() -> Verdict:
        worst = 0.0
        for number, (arguments, expected) in enumerate(work, 1):
            if not all(x.isfinite().all() for name, x in expected.items() if name != "lse"):
                return Verdict("undecided", "its score_mod is not finite on the check's inputs")
            for name, result in _call(trial, "cute", **arguments).items():
                error = _error(name, result.cpu(), expected)
                if not error <= LIMIT:
                    return Verdict("failed", f"{name} of problem {number} has an error of {error:.1e}")
                worst = max(worst, error)
        return Verdict("passed", f"errors up to {worst:.1e}")

    return run


def _convert(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, dict):
        return {name: _convert(x, change) for name, x in value.items()}
    if isinstance(value, (ka.Intervals, ka.Targets)):
        return type(value)(*(_convert(x, change) for x in value))
    return change(value) if isinstance(value, Tensor) else value


def _error(name: str, got: Tensor, expected: dict[str, Tensor]) -> float:
    """By rows, since one that is wrong would be lost in the norm of thousands."""
    want, least = expected[name].float(), torch.finfo(got.dtype).tiny
    difference = torch.where(got == want, 0, got - want)  # an empty row's LSE is -inf
    if name == "lse":
        return float(difference.abs().max())
    if name == "dsink" or name.startswith("dtable"):  # sums over many scores, which may cancel to nothing
        return float(difference.norm() / want.norm().clamp(min=expected["dv"].norm() / 10))
    norms = want.norm(dim=-1)
    return float((difference.norm(dim=-1) / norms.clamp(min=norms.square().mean().sqrt() + least)).max())


def _call(trial: Variant, backend: Any, dout: Tensor, **arguments: Any) -> dict[str, Tensor]:
    if any(trial.changes):
        return trial_scores.call(trial, backend, dout, **arguments)
    arguments["backend"], names = backend, ("dq", "dk", "dv")
    if trial.page_size:
        return {"out": ka.hstu_attention_paged(**arguments)}
    if not trial.softmax:
        if trial.backward:
            return dict(zip(names, ka.hstu_attention_backward(dout, **arguments), strict=True))
        return {"out": ka.hstu_attention_forward(**arguments)}
    leaves = [arguments.pop(name).detach().requires_grad_(trial.backward) for name in "qkv"]
    function: Any = ka.attention if trial.mask == "boolean" else ka.attention_packed
    out = function(*leaves, **arguments)
    grads = zip(names, torch.autograd.grad(out, leaves, dout), strict=True) if trial.backward else ()
    return {"out": out.detach(), **dict(grads)}


def _offsets(lengths: Any) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _arguments(trial: Variant, lengths: Lengths) -> dict[str, Any]:
    generator, (queries, keys) = torch.Generator().manual_seed(0), lengths

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(getattr(torch, trial.dtypes[0]))

    operands = {
        "q": normal(sum(queries), _HEADS, trial.head_dim),
        "k": normal(sum(keys), _KV_HEADS, trial.head_dim),
        "v": normal(sum(keys), _KV_HEADS, trial.value_dim),
        "dout": normal(sum(queries), _HEADS, trial.value_dim),
    }
    # Large scores make a row's maximum jump between tiles, so that softmax has to rescale its sums.
    unit = trial.head_dim**-0.5
    options = {"scale": 4 * unit} if trial.softmax else {"alpha": unit, "scaling_seqlen": 16}
    if trial.mask in _PADDED_MASKS:
        padded = {name: x.unflatten(0, (len(keys), -1)).transpose(1, 2) for name, x in operands.items()}
        allowed = torch.rand(len(keys), 1, queries[0], keys[0], generator=generator) < 0.7
        return {**padded, **options, "mask": allowed if trial.mask == "boolean" else None, "causal": True}

    arguments = {**operands, **options, "cu_seqlens_q": _offsets(queries), "cu_seqlens_k": _offsets(keys)}
    if trial.mask == "targets":
        arguments["mask"] = ka.Targets(torch.tensor(queries) // 3, torch.tensor(keys) // 8, group_size=2)
    elif trial.mask == "intervals":
        places = torch.cat([torch.arange(k - q, k) for q, k in zip(queries, keys, strict=True)])
        bounds = torch.stack([0 * places, places // 8, places - 300, places + 1], 1)
        arguments["mask"] = ka.Intervals(bounds.view(-1, 2, 2).int())
    else:
        arguments["causal"] = True
    if trial.page_size:
        indptr = _offsets(-(-length // trial.page_size) for length in keys)
        count = int(indptr[-1])
        arguments["kv_cache"] = normal(count, 2, trial.page_size, _KV_HEADS, trial.head_dim)
        arguments |= {"page_ids": torch.randperm(count, generator=generator).int(), "page_indptr": indptr}
        for name in "kv":
            arguments[name] = normal(sum(queries), _KV_HEADS, trial.head_dim) if trial.beside else None
    return arguments
