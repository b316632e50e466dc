"""Time keen-attn's softmax attention on a GPU, beside the rivals that are present.

sections:
  shapes   three head sizes at four lengths, with geometric means
  sink     every row peaked on one key, against random inputs
  padding  a boolean padding mask, beside PyTorch's own choice of kernel
  groups   the backward with fewer key heads, beside the same
  host     the host time of a call on 64 tokens, beside the same

Inputs are bf16, with 16,384 tokens a batch and 2,048 features a token. "both" is forward and backward.
"diff" is the largest relative L2 difference from the result being compared with.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import keen_attn as ka
import measure
from keen_attn.ops import repeats
from measure import Call, Table

DEVICE, BACKEND, TOKENS, WIDTH = "cuda", "cute", 16384, 2048
DIMS = [64, 128, 256]
LENGTHS = [(1024, False), (4096, False), (4096, True), (16384, True)]  # and whether they are causal
KEY_HEADS = (16, 8, 4, 1)
PRECISIONS = ("high", "highest")
PRODUCTS = {"forward": 2, "both": 7}

Attention = Callable[..., Tensor]  # takes q, k and v as [B, H, S, D], and `is_causal`


def cudnn() -> Attention:
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(F.scaled_dot_product_attention)


def flash_attention_4() -> Attention:
    from flash_attn.cute import flash_attn_func

    def attention(*qkv: Tensor, is_causal: bool, **keywords: Any) -> Tensor:
        return flash_attn_func(*(x.transpose(1, 2) for x in qkv), causal=is_causal, **keywords)[0].transpose(
            1, 2
        )

    return attention


def ffpa() -> Attention:
    """It serves heads above 256, which the others do not."""
    from ffpa_attn import ffpa_attn_func

    return partial(ffpa_attn_func, backend="cutedsl")


RIVALS = {"cuDNN": cudnn, "FA4": flash_attention_4, "ffpa": ffpa}


def ours(precision: str) -> Attention:
    return partial(ka.scaled_dot_product_attention, precision=precision, backend=BACKEND)


def draw(length: int, dim: int) -> list[Tensor]:
    """q, k, v and dout, stored as a projection leaves them: with the heads of a token together."""
    shape = TOKENS // length, length, WIDTH // dim, dim
    return [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).transpose(1, 2) for _ in range(4)]


def passes(attention: Attention, inputs: list[Tensor], **keywords: Any) -> dict[str, Call]:
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    return {
        "forward": partial(attention, *inputs[:3], **keywords),
        "both": lambda: torch.autograd.grad(attention(*leaves, **keywords), leaves, inputs[3]),
    }


def rates(calls: dict[str, Call], name: str, length: int, causal: bool, rounds: int) -> dict[str, float]:
    """Each call's TFLOP/s in the pass of that name."""
    flops = PRODUCTS[name] * TOKENS * length * WIDTH * (1 if causal else 2)
    return {who: flops / ms / 1e9 for who, ms in measure.in_turn_ms(calls, rounds).items()}


def shapes(options: argparse.Namespace) -> None:
    rivals = measure.find_rivals(RIVALS, options.rivals)
    everyone = {precision: ours(precision) for precision in options.precisions} | rivals
    table = Table(
        "TFLOP/s. The backward counts 2.5 times the forward's operations, and causal attention half.",
        {"D": 3, "length": 14, "pass": 7},
        dict.fromkeys(everyone, ".0f") | ({"diff": ".0e"} if rivals else {}),
    )
    rows = defaultdict(list)
    for dim in options.dims:
        for length, causal in LENGTHS:
            inputs = draw(length, dim)
            calls = {who: passes(attention, inputs, is_causal=causal) for who, attention in everyone.items()}
            for name in PRODUCTS:
                chosen = {who: each[name] for who, each in calls.items()}
                row = rates(chosen, name, length, causal, options.rounds)
                rows[name].append(row)
                if rivals:
                    row = row | {
                        "diff": measure.difference(*(chosen[next(iter(x))] for x in (everyone, rivals)))
                    }
                table.row(str(dim), f"{length:,}{' causal' * causal}", name, figures=row)
    for name, group in rows.items():
        means = {who: geometric_mean(row[who] for row in group) for who in everyone}
        table.row("", "geometric mean", name, figures=means)


