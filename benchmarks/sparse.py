"""Time keen-attn's sparse MLA and the indexer's loss on a GPU, beside the rivals that are present.

sections:
  forward   sparse MLA, beside FlashMLA
  backward  sparse MLA, with and without deterministic=True, beside cuDNN
  decode    the forward of a few queries in a CUDA graph, beside FlashMLA
  loss      both passes of the indexer's loss, beside both of sparse MLA
  warmup    both passes of the warm-up loss, on one causal sequence and on packed ones: time and scratch
  layer     a GLM-5 layer on one causal sequence (top-k, attention, loss, backward): time and peak memory

"overlap" is the fraction of a query's ids that the query before it has too. "difference" is the relative L2
distance between the rival's results and ours.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

import keen_attn as ka
import measure
import sparse_cases as cases
import sparse_rivals
from measure import Call, Table
from sparse_cases import Batch
from sparse_rivals import Rival

RIVALS = {"FlashMLA": sparse_rivals.flashmla, "cuDNN": sparse_rivals.cudnn}
LABELS = {"heads": 5, "ids": 11}


def forward(options: argparse.Namespace) -> None:
    rivals = find_rival("FlashMLA", options)
    table = Table(
        f"Forward, {shape()}.", LABELS, {"overlap": ".2f", "ms": ".2f", "TFLOP/s": ".0f"} | columns(rivals)
    )
    for labels, batch in batches(options.heads, options):
        table.row(*labels, figures=race(batch, {"ms": batch.forward}, rivals, batch.flops(backward=False)))


def backward(options: argparse.Namespace) -> None:
    rivals = find_rival("cuDNN", options)
    formats = {"overlap": ".2f", "ms": ".2f", "TFLOP/s": ".0f", "deterministic ms": ".2f"}
    table = Table(f"Backward, {shape()}.", LABELS, formats | columns(rivals))
    for labels, batch in batches(options.heads, options):
        ours = {
            "ms": batch.prepare_backward(),
            "deterministic ms": batch.prepare_backward(deterministic=True),
        }
        table.row(*labels, figures=race(batch, ours, rivals, batch.flops(backward=True)))


def decode(options: argparse.Namespace) -> None:
    rivals = find_rival("FlashMLA", options)
    title = f"Forward over {cases.DECODE_KEYS:,} keys, replayed from a graph."
    table = Table(title, {"heads": 5, "queries": 7}, {"us": ".1f"} | columns(rivals, "us"))
    for heads in options.heads:
        for queries in cases.DECODE_QUERIES:
            batch = Batch(queries, cases.DECODE_KEYS, heads, "random")
            figures = {"us": 1e3 * measure.graph_ms(batch.forward)}
            for name, rival in rivals.items():
                theirs = rival(batch)
                us = figures[f"{name} us"] = 1e3 * measure.graph_ms(theirs)
                figures["ours / theirs"] = figures["us"] / us
                figures["difference"] = measure.difference(theirs, batch.forward)
            table.row(str(heads), str(queries), figures=figures)


def loss(options: argparse.Namespace) -> None:
    table = Table(
        f"Both passes, {shape()}, {cases.INDEX_HEADS} index heads.",
        LABELS,
        dict.fromkeys(["loss ms", "attention ms", "loss / attention"], ".2f"),
    )
    for labels, batch in batches([cases.LAYER_HEADS], options):
        calls = {"loss ms": batch.train_indexer, "attention ms": batch.train_attention}
        times = measure.in_turn_ms({name: partial(call, batch.ids) for name, call in calls.items()})
        table.row(*labels, figures=times | {"loss / attention": times["loss ms"] / times["attention ms"]})


def warmup(options: argparse.Namespace) -> None:
    table = Table(
        f"The warm-up loss of {cases.LAYER_HEADS} heads of {cases.WARMUP_DIM} with their own keys, and "
        f"{cases.INDEX_HEADS} index heads. Scratch is the peak beyond inputs and gradients.",
        {"tokens": 7, "document": 8},
        {"ms": ".1f", "forward ms": ".1f", "TFLOP/s": ".0f", "scratch GiB": ".2f"},
    )
    for tokens in options.tokens or cases.WARMUP_TOKENS:
        for document in dict.fromkeys((tokens, min(tokens, cases.PACKED_DOCUMENT))):
            with unless_too_large(tokens):
                figures = measure_warmup(cases.Warmup(tokens, document), options.repeats)
                table.row(f"{tokens:,}", f"{document:,}", figures=figures)


def layer(options: argparse.Namespace) -> None:
    table = Table(
        f"A layer of {cases.LAYER_HEADS} heads and {cases.INDEX_HEADS} index heads. Peaks count inputs.",
        {"tokens": 7},
        dict.fromkeys(["ms", "top-k ms", "attention ms", "loss ms"], ".1f")
        | {"peak GiB": ".2f", "KiB a token": ".1f"},
    )
    for tokens in options.tokens or cases.LAYER_TOKENS:
        with unless_too_large(tokens):
            table.row(f"{tokens:,}", figures=measure_layer(tokens, options.repeats))


SECTIONS = {section.__name__: section for section in (forward, backward, decode, loss, warmup, layer)}


@contextmanager
def unless_too_large(tokens: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        print(f"{tokens:,} tokens are left out: they do not fit in this GPU's memory", file=sys.stderr)


def measure_warmup(batch: cases.Warmup, repeats: int) -> dict[str, float]:
    scratch = measure.extra_mib(batch.train) / 2**10  # which also compiles the kernels
    ms, forward_ms = (measure.long_ms(call, repeats) for call in (batch.train, batch.forward))
    return {"ms": ms, "forward ms": forward_ms, "TFLOP/s": batch.flops() / ms / 1e9, "scratch GiB": scratch}


def measure_layer(tokens: int, repeats: int) -> dict[str, float]:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    batch = Batch(tokens, tokens, cases.LAYER_HEADS, None)
    batch.layer()  # which also compiles the kernels
    peak = torch.cuda.max_memory_allocated() - before
    ids = batch.select()
    calls = {
        "ms": batch.layer,
        "top-k ms": batch.select,
        "attention ms": partial(batch.train_attention, ids),
        "loss ms": partial(batch.train_indexer, ids),
    }
    times = {name: measure.long_ms(call, repeats) for name, call in calls.items()}
    return times | {"peak GiB": peak / 2**30, "KiB a token": peak / tokens / 2**10}


def shape() -> str:
    return f"{cases.QUERIES:,} queries over {cases.KEYS:,} keys"


def batches(head_counts: list[int], options: argparse.Namespace) -> Iterator[tuple[tuple[str, str], Batch]]:
    for heads in head_counts:
        for pattern in options.ids:
            yield (str(heads), pattern), Batch(cases.QUERIES, cases.KEYS, heads, pattern)


def find_rival(name: str, options: argparse.Namespace) -> dict[str, Rival]:
    """The rival by its name, or nothing if it is absent or unwanted."""
    return measure.find_rivals(RIVALS, [name] if name in options.rivals else [])


def columns(rivals: dict[str, Rival], unit: str = "ms") -> dict[str, str]:
    times = {f"{name} {unit}": ".2f" for name in rivals}
    return times | {"ours / theirs": ".2f", "difference": ".1e"} if rivals else {}


def race(batch: Batch, ours: dict[str, Call], rivals: dict[str, Rival], flops: int) -> dict[str, float]:
    """Time our calls and the rival's in turn, and compare it with the one named "ms"."""
    theirs = {f"{name} ms": rival(batch) for name, rival in rivals.items()}
    figures = measure.in_turn_ms(ours | theirs)
    for name, call in theirs.items():
        figures["ours / theirs"] = figures["ms"] / figures[name]
        figures["difference"] = measure.difference(call, ours["ms"])
    return figures | {"overlap": cases.overlap(batch.ids), "TFLOP/s": flops / figures["ms"] / 1e9}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="default: all")
    add("--heads", nargs="+", type=int, default=cases.HEADS, help="of sparse MLA alone; default: %(default)s")
    add("--ids", nargs="+", choices=cases.PATTERNS, default=cases.PATTERNS, help="default: all")
    add(
        "--tokens",
        nargs="+",
        type=int,
        help=f"default: {cases.WARMUP_TOKENS} for warmup, {cases.LAYER_TOKENS} for layer",
    )
    add("--rivals", nargs="*", choices=RIVALS, default=list(RIVALS), help="default: all found")
    add("--repeats", type=int, default=3, help="timings of a long call; default: %(default)s")
    options = parser.parse_args(arguments)
    for flag, values in {
        "heads": options.heads,
        "tokens": options.tokens or [1],
        "repeats": [options.repeats],
    }.items():
        if min(values) < 1:
            parser.error(f"--{flag} must be at least 1, got {min(values)}")
    if not torch.cuda.is_available():
        parser.exit(2, "error: the benchmarks need a GPU, and PyTorch finds none\n")

    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, keen-attn {ka.__version__}, "
        f"bf16, head size {cases.HEAD_DIM} / {cases.VALUE_DIM}, {cases.TOPK:,} ids a query"
    )
    return measure.run_sections({name: partial(SECTIONS[name], options) for name in options.sections})


if __name__ == "__main__":
    sys.exit(main())
