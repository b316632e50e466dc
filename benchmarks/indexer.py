"""Time keen-attn's DSA indexer on a GPU, beside the rivals that are present.

sections:
  shapes    the last tokens of one causal sequence, at three lengths
  memory    peak memory beyond the inputs, the ids included
  patterns  scores that rise, fall, are constant, cluster in value or come in bursts, against random ones
  decode    few queries over many keys in a CUDA graph, beside PyTorch's product and topk

"shared" is the fraction of our ids that the rival chose too, on sampled rows. Rounding keeps it below 1.
"""

import argparse
import sys
from functools import partial

import torch
from torch import Tensor

import indexer_cases as cases
import indexer_rivals
import keen_attn as ka
import measure
from indexer_cases import Batch
from measure import Table

RIVALS = {"PyTorch": indexer_rivals.pytorch, "DeepGEMM": indexer_rivals.deepgemm}


def shapes(options: argparse.Namespace) -> None:
    rivals = measure.find_rivals(RIVALS, options.rivals)
    table = Table(
        f"{cases.QUERIES:,} causal queries.",
        {"keys": 7, "dtype": 5, "indexer": 22},
        {"ms": ".2f", "TFLOP/s": ".0f", "/ ours": ".2f", "shared": ".3f"},
    )
    for keys in options.keys:
        for dtype in options.dtypes:
            batch = Batch(cases.QUERIES, keys, dtype)
            calls = {"keen-attn": batch.select}
            for rival in rivals.values():
                calls |= rival(batch)
            for name, call in calls.items():
                ids = call()
                ms = measure.long_ms(call, options.repeats)
                figures = {"ms": ms, "TFLOP/s": batch.flops() / ms / 1e9}
                if name == "keen-attn":
                    our_ms, our_ids = ms, ids
                else:
                    figures |= {"/ ours": ms / our_ms} | (
                        {"shared": shared(our_ids, ids)} if ids.numel() else {}
                    )
                table.row(f"{keys:,}", dtype, name, figures=figures)


def memory(options: argparse.Namespace) -> None:
    ids_gib = 4 * cases.QUERIES * cases.TOPK / 2**30
    title = f"Peak GiB beyond the inputs. The ids take {ids_gib:.3f}."
    table = Table(title, {"keys": 7}, dict.fromkeys(options.dtypes, ".3f"))
    for keys in options.keys:
        figures = {
            dtype: ids_gib + measure.extra_mib(Batch(cases.QUERIES, keys, dtype).select) / 1024
            for dtype in options.dtypes
        }
        table.row(f"{keys:,}", figures=figures)


def patterns(options: argparse.Namespace) -> None:
    title = f"{cases.QUERIES:,} causal queries over {cases.PATTERN_KEYS:,} keys."
    table = Table(title, {"dtype": 5, "scores": 9}, {"ms": ".2f", "/ random": ".2f"})
    for dtype in options.dtypes:
        times = {}
        for pattern in (None, *cases.PATTERNS):
            batch = Batch(cases.QUERIES, cases.PATTERN_KEYS, dtype, pattern)
            batch.select()
            ms = times[pattern] = measure.long_ms(batch.select, options.repeats)
            table.row(dtype, pattern or "random", figures={"ms": ms, "/ random": ms / times[None]})


def decode(options: argparse.Namespace) -> None:
    queries, keys = cases.DECODE
    table = Table(
        f"{queries} queries over {keys:,} keys, replayed from a graph. PyTorch gets the same values in bf16.",
        {"dtype": 5},
        {"us": ".1f", "PyTorch us": ".1f", "speed-up": ".2f", "shared": ".3f"},
    )
    for dtype in options.dtypes:
        batch = Batch(queries, keys, dtype)
        operands = (x.bfloat16() for x in (batch.q, batch.k, batch.weights))
        theirs = partial(indexer_rivals.product_and_topk, *operands, batch.ends)
        us, their_us = (1e3 * measure.graph_ms(call) for call in (batch.select, theirs))
        figures = {"us": us, "PyTorch us": their_us, "speed-up": their_us / us}
        table.row(dtype, figures=figures | {"shared": shared(batch.select(), theirs())})


SECTIONS = {section.__name__: section for section in (shapes, memory, patterns, decode)}


def shared(ours: Tensor, theirs: Tensor) -> float:
    """A fast wrong answer is no result."""
    step = max(len(ours) // 16, 1)
    found = [torch.isin(x[x >= 0], y) for x, y in zip(ours[::step], theirs[::step].int(), strict=True)]
    return torch.cat(found).float().mean().item()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="default: all"
    )
    parser.add_argument(
        "--keys", nargs="+", type=int, default=cases.KEYS, help="for shapes and memory; default: %(default)s"
    )
    parser.add_argument(
        "--dtypes", nargs="+", choices=cases.DTYPES, default=["bf16", "e4m3"], help="default: %(default)s"
    )
    parser.add_argument(
        "--rivals", nargs="*", choices=RIVALS, default=list(RIVALS), help="for shapes; default: all found"
    )
    parser.add_argument("--repeats", type=int, default=3, help="timings of a long call; default: %(default)s")
    options = parser.parse_args(arguments)
    if min(options.keys) < cases.QUERIES:
        parser.error(f"--keys must be at least the {cases.QUERIES} queries, got {min(options.keys)}")
    if options.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {options.repeats}")
    if not torch.cuda.is_available():
        parser.exit(2, "error: the benchmarks need a GPU, and PyTorch finds none\n")

    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, keen-attn {ka.__version__}, "
        f"{cases.HEADS} heads of {cases.HEAD_DIM}, top {cases.TOPK:,}"
    )
    return measure.run_sections({name: partial(SECTIONS[name], options) for name in options.sections})


if __name__ == "__main__":
    sys.exit(main())