def sink(options: argparse.Namespace) -> None:
    length, dim = LENGTHS[1][0], DIMS[1]
    random, peaked = draw(length, dim), draw(length, dim)
    peaked[0][..., 0], peaked[1][..., 0] = 8, 0
    peaked[1][..., length // 2, 0] = 20 * dim**0.5 / 8  # a logit of 20
    columns = {"random ms": ".3f", "sink ms": ".3f", "sink / random": ".2f"}
    table = Table(f"Both passes at length {length:,} and D = {dim}.", {"precision": 9}, columns)
    for precision in options.precisions:
        calls = (passes(ours(precision), inputs)["both"] for inputs in (random, peaked))
        times = measure.in_turn_ms(dict(zip(columns, calls, strict=False)), options.rounds)
        table.row(precision, figures=times | {"sink / random": times["sink ms"] / times["random ms"]})


def padding(options: argparse.Namespace) -> None:
    length, dim = LENGTHS[1][0], DIMS[1]
    inputs = draw(length, dim)
    real = torch.linspace(length, length / 2, TOKENS // length, device=DEVICE)[:, None, None, None]
    mask = torch.arange(length, device=DEVICE) < real
    functions = {"ms": ours(options.precisions[0]), "PyTorch ms": F.scaled_dot_product_attention}
    calls = {who: passes(function, inputs, attn_mask=mask) for who, function in functions.items()}
    title = f"D = {dim}. Sequences of {length:,} keep from all to half of their keys."
    table = Table(title, {"pass": 7}, dict.fromkeys(functions, ".3f") | {"speed-up": ".2f", "diff": ".0e"})
    for name in ("forward", "both"):
        chosen = {who: each[name] for who, each in calls.items()}
        times = measure.in_turn_ms(chosen, options.rounds)
        compared = {
            "speed-up": times["PyTorch ms"] / times["ms"],
            "diff": measure.difference(*chosen.values()),
        }
        table.row(name, figures=times | compared)


def groups(options: argparse.Namespace) -> None:
    length, dim = LENGTHS[1][0], DIMS[1]
    q, k, v, dout = draw(length, dim)
    functions = {"ms": ours(options.precisions[0]), "PyTorch ms": F.scaled_dot_product_attention}
    title = f"The causal backward at length {length:,}, with {q.shape[1]} query heads of {dim}."
    table = Table(title, {"key heads": 9}, dict.fromkeys(functions, ".3f") | {"diff": ".0e"})
    for heads in (count for count in KEY_HEADS if count <= q.shape[1]):
        leaves = [x.clone().requires_grad_() for x in (q, k[:, :heads], v[:, :heads])]
        outs = {who: x(*leaves, is_causal=True, enable_gqa=True) for who, x in functions.items()}
        calls = {
            who: partial(torch.autograd.grad, x, leaves, dout, retain_graph=True) for who, x in outs.items()
        }
        times = measure.in_turn_ms(calls, options.rounds)
        table.row(str(heads), figures=times | {"diff": measure.difference(*calls.values())})


def host(options: argparse.Namespace) -> None:
    inputs = list(torch.randn(4, 1, 4, 64, 64, dtype=torch.bfloat16, device=DEVICE))
    functions = {
        "attention": partial(ka.attention, backend=BACKEND),
        "drop-in": ours("high"),
        "PyTorch": F.scaled_dot_product_attention,
    }
    table = Table("Host time of a warm call, in us.", {"call": 19}, dict.fromkeys(functions, ".1f"))
    calls = {who: passes(function, inputs) for who, function in functions.items()}
    for name in PRODUCTS:
        table.row(name, figures=measure.host_us({who: each[name] for who, each in calls.items()}))
    anew = {who: lambda each=each: repeats.forget() or each["forward"]() for who, each in calls.items()}
    table.row("forward, new layout", figures=measure.host_us(anew))


SECTIONS = {section.__name__: section for section in (shapes, sink, padding, groups, host)}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, choices in {"sections": SECTIONS, "precisions": PRECISIONS}.items():
        parser.add_argument(
            f"--{flag}", nargs="+", choices=choices, default=list(choices), help="default: all"
        )
    parser.add_argument(
        "--dims", nargs="+", type=int, choices=[*DIMS, 512], default=DIMS, help="default: %(default)s"
    )
    parser.add_argument(
        "--rivals", nargs="*", choices=RIVALS, default=["cuDNN", "FA4"], help="default: %(default)s"
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3, help="default: %(default)s")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.exit(2, "error: the benchmarks need a GPU, and PyTorch finds none\n")

    versions = (
        f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}, keen-attn {ka.__version__}"
    )
    print(f"{torch.cuda.get_device_name()}, {versions}")
    return measure.run_sections({name: partial(SECTIONS[name], options) for name in options.sections})


if __name__ == "__main__":
    sys.exit(main())
