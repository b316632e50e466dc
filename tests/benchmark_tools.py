"""Running a benchmark with no GPU, and reading what it prints."""

from types import SimpleNamespace

import torch

import measure


def pretend_cuda(monkeypatch, benchmark):
    """Show a benchmark's module a GPU on which every call peaks 3 MiB above where it began."""
    answers = {"is_available": True, "get_device_name": "a GPU", "memory_allocated": 2**20}
    answers |= {"max_memory_allocated": 2**22, "synchronize": None, "reset_peak_memory_stats": None}
    cuda = SimpleNamespace(**{name: lambda answer=answer: answer for name, answer in answers.items()})
    monkeypatch.setattr(benchmark, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    monkeypatch.setattr(measure, "torch", benchmark.torch)


def table_rows(output):
    """The rows of all tables, as dicts by column."""
    rows = []
    for block in output.split("\n\n"):
        if block.startswith("|"):
            header, _, *lines = (
                [cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines() if "|" in line
            )
            rows += [dict(zip(header, line, strict=True)) for line in lines]
    return rows
