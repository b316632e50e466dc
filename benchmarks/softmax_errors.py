"""The error of softmax attention's gradients on a GPU, beside the rivals that are present.

Each figure is the worst relative L2 error of dq, dk and dv against the fp64 oracle, for one bf16 head.
"""

import argparse
import statistics
import sys
from pathlib import Path

import torch
from torch import Tensor

import measure
import softmax
import softmax_oracle as oracles
from measure import Table

LENGTH, DIM, DTYPE = 4096, 128, torch.bfloat16
LOGIT_SIZES = [10**power for power in range(7)]


def compare(
    everyone: dict[str, softmax.Attention], inputs: list[Tensor], causal: bool = False
) -> dict[str, float]:
    inputs = [x.to(softmax.DEVICE, DTYPE) for x in inputs]
    visible = inputs[0].new_ones(len(inputs[0]), len(inputs[1]), dtype=torch.bool).tril() if causal else None
    truth, errors = oracles.oracle(*inputs, visible=visible), {}
    for who, attention in everyone.items():
        gradients = softmax.passes(attention, [x[None, None] for x in inputs], is_causal=causal)["both"]()
        errors[who] = max(oracles.errors([x[0, 0] for x in gradients], truth, DTYPE))
    return errors


def activations(everyone: dict[str, softmax.Attention], path: Path) -> None:
    heads = torch.load(path).flatten(1, 2).unbind(1)
    rows = [compare(everyone, list(head), causal=True) for head in heads]
    columns = {"worst head": ".1e", "median head": ".1e", "heads over 1%": "d"}
    table = Table(f"{len(heads)} causal heads of {heads[0].shape[1]:,} tokens.", {"": 7}, columns)
    for who in everyone:
        errors = [row[who] for row in rows]
        figures = max(errors), statistics.median(errors), sum(error > 0.01 for error in errors)
        table.row(who, figures=dict(zip(columns, figures, strict=True)))


def plot(rows: list[dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for who, marker in zip(rows[0], "os^x", strict=False):
        axes.loglog(LOGIT_SIZES, [row[who] for row in rows], marker=marker, label=who)
    axes.set(xlabel="size of the logits", ylabel="worst relative error of a gradient")
    axes.legend()
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    rivals = list(softmax.RIVALS)
    parser.add_argument("--rivals", nargs="*", choices=rivals, default=rivals, help="default: all found")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw error against logit size; needs matplotlib"
    )
    parser.add_argument("--activations", type=Path, metavar="FILE", help="from gpt2_activations.py")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.exit(2, "error: the benchmarks need a GPU, and PyTorch finds none\n")

    everyone = {precision: softmax.ours(precision) for precision in softmax.PRECISIONS}
    everyone |= measure.find_rivals(softmax.RIVALS, options.rivals)
    columns = dict.fromkeys(everyone, ".1e")
    table = Table(f"{torch.cuda.get_device_name()}, length {LENGTH:,}, D = {DIM}.", {"case": 16}, columns)
    for name, build in oracles.CASES.items():
        table.row(name, figures=compare(everyone, build(LENGTH, DIM, DTYPE)))
    table, rows = Table("Tokens near one of 16 directions.", {"logits": 9}, columns), []
    for size in LOGIT_SIZES:
        inputs = oracles.large_logits(LENGTH, DIM, DTYPE, torch.Generator().manual_seed(0), size)
        rows.append(compare(everyone, inputs))
        table.row(f"{size:,}", figures=rows[-1])
    if options.activations:
        activations(everyone, options.activations)
    if options.plot:
        plot(rows, options.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
