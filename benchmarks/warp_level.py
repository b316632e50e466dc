"""Time the warp-level kernels beside PyTorch's FlashAttention-2 backend, which uses the same instructions.

On a Hopper, set KEEN_ATTN_ARCH=sm_120 or another GPU's name. Above head size 256 the rival is PyTorch's own
choice of kernel. Shapes and operations are those of softmax.py at length 4,096, and HSTU counts the same.
"""

import argparse
import os
import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import keen_attn as ka
import measure
import softmax
from measure import Table

LENGTH, DIMS, WIDEST_HSTU = 4096, [64, 128, 256, 512], 256


def hstu(offsets: Tensor, q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    packed = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    options = {"scaling_seqlen": LENGTH, "alpha": q.shape[-1] ** -0.5, "backend": softmax.BACKEND}
    out = ka.hstu_attention(*packed, offsets, causal=is_causal, **options)
    return out.unflatten(0, (-1, LENGTH)).transpose(1, 2)


def compare(options: argparse.Namespace) -> None:
    columns = dict.fromkeys(("softmax", "highest", "HSTU", "PyTorch"), ".0f")
    columns |= {"softmax ratio": ".2f", "HSTU ratio": ".2f", "diff": ".0e"}
    table = Table("TFLOP/s, and their ratios to PyTorch's.", {"D": 3, "mask": 6, "pass": 7}, columns)
    offsets = torch.arange(0, softmax.TOKENS + 1, LENGTH, device=softmax.DEVICE)
    for dim in options.dims:
        everyone = {"softmax": softmax.ours("high"), "PyTorch": F.scaled_dot_product_attention}
        everyone["highest"] = softmax.ours("highest")
        if dim <= WIDEST_HSTU:
            everyone["HSTU"] = partial(hstu, offsets)
            everyone["PyTorch"] = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(everyone["PyTorch"])
        inputs = softmax.draw(LENGTH, dim)
        for causal in (False, True):
            calls = {who: softmax.passes(x, inputs, is_causal=causal) for who, x in everyone.items()}
            for name in softmax.PRODUCTS:
                chosen = {who: each[name] for who, each in calls.items()}
                row = softmax.rates(chosen, name, LENGTH, causal, options.rounds)
                row |= {f"{who} ratio": row[who] / row["PyTorch"] for who in everyone}
                row["diff"] = measure.difference(chosen["softmax"], chosen["PyTorch"])
                table.row(str(dim), "causal" if causal else "full", name, figures=row)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dims", nargs="+", type=int, choices=DIMS, default=DIMS, help="default: all")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3, help="default: %(default)s")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.exit(2, "error: the benchmarks need a GPU, and PyTorch finds none\n")
    arch = os.environ.get("KEEN_ATTN_ARCH") or "this GPU"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, the kernels of {arch}")
    return measure.run_sections({"compare": partial(compare, options)})


if __name__ == "__main__":
    sys.exit(main())
