"""A causal problem for each operator, with the same result written densely in plain PyTorch.

`check` runs that reference in fp64, and `bench` times it as it is. It shares no code with either backend.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import keen_attn as ka
from keen_attn.cli.catalog import Sizes

BATCH = 2
_SIZES = Sizes()
_HEADS, _HEAD_DIM = 4, _SIZES.head_dims[0]
_MLA_HEADS, _LATENT_DIM, _VALUE_DIM, _INDEX_DIM = 64, 576, 512, 128


class Case(NamedTuple):
    operands: dict[str, Tensor]
    ours: Callable[..., Tensor]  # takes the operands and `backend`
    reference: Callable[..., Tensor]  # takes the operands
    learned: int = 0  # how many of the first operands have gradients


def evaluate(
    case: Case, function: Callable[..., Tensor], wide: bool = False
) -> Callable[[], dict[str, Tensor]]:
    """A call that gives the output of `function` and its gradients, by name. With `wide`, in fp64."""
    operands = [x.double() if wide else x.detach() for x in case.operands.values()]
    leaves = [x.requires_grad_() for x in operands[: case.learned]]
    names = ["out", *(f"d{name}" for name in list(case.operands)[: case.learned])]
    incoming: list[Tensor] = []

    def call() -> dict[str, Tensor]:
        out = function(*operands)
        if not leaves:
            return {"out": out}
        if not incoming:
            incoming.append(_Draw(out.device, seed=1).normal(*out.shape).to(out.dtype))
        return dict(zip(names, (out.detach(), *torch.autograd.grad(out, leaves, incoming)), strict=True))

    return call


class _Draw:
    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.where: dict[str, Any] = {
            "device": device,
            "generator": torch.Generator(device).manual_seed(seed),
        }

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=_SIZES.dtype, **self.where)

    def eighths(self, *shape: int) -> Tensor:
        """Their products add exactly in fp32, so no rounding decides a rank, or a side of the ReLU."""
        return (torch.randint(-8, 9, shape, **self.where) / 8).to(_SIZES.dtype)

    def indexer(self, rows: int) -> dict[str, Tensor]:
        heads = _SIZES.index_heads
        shapes = {
            "index_q": (rows, heads, _INDEX_DIM),
            "index_k": (rows, _INDEX_DIM),
            "weights": (rows, heads),
        }
        return {name: self.eighths(*shape) for name, shape in shapes.items()}

    def latent(self, rows: int) -> dict[str, Tensor]:
        return {"q": self.normal(rows, _MLA_HEADS, _LATENT_DIM), "kv": self.normal(rows, _LATENT_DIM)}

    def ids(self, length: int) -> Tensor:
        """Keys from each query's own past, some of them repeated."""
        rows = torch.arange(BATCH * length, device=self.where["device"])[:, None]
        back = torch.randint(2**30, (len(rows), _topk(length)), **self.where) % (rows % length + 1)
        return (rows - back).int()


