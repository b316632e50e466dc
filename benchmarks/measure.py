"""How the benchmarks measure a call, and print what they found."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor

import keen_attn as ka

_T = TypeVar("_T")

Result = Tensor | tuple[Tensor, ...]
Call = Callable[[], Result]


def gpu_ms(call: Call) -> float:
    """The median of CUDA-event timings over 100 ms, with the L2 cache flushed before each."""
    from triton.testing import do_bench  # comes with CUDA builds of torch only

    time.sleep(0.1)  # a card at its power limit would pass the last call's low clock on to this one
    return do_bench(call, return_mode="median")


def in_turn_ms(calls: Mapping[str, Call], rounds: int = 3) -> dict[str, float]:
    """Each call's median `gpu_ms`. They take turns, since a card's clock follows its temperature."""
    return _in_turn(gpu_ms, calls, rounds)


def _in_turn(clock: Callable[[Call], float], calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    times = [{name: clock(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in calls}


def long_ms(call: Call, repeats: int) -> float:
    """The median of a few CUDA-event timings, for a warm call so long that the L2 cache does not matter."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events))


def graphed(call: Call) -> Call:
    """A replay of the call from a CUDA graph. Its inputs have to outlive that."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def graph_ms(call: Call) -> float:
    return gpu_ms(graphed(call))


def host_us(calls: Mapping[str, Call], bursts: int = 200, burst: int = 25) -> dict[str, float]:
    """Each call's median host time. Bursts are too short to fill the launch queue, so none waits for it.

    The calls take turns, since a shared host's speed changes from second to second.
    """
    warm = time.perf_counter() + 0.2  # an idle processor runs at a lower clock
    while time.perf_counter() < warm:
        for call in calls.values():
            call()

    def timed(call: Call) -> float:
        call()  # another call's turn may have cleared what this one remembers
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        return (time.perf_counter() - start) / burst * 1e6

    return _in_turn(timed, calls, bursts)


def extra_mib(call: Call) -> float:
    """The peak of what a call allocates through PyTorch, less the results that it returns."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = _tensors(call())
    return (torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results)) / 2**20


def difference(call: Call, reference: Call) -> float:
    """The largest relative L2 difference between two calls' results: a fast wrong answer is no result."""
    pairs = zip(_tensors(call()), _tensors(reference()), strict=True)
    return torch.stack([(x.float() - y.float()).norm() / y.float().norm() for x, y in pairs]).max().item()


def _tensors(result: Result) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def parse_with_rivals(
    parser: argparse.ArgumentParser, arguments: list[str] | None, rivals: Mapping[str, object]
) -> argparse.Namespace:
    """Add `--rivals` and `--rounds`, parse, and name the GPU that will run the benchmark."""
    parser.add_argument("--rivals", nargs="*", choices=rivals, default=list(rivals), help="default: all")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3, help="default: %(default)s")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.exit(2, "error: the benchmarks need a GPU, and PyTorch finds none\n")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, keen-attn {ka.__version__}")
    return options


def find_rivals(loaders: Mapping[str, Callable[[], _T]], names: list[str]) -> dict[str, _T]:
    """Load the rivals of these names, and say which are not installed."""
    found = {}
    for name in names:
        try:
            found[name] = loaders[name]()
        except (ImportError, OSError) as error:
            print(f"{name} is left out: {error}")
    return found


def run_sections(sections: Mapping[str, Callable[[], None]]) -> int:
    """Run every section, even after one that no kernel serves. Return the exit status."""
    status = 0
    for name, section in sections.items():
        torch.manual_seed(0)
        try:
            section()
        except ka.UnsupportedError as error:
            print(f"error: {name}: {error}", file=sys.stderr)
            status = 1
    return status


class Table:
    """Markdown, printed row by row so that an interrupted run keeps its results."""

    def __init__(self, title: str, labels: dict[str, int], figures: dict[str, str]) -> None:
        """`labels` gives the leading columns their widths, and `figures` gives the rest their formats."""
        self.labels, self.figures = labels, figures
        self.widths = [*labels.values(), *(max(len(name), 7) for name in figures)]
        print(f"\n{title}\n")
        self._print([*labels, *figures])
        self._print(["-" * width for width in self.widths])

    def row(self, *labels: str, figures: dict[str, float]) -> None:
        cells = [
            format(figures[name], form) if name in figures else "" for name, form in self.figures.items()
        ]
        self._print([*labels, *cells])

    def _print(self, cells: list[str]) -> None:
        padded = (
            cell.ljust(width) if place < len(self.labels) else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(cells, self.widths, strict=True))
        )
        print(f"| {' | '.join(padded)} |", flush=True)
