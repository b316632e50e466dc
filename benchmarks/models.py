"""Time softmax attention on the shapes of real models, beside cuDNN and FlashAttention-4.

Inputs are bf16, and every call has default arguments. Calls are replayed from CUDA graphs, so that no host
time counts. "diff" is the largest relative L2 difference from the best rival's results.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor

import keen_attn as ka
import measure
import softmax
from measure import Call, Table


class Shape(NamedTuple):
    batch: int  # 0 packs `queries` tokens into sequences whose mean length is about `keys`
    heads: int
    key_heads: int
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    causal: bool = False
    window: tuple[int, int] | None = None


TRAINING = {
    "llama_8k": Shape(2, 32, 8, 8192, 8192, 128, 128, True),
    "qwen_2k": Shape(8, 28, 4, 2048, 2048, 128, 128, True),
    "mla_192": Shape(1, 32, 32, 8192, 8192, 192, 128, True),
    "window_128": Shape(2, 64, 8, 8192, 8192, 64, 64, True, (127, 0)),
    "window_1024_d256": Shape(2, 16, 8, 8192, 8192, 256, 256, True, (1023, 0)),
    "phi_96": Shape(4, 32, 32, 4096, 4096, 96, 96, True),
    "siglip_72": Shape(32, 16, 16, 729, 729, 72, 72),
    "vit_197": Shape(256, 12, 12, 197, 197, 64, 64),
    "bert_512": Shape(64, 12, 12, 512, 512, 64, 64),
    "bert_128": Shape(256, 12, 12, 128, 128, 64, 64),
    "flux": Shape(1, 24, 24, 4608, 4608, 128, 128),
    "cross_77": Shape(8, 10, 10, 4096, 77, 64, 64),
    "packed_600": Shape(0, 32, 8, 32768, 600, 128, 128, True),
    "packed_150": Shape(0, 32, 8, 32768, 150, 128, 128, True),
}
DECODING = {
    "decode_1x32k": Shape(1, 32, 8, 1, 32768, 128, 128),
    "decode_32x4k": Shape(32, 32, 8, 1, 4096, 128, 128),
    "decode_128x1k": Shape(128, 32, 8, 1, 1024, 128, 128),
}

# Takes a shape and any offsets. It gives a function of q, k and v, or None if it does not serve the shape.
Library = Callable[[Shape, Tensor | None], Callable[..., Tensor] | None]


def ours(shape: Shape, offsets: Tensor | None) -> Callable[..., Tensor]:
    options = {"causal": shape.causal, "window": shape.window, "backend": softmax.BACKEND}
    if offsets is None:
        return partial(ka.attention, **options)
    return lambda *qkv: ka.attention_packed(*qkv, offsets, **options)


def cudnn() -> Library:
    def serve(shape: Shape, offsets: Tensor | None) -> Callable[..., Tensor] | None:
        if shape.window or offsets is not None:
            return None
        return partial(softmax.RIVALS["cuDNN"](), is_causal=shape.causal, enable_gqa=True)

    return serve


def flash_attention_4() -> Library:
    from flash_attn.cute import flash_attn_varlen_func

    def serve(shape: Shape, offsets: Tensor | None) -> Callable[..., Tensor]:
        options = {"window_size": shape.window or (None, None)}
        if offsets is None:
            return partial(softmax.RIVALS["FA4"](), is_causal=shape.causal, **options)
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets)
        options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), int(offsets.diff().max()))
        return lambda *qkv: flash_attn_varlen_func(*qkv, causal=shape.causal, **options)[0]

    return serve


RIVALS = {"cuDNN": cudnn, "FA4": flash_attention_4}


def draw(shape: Shape) -> tuple[list[Tensor], Tensor | None]:
    """q, k, v and dout, with the heads of a token together, and any offsets. Lengths are log-normal."""
    batch, heads, key_heads, queries, keys, head_dim, value_dim = shape[:7]
    randn = partial(torch.randn, dtype=torch.bfloat16, device=softmax.DEVICE)
    features = (heads, head_dim), (key_heads, head_dim), (key_heads, value_dim), (heads, value_dim)
    if batch:
        pairs = zip((queries, keys, keys, queries), features, strict=True)
        return [randn(batch, rows, *each).transpose(1, 2) for rows, each in pairs], None
    normal = torch.randn(queries, generator=torch.Generator().manual_seed(0))
    ends = (normal.exp() * keys / 1.65).clamp(1, 8192).long().cumsum(0)
    offsets = torch.tensor([0, *ends[ends < queries], queries], dtype=torch.int32, device=softmax.DEVICE)
    return [randn(queries, *each) for each in features], offsets


def compare(title: str, shapes: dict[str, Shape], name_of_pass: str, options: argparse.Namespace) -> None:
    rivals = measure.find_rivals(RIVALS, options.rivals)
    columns = dict.fromkeys(("keen-attn", *rivals), ".3f") | {"speed-up": ".2f", "diff": ".0e"}
    table, gains = Table(f"{title}, in ms. A speed-up is over the best rival.", {"shape": 16}, columns), []
    for name, shape in shapes.items():
        inputs, offsets = draw(shape)
        calls: dict[str, Call] = {}
        for who, library in ({"keen-attn": ours} | rivals).items():
            if attention := library(shape, offsets):
                calls[who] = softmax.passes(attention, inputs)[name_of_pass]
        row = measure.in_turn_ms({who: measure.graphed(call) for who, call in calls.items()}, options.rounds)
        if best := min(row.keys() & rivals, key=row.get, default=None):
            gains.append(row[best] / row["keen-attn"])
            row |= {"speed-up": gains[-1], "diff": measure.difference(calls["keen-attn"], calls[best])}
        table.row(name, figures=row)
    if gains:
        table.row("geometric mean", figures={"speed-up": geometric_mean(gains)})


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*TRAINING, *DECODING]
    parser.add_argument(
        "--shapes", nargs="+", choices=names, default=names, metavar="NAME", help="default: all"
    )
    options = measure.parse_with_rivals(parser, arguments, RIVALS)
    sections = {}
    for title, shapes, name_of_pass in (
        ("Training, both passes", TRAINING, "both"),
        ("Decoding", DECODING, "forward"),
    ):
        if chosen := {name: shape for name, shape in shapes.items() if name in options.shapes}:
            sections[title] = partial(compare, title, chosen, name_of_pass, options)
    return measure.run_sections(sections)


if __name__ == "__main__":
    sys.exit(main())