def _topk(length: int) -> int:
    return min(length // 8, 2048)


def _offsets(step: int, device: torch.device) -> Tensor:
    return torch.arange(BATCH + 1, dtype=torch.int32, device=device) * step


def _shuffled_table(pages: int, device: torch.device) -> Tensor:
    return torch.arange(BATCH * pages, device=device).flip(0).view(pages, BATCH).T.contiguous()


def _by_head(x: Tensor) -> Tensor:
    return x.unflatten(0, (BATCH, -1)).transpose(1, 2)


def _hstu(length: int, device: torch.device) -> Case:
    operands = dict(zip("qkv", _Draw(device).normal(3, BATCH * length, _HEADS, _HEAD_DIM), strict=True))
    offsets, alpha = _offsets(length, device), _HEAD_DIM**-0.5

    def ours(q: Tensor, k: Tensor, v: Tensor, backend: Any) -> Tensor:
        return ka.hstu_attention(
            q, k, v, offsets, scaling_seqlen=length, alpha=alpha, causal=True, backend=backend
        )

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        weights = F.silu(alpha * _by_head(q) @ _by_head(k).mT).tril()
        return (weights @ _by_head(v) / length).transpose(1, 2).flatten(0, 1)

    return Case(operands, ours, reference, 3)


def _hstu_paged(length: int, device: torch.device) -> Case:
    case, size = _hstu(length, device), _SIZES.page_size
    count = -(-length // size)
    both = torch.stack([case.operands["k"], case.operands["v"]], 1).unflatten(0, (BATCH, length))
    pages = F.pad(both, (0, 0, 0, 0, 0, 0, 0, count * size - length)).view(-1, size, 2, _HEADS, _HEAD_DIM)
    cache, ids = pages.transpose(1, 2).flip(0).contiguous(), torch.arange(len(pages), device=device).flip(0)
    metadata = _offsets(length, device), _offsets(length, device), ids, _offsets(count, device)

    def ours(q: Tensor, k: Tensor, v: Tensor, backend: Any) -> Tensor:
        return ka.hstu_attention_paged(
            q, cache, *metadata, scaling_seqlen=length, alpha=_HEAD_DIM**-0.5, causal=True, backend=backend
        )

    return case._replace(ours=ours, learned=0)


def _softmax(length: int, device: torch.device) -> Case:
    return Case(
        dict(zip("qkv", _Draw(device).normal(3, BATCH, 4 * _HEADS, length, _HEAD_DIM), strict=True)),
        lambda q, k, v, backend: ka.attention(q, k, v, causal=True, backend=backend),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        3,
    )


def _softmax_scores(length: int, device: torch.device) -> Case:
    draw, cap = _Draw(device, seed=2), 3.0
    more = {"bias": draw.normal(1, 4 * _HEADS, length, length), "sink": draw.normal(4 * _HEADS)}

    def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, sink: Tensor, backend: Any) -> Tensor:
        return ka.attention(q, k, v, causal=True, softcap=cap, bias=bias, sink=sink, backend=backend)

    def reference(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, sink: Tensor) -> Tensor:
        scores = cap * torch.tanh(q @ k.mT * _HEAD_DIM**-0.5 / cap) + bias
        scores = scores + scores.new_full((length, length), -torch.inf).triu(1)
        return (
            torch.cat([scores, sink[:, None, None].expand(BATCH, -1, length, 1)], 3).softmax(3)[..., :-1] @ v
        )

    return Case(_softmax(length, device).operands | more, ours, reference, 5)


def _softmax_paged(length: int, device: torch.device) -> Case:
    """One request decodes a token, and the other is a prefill of its second half."""
    draw, size, new = _Draw(device), _SIZES.page_size, (1, length // 2)
    count = -(-length // size)
    k, v = draw.normal(2, BATCH * count, size, _HEADS, _HEAD_DIM)
    table = _shuffled_table(count, device)
    metadata = (
        torch.tensor([0, 1, sum(new)], device=device),
        torch.full((BATCH,), length, device=device),
        table,
    )

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outs = []
        for rows, ids in zip(q.split(new), table, strict=True):
            own = (
                x.transpose(0, 1)[None]
                for x in (rows, k[ids].flatten(0, 1)[:length], v[ids].flatten(0, 1)[:length])
            )
            seen = torch.ones(len(rows), length, dtype=torch.bool, device=device).tril(length - len(rows))
            outs.append(
                F.scaled_dot_product_attention(next(own), next(own), next(own), seen, enable_gqa=True)[
                    0
                ].transpose(0, 1)
            )
        return torch.cat(outs)

    return Case(
        {"q": draw.normal(sum(new), 4 * _HEADS, _HEAD_DIM), "k": k, "v": v},
        lambda q, k, v, backend: ka.attention_paged(q, k, v, *metadata, causal=True, backend=backend),
        reference,
    )


def _best_keys(q: Tensor, k: Tensor, weights: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    """The scores and positions for the last queries of each sequence. A hidden key scores -inf."""
    scores = torch.einsum("bth,bths->bts", weights, torch.einsum("bthd,bsd->bths", q, k).relu())
    keys = torch.arange(k.shape[1], device=k.device)
    # Scores are multiples of 2^-9. Less than that sends ties to the lowest id.
    handicap = (keys * 2.0**-10 / len(keys)).where(keys <= keys[-q.shape[1] :, None], torch.inf)
    return (scores - handicap.to(scores.dtype)).topk(topk)


def _fp8_cache(keys: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """A cache of `[BATCH, length, width]` keys that e4m3 holds exactly, its table, and the keys' slots."""
    length, page_size, device = keys.shape[1], _SIZES.page_size, keys.device
    table, positions = _shuffled_table(-(-length // page_size), device), torch.arange(length, device=device)
    slots = table[:, positions // page_size] * page_size + positions % page_size
    cache = torch.zeros(table.numel(), page_size, 1, size, dtype=torch.uint8, device=device)
    ka.write_cache(cache, slots.flatten(), keys.flatten(0, 1))
    return cache, table, slots


def _indexer(length: int, device: torch.device) -> Case:
    topk, (starts, ends) = _topk(length), ka.causal_ranges(_offsets(length, device), BATCH * length)

    def reference(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
        q, k, weights = (x.unflatten(0, (BATCH, length)) for x in (q, k, weights))
        best, ids = _best_keys(q, k, weights, topk)
        ids = ids.flatten(0, 1).add(starts[:, None]).where(best.flatten(0, 1) > -torch.inf, len(starts))
        ids = ids.sort().values
        return ids.where(ids < len(starts), -1).int()

    return Case(
        _Draw(device).indexer(BATCH * length),
        lambda q, k, weights, backend: ka.dsa_topk(q, k, weights, starts, ends, topk, backend=backend),
        reference,
    )


def _indexer_paged(length: int, device: torch.device) -> Case:
    """The last three tokens of each sequence: two in one call, and then one."""
    topk, drawn = _topk(length), _Draw(device).indexer(BATCH * length).values()
    q, k, weights = (x.unflatten(0, (BATCH, length)) for x in drawn)
    (cache, table, slots), codes = _fp8_cache(k, 132), q[:, -3:].to(torch.float8_e4m3fn)
    lengths = torch.arange(length - 2, length + 1, device=device).repeat(BATCH, 1)
    steps = [[x[:, rows].contiguous() for x in (codes, lengths)] for rows in (slice(2), slice(2, 3))]

    def ours(q: Tensor, k: Tensor, weights: Tensor, backend: Any) -> Tensor:
        calls = zip(steps, weights.split(2, 1), strict=True)
        found = [ka.dsa_topk_paged(x, cache, w, seen, table, topk, backend=backend) for (x, seen), w in calls]
        return torch.cat(found, 1)

    def reference(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
        return slots[:, None].take_along_dim(_best_keys(q, k, weights, topk)[1].sort().values, 2).int()

    return Case({"index_q": q[:, -3:], "index_k": k, "weights": weights[:, -3:]}, ours, reference)


def _attend_to(q: Tensor, keys: Tensor) -> Tensor:
    return (q @ keys.mT * _LATENT_DIM**-0.5).softmax(2) @ keys[..., :_VALUE_DIM]


def _dense_mla(length: int, device: torch.device) -> Case:
    """The last token of each sequence. Its heads go in two calls, which have a kernel each."""
    draw, size = _Draw(device), _SIZES.page_size
    table = _shuffled_table(-(-length // size), device)
    metadata = _offsets(1, device), torch.full((BATCH,), length, device=device), table

    def ours(q: Tensor, kv: Tensor, backend: Any) -> Tensor:
        parts, values = q.split([16, _MLA_HEADS - 16], 1), kv[..., :_VALUE_DIM]
        return torch.cat([ka.attention_paged(x, kv, values, *metadata, backend=backend) for x in parts], 1)

    operands = {
        "q": draw.normal(BATCH, _MLA_HEADS, _LATENT_DIM),
        "kv": draw.normal(table.numel(), size, 1, _LATENT_DIM),
    }
    return Case(operands, ours, lambda q, kv: _attend_to(q, kv[table].flatten(1, 3)[:, :length]))


def _sparse_mla(length: int, device: torch.device) -> Case:
    draw, scale = _Draw(device), _LATENT_DIM**-0.5
    ids = draw.ids(length)

    return Case(
        draw.latent(BATCH * length),
        lambda q, kv, backend: ka.sparse_mla(q, kv, ids, scale=scale, backend=backend)[0],
        lambda q, kv: _attend_to(q, kv[ids]),
        2,
    )


def _sparse_paged(length: int, device: torch.device) -> Case:
    """The last token of each sequence. Its heads go in three calls, which have a kernel each."""
    draw, scale = _Draw(device), _LATENT_DIM**-0.5
    kv = draw.normal(BATCH * length, _LATENT_DIM).to(torch.float8_e4m3fn).to(_SIZES.dtype)
    cache, _, slots = _fp8_cache(kv.unflatten(0, (BATCH, length)), 656)
    ids = draw.ids(length)[length - 1 :: length]
    chosen = slots.flatten()[ids].int()

    def ours(q: Tensor, kv: Tensor, backend: Any) -> Tensor:
        parts = q.split([8, 16, _MLA_HEADS - 24], 1)
        outs = [ka.sparse_mla_paged(x, cache, chosen, scale=scale, backend=backend)[0] for x in parts]
        return torch.cat(outs, 1)

    operands = {"q": draw.normal(BATCH, _MLA_HEADS, _LATENT_DIM), "kv": kv}
    return Case(operands, ours, lambda q, kv: _attend_to(q, kv[ids]))


def _indexer_loss(length: int, device: torch.device) -> Case:
    draw, index_scale, attn_scale = _Draw(device), _INDEX_DIM**-0.5, _LATENT_DIM**-0.5
    ids = draw.ids(length)

    def ours(
        index_q: Tensor, index_k: Tensor, weights: Tensor, q: Tensor, kv: Tensor, backend: Any
    ) -> Tensor:
        tensors = index_q, index_k, weights, q, kv, ids
        return ka.dsa_indexer_loss(*tensors, index_scale=index_scale, attn_scale=attn_scale, backend=backend)

    def reference(index_q: Tensor, index_k: Tensor, weights: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        target = (q @ kv[ids].mT * attn_scale).softmax(2).mean(1)
        scores = torch.einsum("th,ths->ts", weights, (index_q @ index_k[ids].mT).relu())
        return F.kl_div((scores * index_scale).log_softmax(1), target, reduction="none").sum(1)

    return Case(draw.indexer(BATCH * length) | draw.latent(BATCH * length), ours, reference, 3)


def _warmup_loss(length: int, device: torch.device) -> Case:
    draw, index_scale, attn_scale = _Draw(device), _INDEX_DIM**-0.5, _HEAD_DIM**-0.5
    ranges = ka.causal_ranges(_offsets(length, device), BATCH * length)

    def ours(*tensors: Tensor, backend: Any) -> Tensor:
        index_q, index_k, weights, q, k = tensors
        scales: dict[str, Any] = {"index_scale": index_scale, "attn_scale": attn_scale}
        return ka.dsa_warmup_loss(index_q, index_k, weights, q, k, *ranges, **scales, backend=backend)

    def reference(*tensors: Tensor) -> Tensor:
        index_q, index_k, weights, q, k = (x.unflatten(0, (BATCH, length)) for x in tensors)
        hidden = torch.ones(length, length, dtype=torch.bool, device=device).triu(1)
        logits = torch.einsum("bthd,bshd->bhts", q, k) * attn_scale
        target = logits.masked_fill(hidden, -torch.inf).softmax(3).mean(1)
        active = torch.einsum("bthd,bsd->bths", index_q, index_k).relu()
        scores = torch.einsum("bth,bths->bts", weights, active) * index_scale
        log_guess = scores.masked_fill(hidden, -torch.inf).log_softmax(2).masked_fill(hidden, 0)
        return F.kl_div(log_guess, target, reduction="none").sum(2).flatten()

    heads = {name: draw.normal(BATCH * length, _HEADS, _HEAD_DIM) for name in "qk"}
    return Case(draw.indexer(BATCH * length) | heads, ours, reference, 3)


CASES: dict[str, Callable[[int, torch.device], Case]] = {
    "hstu": _hstu,
    "hstu-paged": _hstu_paged,
    "softmax": _softmax,
    "softmax-scores": _softmax_scores,
    "softmax-paged": _softmax_paged,
    "dense-mla": _dense_mla,
    "indexer": _indexer,
    "indexer-paged": _indexer_paged,
    "sparse-mla": _sparse_mla,
    "sparse-paged": _sparse_paged,
    "indexer-loss": _indexer_loss,
    "warmup-loss": _warmup_loss,
}
