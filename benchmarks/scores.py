"""Time both passes of attention with modified scores, beside the rivals that have each feature.

Inputs are bf16. "plain" is our call without the feature. A learned tensor's gradient is part of the time.
"diff" is the largest relative L2 difference from the best rival's gradients, which dropout cannot have.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import hstu_cases
import keen_attn as ka
import measure
import models
import softmax
from measure import Call, Table
from models import Shape

LONG, WIDE = Shape(4, 16, 16, 4096, 4096, 128, 128, True), Shape(8, 16, 16, 2048, 2048, 64, 64)
SHAPES = {
    "softcap": LONG._replace(key_heads=8),
    "sinks": Shape(2, 64, 8, 4096, 4096, 64, 64, True),
    "alibi": LONG,
    "relative": WIDE,  # a learned table for each head, by distance
    "fixed_bias": WIDE,  # [1, H, S, S]
    "bias": WIDE,  # the same, learned
    "dropout": LONG,
    "dropout_64": Shape(64, 12, 12, 512, 512, 64, 64),
    "documents": LONG,  # a BlockMask of four documents in each row
}
HSTU = hstu_cases.SHAPES["d128_4k"]

Keywords = dict[str, Any]
# Takes a shape and our keywords. It gives a function of q, k and v, or None if it lacks the feature.
Library = Callable[[Shape, Keywords], Callable[..., Tensor] | None]


class Feature(NamedTuple):
    keywords: Keywords
    learned: tuple[Tensor, ...] = ()


def feature(name: str, shape: Shape) -> Feature:
    heads, length, device = shape.heads, shape.queries, softmax.DEVICE
    leaf = partial(torch.randn, device=device, dtype=torch.bfloat16, requires_grad=True)
    if name == "softcap":
        return Feature({"softcap": 50.0})
    if name == "sinks":
        return Feature({"sink": (sinks := leaf(heads))}, (sinks,))
    if name == "alibi":
        slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)
        return Feature({"score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i)})
    if name == "relative":
        table = leaf(heads, 2 * length, dtype=torch.float32)
        return Feature({"score_mod": lambda s, b, h, i, j: s + table[h, j - i + length]}, (table,))
    if name.endswith("bias"):
        bias = leaf(1, heads, length, length, requires_grad=name == "bias")
        return Feature({"bias": bias}, (bias,) * bias.requires_grad)
    if name == "documents":
        owners = torch.arange(length, device=device) * 4 // (length + 100)
        return Feature({"mask": _blocks(shape, lambda b, h, i, j: (owners[i] == owners[j]) & (j <= i))})
    return Feature({"dropout_p": 0.1})


def _blocks(shape: Shape, mask_mod: Any) -> Any:
    return create_block_mask(mask_mod, None, None, shape.queries, shape.keys, device=softmax.DEVICE)


def ours(shape: Shape, keywords: Keywords) -> Callable[..., Tensor]:
    return partial(ka.attention, causal=shape.causal, backend=softmax.BACKEND, **keywords)


def cudnn() -> Library:
    def serve(shape: Shape, keywords: Keywords) -> Callable[..., Tensor] | None:
        bias, rate = keywords.get("bias"), keywords.get("dropout_p", 0.0)
        if not rate and (bias is None or bias.requires_grad):
            return None
        return partial(softmax.RIVALS["cuDNN"](), attn_mask=bias, dropout_p=rate, is_causal=shape.causal)

    return serve


def flash_attention_4() -> Library:
    attention = softmax.RIVALS["FA4"]()

    def serve(shape: Shape, keywords: Keywords) -> Callable[..., Tensor] | None:
        names = {"softcap": "softcap", "sink": "learnable_sink"}
        own = {names[name]: x for name, x in keywords.items() if name in names}
        return partial(attention, is_causal=shape.causal, **own) if own else None

    return serve


def flex() -> Library:
    compiled = torch.compile(flex_attention, dynamic=False)

    def serve(shape: Shape, keywords: Keywords) -> Callable[..., Tensor] | None:
        own, cap, bias = (
            {"score_mod": keywords.get("score_mod")},
            keywords.get("softcap"),
            keywords.get("bias"),
        )
        if keywords.keys() & {"sink", "dropout_p"}:
            return None
        if cap is not None:
            own["score_mod"] = lambda s, b, h, i, j: cap * torch.tanh(s / cap)
        if bias is not None:
            own["score_mod"] = lambda s, b, h, i, j: s + bias[0, h, i, j]
        if "score_mod" in keywords and not shape.causal:  # a table overflows its default tiles' shared memory
            own["kernel_options"] = {"BLOCK_M": 64, "BLOCK_N": 64, "num_stages": 1}
        if shape.causal:
            own["block_mask"] = keywords.get("mask") or _blocks(shape, lambda b, h, i, j: j <= i)
        return partial(compiled, enable_gqa=True, **own)

    return serve


RIVALS = {"cuDNN": cudnn, "FA4": flash_attention_4, "Flex": flex}


def both_passes(
    attention: Callable[..., Tensor], inputs: list[Tensor], learned: tuple[Tensor, ...] = ()
) -> Call:
    qkv = [x.detach().requires_grad_() for x in inputs[:3]]
    return lambda: torch.autograd.grad(attention(*qkv), [*qkv, *learned], inputs[3])


def compare(options: argparse.Namespace) -> None:
    rivals = measure.find_rivals(RIVALS, options.rivals)
    columns = dict.fromkeys(("keen-attn", "plain", *rivals), ".3f") | {"speed-up": ".2f", "diff": ".0e"}
    table = Table("Softmax attention, in ms. A speed-up is over the best rival.", {"feature": 10}, columns)
    for name in (name for name in SHAPES if name in options.features):
        (inputs, _), (keywords, learned) = models.draw(shape := SHAPES[name]), feature(name, shape)
        calls = {"plain": both_passes(ours(shape, {}), inputs)}
        for who, library in ({"keen-attn": ours} | rivals).items():
            if attention := library(shape, keywords):
                calls[who] = both_passes(attention, inputs, learned)
        row = measure.in_turn_ms(calls, options.rounds)
        if best := min(row.keys() & rivals, key=row.get, default=None):
            row["speed-up"] = row[best] / row["keen-attn"]
            if "dropout_p" not in keywords:
                row["diff"] = measure.difference(calls["keen-attn"], calls[best])
        table.row(name, figures=row)


def hstu(options: argparse.Namespace) -> None:
    batch, size = hstu_cases.Batch(HSTU), (HSTU.batch, 1, HSTU.longest, HSTU.longest)
    bias = torch.randn(size, device=hstu_cases.DEVICE, dtype=torch.bfloat16, requires_grad=True)
    attention = partial(ka.hstu_attention, cu_seqlens_q=batch.cu_q, causal=True, **batch.keywords)
    inputs = [batch.q, batch.k, batch.v, batch.dout]
    calls = {
        "keen-attn": both_passes(partial(attention, bias=bias), inputs, (bias,)),
        "plain": both_passes(attention, inputs),
    }
    table = Table(
        "HSTU with a learned bias that its heads share, in ms.", {"feature": 10}, dict.fromkeys(calls, ".3f")
    )
    table.row("hstu", figures=measure.in_turn_ms(calls, options.rounds))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*SHAPES, "hstu"]
    parser.add_argument(
        "--features", nargs="+", choices=names, default=names, metavar="NAME", help="default: all"
    )
    options = measure.parse_with_rivals(parser, arguments, RIVALS)
    sections = {"softmax": partial(compare, options)} if set(options.features) - {"hstu"} else {}
    return measure.run_sections(
        sections | ({"hstu": partial(hstu, options)} if "hstu" in options.features else {})
    )


if __name__ == "__main__":
    sys.exit(main())
