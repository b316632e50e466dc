"""Time keen-attn's HSTU kernels on a GPU, beside the rivals that are present.

sections:
  shapes   causal attention on five shapes, with geometric means
  masks    a window, and causal spelled as Intervals, against causal
  paged    targets over a paged cache, against the same keys unpaged
  decode   one query for each long history
  host     host time of a warm call
  memory   peak memory beyond inputs and outputs

"diff" is the largest relative L2 difference from the result being compared with.
"""

import argparse
import sys
import zipfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

import hstu_cases as cases
import hstu_rivals
import keen_attn as ka
import measure
from keen_attn.ops import repeats
from measure import Table

PASSES = ("forward", "backward", "deterministic")
RIVALS = {"FBGEMM": hstu_rivals.installed_fbgemm, "Meta": hstu_rivals.installed_meta}


def shapes(options: argparse.Namespace) -> None:
    rivals = options.found
    columns = {} if options.rivals_only else {"ms": ".3f", "TFLOP/s": ".0f"}
    columns |= {f"{rival} ms": ".3f" for rival in rivals}
    if rivals:
        columns |= {"rival TFLOP/s": ".0f"} | (
            {} if options.rivals_only else {"speed-up": ".2f", "diff": ".0e"}
        )
    table = Table("Causal, 4 heads. The rival is the faster one.", {"shape": 14, "pass": 13}, columns)
    rows = defaultdict(list)
    for shape in options.shapes:
        batch = cases.Batch(cases.SHAPES[shape])
        ours = {} if options.rivals_only else batch.passes(causal=True)
        theirs = {rival: passes(batch) for rival, passes in rivals.items()}
        for name in options.passes:
            everyone = theirs | {"ours": ours}
            times = measure.in_turn_ms({who: calls[name] for who, calls in everyone.items() if name in calls})
            ms = times.pop("ours", None)
            row = {f"{rival} ms": ms for rival, ms in times.items()}
            if times:
                best = min(times, key=times.__getitem__)
                row["rival TFLOP/s"] = batch.causal_flops(name) / times[best] / 1e9
            if ms is not None:
                row |= {"ms": ms, "TFLOP/s": batch.causal_flops(name) / ms / 1e9}
                if times:
                    row |= {
                        "speed-up": times[best] / ms,
                        "diff": measure.difference(ours[name], theirs[best][name]),
                    }
            if row:
                table.row(shape, name, figures=row)
                rows[name].append(row)
    if "forward" in rows and "backward" in rows:
        rows["both passes"] = rows["forward"] + rows["backward"]
    for name, group in rows.items():
        means = {
            column: geometric_mean(row[column] for row in group) for column in group[0] if column != "diff"
        }
        table.row("geometric mean", name, figures=means)


def masks(options: argparse.Namespace) -> None:
    batch = cases.Batch(cases.SHAPES["d128_4k"])
    causal, window = batch.passes(causal=True), batch.passes(window=(cases.WINDOW, 0))
    intervals = batch.passes(mask=batch.causal_intervals())
    columns = dict.fromkeys(("causal ms", "window ms", "Intervals ms"), ".3f")
    columns |= {"causal / window": ".2f", "Intervals / causal": ".2f", "diff": ".0e"}
    table = Table(f"Masks on d128_4k. The window is ({cases.WINDOW}, 0).", {"pass": 13}, columns)
    for name in options.passes:
        chosen = {"causal": causal[name], "window": window[name], "Intervals": intervals[name]}
        times = list(measure.in_turn_ms(chosen, 5).values())
        compared = [
            times[0] / times[1],
            times[2] / times[0],
            measure.difference(intervals[name], causal[name]),
        ]
        table.row(name, figures=dict(zip(columns, times + compared, strict=True)))


def paged(options: argparse.Namespace) -> None:
    shape, targets = cases.SERVING, cases.SERVING_TARGETS
    batch = cases.Batch(shape, queries=targets)
    mask = ka.Targets(batch.cu_q.diff())
    table = Table(
        f"{shape.batch} requests, {targets} targets over {shape.longest - targets:,} tokens, "
        f"{cases.HEADS} x {shape.head_dim}, shuffled pages of {cases.PAGE_SIZE}, replayed from a graph.",
        {"keys": 23},
        {"ms": ".4f", "/ unpaged": ".2f", "diff": ".0e"},
    )
    unpaged = batch.passes(mask=mask)["forward"]
    base = measure.graph_ms(unpaged)
    table.row("unpaged", figures={"ms": base})
    for label, beside in (("paged, targets in cache", False), ("paged, targets beside", True)):
        call = batch.paged(mask, beside)
        ms = measure.graph_ms(call)
        table.row(
            label, figures={"ms": ms, "/ unpaged": ms / base, "diff": measure.difference(call, unpaged)}
        )


