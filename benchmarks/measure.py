"""How the benchmarks measure a call, and print what they found."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

Result = Tensor | tuple[Tensor, ...]
Call = Callable[[], Result]


def gpu_ms(call: Call) -> float:
    """The median of CUDA-event timings over 100 ms, with the L2 cache flushed before each."""
    from triton.testing import do_bench  # comes with CUDA builds of torch only

    return do_bench(call, return_mode="median")


def host_us(call: Call, bursts: int = 40, burst: int = 25) -> float:
    """The median host time of a call. Bursts are too short to fill the launch queue, so none waits for it."""
    times = []
    for _ in range(bursts):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        times.append((time.perf_counter() - start) / burst)
    return statistics.median(times) * 1e6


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
