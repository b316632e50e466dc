"""Time keen-attn's serving functions on a GPU, beside the rivals that are present.

sections:
  paged       attention_paged over a bf16 cache in pages of 16, beside FlashAttention-3
  paged-e4m3  the same over an e4m3 cache
  dense-mla   attention_paged at 576 / 512 in pages of 64, beside FlashMLA
  sparse      sparse_mla_paged over the 656-byte cache, beside FlashMLA
  sparse-584  the same over the 584-byte cache
  indexer     dsa_topk_paged, beside DeepGEMM's scores and torch.topk

Calls are replayed from CUDA graphs. A shape is requests, new tokens each, cached tokens each (0: from 1 to
32,768) and heads, and then any key heads and head size. "TB/s" counts the cached bytes that a call needs.
"diff" is the relative L2 distance from the rival's results, or for the indexer the share of other slots.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

import measure
import serving_cases as cases
import serving_rivals
from measure import Call, Table

RIVALS = {
    "FA3": serving_rivals.flash_attention_3,
    "FlashMLA": serving_rivals.flashmla,
    "DeepGEMM": serving_rivals.deepgemm,
}


def other_slots(theirs: Call, batch: cases.Indexer) -> float:
    rows = zip(batch.slots_of(theirs()).flatten(0, 1), batch().flatten(0, 1), strict=True)
    return torch.stack([~torch.isin(*pair) for pair in rows]).float().mean().item()


class Section(NamedTuple):
    draw: Callable[..., Any]  # a batch of a shape
    shapes: list[tuple[int, ...]]
    rival: str
    difference: Callable[[Call, Any], float] = measure.difference


SECTIONS = {
    "paged": Section(partial(cases.Paged, dtype=torch.bfloat16), cases.PAGED, "FA3"),
    "paged-e4m3": Section(partial(cases.Paged, dtype=cases.E4M3), cases.PAGED, "FA3"),
    "dense-mla": Section(cases.DenseMla, cases.DENSE_MLA, "FlashMLA"),
    "sparse": Section(cases.Sparse, cases.SPARSE, "FlashMLA"),
    "sparse-584": Section(partial(cases.Sparse, size=584), cases.SPARSE, "FlashMLA"),
    "indexer": Section(cases.Indexer, cases.INDEXER, "DeepGEMM", other_slots),
}


def compare(name: str, options: argparse.Namespace) -> None:
    section, gains = SECTIONS[name], []
    rivals = measure.find_rivals(RIVALS, [x for x in options.rivals if x == section.rival])
    columns = dict.fromkeys(("keen-attn", *rivals), ".1f") | {"TB/s": ".2f", "speed-up": ".2f", "diff": ".0e"}
    table = Table(f"{name}, in us.", {"shape": 26}, columns)
    for shape in section.shapes:
        batch = section.draw(*shape)
        calls = {"keen-attn": batch} | {who: rival(batch) for who, rival in rivals.items()}
        times = measure.in_turn_ms({who: measure.graphed(x) for who, x in calls.items()}, options.rounds)
        row = {who: 1e3 * ms for who, ms in times.items()}
        row["TB/s"] = batch.read_bytes() / row["keen-attn"] / 1e6
        for who in rivals:
            gains.append(row[who] / row["keen-attn"])
            row |= {"speed-up": gains[-1], "diff": section.difference(calls[who], batch)}
        table.row(", ".join(map(str, shape)), figures=row)
    if gains:
        table.row("geometric mean", figures={"speed-up": geometric_mean(gains)})


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="default: all"
    )
    options = measure.parse_with_rivals(parser, arguments, RIVALS)
    return measure.run_sections({name: partial(compare, name, options) for name in options.sections})


if __name__ == "__main__":
    sys.exit(main())
