"""Count, from their SASS and with no GPU, the cycles that one step of each Blackwell sweep asks of an SM.

A step is one that no mask cuts, and in which no row maximum moves. An SM of a B200 is taken to do 8,192
operations on the tensor cores, 16 exponentials, 128 bytes of shared memory and 4 instructions in a cycle. A
product of 64 rows takes as long as one of 128, and a left operand in tensor memory costs nothing to read.
These are lower bounds, with no latency, no wait for L2, and nothing that is done once for a tile of rows.
"""

import argparse
import re
import sys
from dataclasses import replace
from pathlib import Path

import networkx as nx
import torch

import disassembly
from keen_attn.kernels.launch import hstu, softmax
from keen_attn.kernels.launch.attention import make_spec
from keen_attn.kernels.launch.program import Program
from keen_attn.kernels.specs.attention import AttentionSpec
from measure import Table

TARGET, DIMS = "sm_100a", [64, 128, 256, 512]
UNITS = ("tensor", "exponential", "shared", "issue")


def weighting_loop(listing: str, scores: int) -> list[str]:
    """The shortest way round a loop in which a thread loads and weighs this many scores."""
    graph, rounds = disassembly.control_flow(listing), []
    for start in (at for at, text in graph.nodes(data="text") if text.startswith("LDTM")):
        if nx.has_path(graph, start + 16, start):
            texts = [graph.nodes[at]["text"] for at in nx.shortest_path(graph, start + 16, start)]
            if any(text.startswith("STTM") for text in texts) and 2 * _exponentials(texts) >= scores:
                rounds.append(texts)
    return min(rounds, key=len)


def _exponentials(texts: list[str]) -> int:
    return sum(bool(re.search(r"MUFU\.(EX2|TANH)", text)) for text in texts)


def products(listing: str) -> list[tuple[int, int, bool]]:
    """Of each instruction in the loop of products: its rows, its columns, and if its left side is shared."""
    graph, constants, found = disassembly.control_flow(listing), {}, []
    looping = set().union(*(loop for loop in nx.strongly_connected_components(graph) if len(loop) > 1))
    for at, text in graph.nodes(data="text"):
        # Short of uniform registers, the assembler parks a shape in an ordinary one.
        if move := re.fullmatch(r"(?:U?MOV|R2UR)\S* (U?R\d+), (\w+)\S*", text):
            constants[move[1]] = int(move[2], 16) if move[2].startswith("0x") else constants.get(move[2])
        if at in looping and (product := re.search(r"UTCHMMA (\w+)\[.*idesc\[(UR\d+)\]", text)):
            shape = constants[product[2]]
            found.append(((shape >> 24 & 31) * 16, (shape >> 17 & 63) * 8, product[1] == "gdesc"))
    return found


def count(spec: AttentionSpec) -> dict[str, float]:
    """For a spec with one sweep."""
    (sweep,), (listing,) = (
        spec.sweeps,
        (x.sass for x in disassembly.kernels(Program(spec), TARGET) if "STTM" in x.sass),
    )
    threads = 32 * sweep.compute_warps
    scores = sweep.tile_rows * sweep.tile_columns // threads
    loop, instructions = weighting_loop(listing, scores), products(listing)
    values = spec.value_dim // (1 if sweep.differentiates else sweep.slices)
    copied = 2 * sweep.tile_columns * (spec.head_dim + values)
    return {
        "tensor": sum(columns / 2 for _, columns, _ in instructions),
        "exponential": _exponentials(loop) * threads / 16,
        "shared": (copied + sum(32 * (columns + rows * left) for rows, columns, left in instructions)) / 128,
        "issue": len(loop) * sweep.compute_warps / 4,
        "instructions a score": len(loop) / scores,
    }


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dims", nargs="+", type=int, choices=DIMS, default=DIMS, help="default: all")
    parser.add_argument("--rival", type=Path, help="the cubin of a forward whose threads weigh 128 scores")
    options = parser.parse_args(arguments)
    labels = {"weighting": 9, "D": 3, "sweep": 11, "tile": 9, "limit": 19}
    table = Table("Cycles of a step.", labels, dict.fromkeys(UNITS, ".0f") | {"instructions a score": ".2f"})
    for name, launcher in (("HSTU", hstu), ("softmax", softmax)):
        for dim in (
            dim for dim in options.dims if not launcher.unsupported(TARGET, torch.bfloat16, dim, dim)
        ):
            for backward in (False, True):
                spec = make_spec(launcher.variant_of(torch.bfloat16, dim, dim, "band", backward), TARGET)
                for sweep in spec.long or spec.sweeps:
                    row = count(replace(spec, sweeps=(sweep,), long=()))
                    limit = ", ".join(unit for unit in UNITS if row[unit] == max(map(row.get, UNITS)))
                    outputs = "+".join(sweep.outputs) + f", {sweep.slices} x" * (sweep.slices > 1)
                    tile = f"{sweep.tile_rows} x {sweep.tile_columns}"
                    table.row(name, str(dim), outputs, tile, limit, figures=row)
    if options.rival:
        loop = weighting_loop(disassembly.run_tool("nvdisasm", "--print-code", options.rival), 128)
        print(f"\nThe rival has {len(loop) / 128:.2f} instructions a score, and {_exponentials(loop)} MUFU")
    return 0


if __name__ == "__main__":
    sys.exit(main())