def decode(options: argparse.Namespace) -> None:
    title = "One query a history, replayed from a graph. Bandwidth counts keys and values."
    table = Table(title, {"histories": 11, "heads": 7}, {"ms": ".4f", "GB/s": ".0f"})
    for shape in cases.HISTORIES:
        batch = cases.Batch(shape, queries=1)
        ms = measure.graph_ms(batch.passes(causal=True)["forward"])
        figures = {"ms": ms, "GB/s": (batch.k.nbytes + batch.v.nbytes) / ms / 1e6}
        table.row(f"{shape.batch} x {shape.longest:,}", f"{cases.HEADS} x {shape.head_dim}", figures=figures)


def host(options: argparse.Namespace) -> None:
    batch = cases.Batch(cases.SMALL)
    calls = {name: call for name, call in batch.passes(causal=True).items() if name in options.passes}
    if "forward" in calls:
        calls["forward, new shape"] = lambda: repeats.forget() or calls["forward"]()
        calls["forward, out="] = partial(calls["forward"], out=torch.empty_like(batch.q))
        leaves = [x.detach().requires_grad_() for x in (batch.q, batch.k, batch.v)]
        calls["forward, autograd"] = partial(
            ka.hstu_attention, *leaves, batch.cu_q, causal=True, **batch.keywords
        )
        calls["both, autograd"] = lambda: torch.autograd.grad(
            calls["forward, autograd"](), leaves, batch.dout
        )
    table = Table(f"Host time of a warm call on {len(batch.q):,} tokens.", {"call": 18}, {"us": ".1f"})
    for name, us in measure.host_us(calls).items():
        table.row(name, figures={"us": us})


def memory(options: argparse.Namespace) -> None:
    columns = dict.fromkeys([*options.passes, "fp32 gradients"], ".1f")
    table = Table(
        "Peak MiB beyond inputs and outputs, and an fp32 copy of dq, dk and dv.", {"shape": 14}, columns
    )
    for shape in options.shapes:
        batch = cases.Batch(cases.SHAPES[shape])
        calls = batch.passes(causal=True)
        figures = {name: measure.extra_mib(calls[name]) for name in options.passes}
        table.row(shape, figures=figures | {"fp32 gradients": 3 * 4 * batch.q.numel() / 2**20})


SECTIONS = {section.__name__: section for section in (shapes, masks, paged, decode, host, memory)}


def find_rivals(names: list[str], wheels: Path | None) -> dict[str, hstu_rivals.Rival]:
    unpacked = {"FBGEMM": partial(hstu_rivals.fbgemm_from_wheels, wheels)} if wheels else {}
    return measure.find_rivals(RIVALS | unpacked, names)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, choices in {"sections": SECTIONS, "shapes": cases.SHAPES, "passes": PASSES}.items():
        parser.add_argument(
            f"--{flag}", nargs="+", choices=choices, default=list(choices), help="default: all"
        )
    parser.add_argument(
        "--rivals", nargs="*", choices=RIVALS, default=list(RIVALS), help="default: all found"
    )
    parser.add_argument("--rivals-only", action="store_true", help="time the rivals alone; needs no CuTe DSL")
    wheels = f"{hstu_rivals.FBGEMM_WHEEL} and {hstu_rivals.RUNTIME_WHEEL}"
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help=f"load FBGEMM from {wheels} in it")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.exit(2, "error: the benchmarks need a GPU, and PyTorch finds none\n")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, keen-attn {ka.__version__}, bf16")
    sections = ["shapes"] if options.rivals_only else options.sections
    try:
        options.found = find_rivals(options.rivals, options.wheels) if "shapes" in sections else {}
    except (ValueError, zipfile.BadZipFile) as error:
        parser.exit(2, f"error: --wheels: {error}\n")
    if options.rivals_only and not options.found:
        parser.exit(2, "error: --rivals-only needs a rival: install one, or give --wheels\n")

    return measure.run_sections({name: partial(SECTIONS[name], options) for name in sections})


if __name__ == "__main__":
    sys.exit(main())
