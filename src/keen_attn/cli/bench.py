"""`keen-attn bench`: the time of each operator beside PyTorch's."""

import statistics
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch
from torch.utils.benchmark import Timer

from keen_attn.cli.cases import BATCH, CASES, evaluate
from keen_attn.cli.report import print_setting, print_verdicts
from keen_attn.cli.site import (
    backend_argument,
    device_name,
    find_device,
    is_emulated,
    settle_backend,
    was_refused,
)

_LENGTHS = {"cpu": 128, "cuda": 4096}
_ROUNDS, _SECONDS = 3, 0.1


def run(options: Namespace) -> int:
    device = find_device(options.device)
    length = options.length or _LENGTHS[device.type]
    if device.type == "cuda":
        torch.cuda.set_device(device)  # the timer waits for the current GPU
    print_setting(device, options.operators)
    if is_emulated(device):
        print("The times of emulated kernels say nothing about Blackwell")
    print(f"On {device_name(device)}: {BATCH} causal sequences of {length} tokens in bf16")
    print("PyTorch runs its SDPA for softmax, and dense tensor code for the rest")
    print(f"{'operator':16}{'passes':9}{'backend':8}{'ours ms':>10}{'PyTorch ms':>15}{'speed-up':>10}")
    status = 0
    for operator in options.operators:
        backend = settle_backend(options.backend, operator, device)
        try:
            row = _compare(operator, options.backend, backend, length, device)
        except Exception as error:  # whatever stops one operator, the report still has to be whole
            row, status = f"FAILED: {type(error).__name__}: {error}", 1
        if options.backend == "auto" and was_refused(operator, device):
            row, status = f"{row} (warp-level kernels stood in: see the first-use checks)", 1
        print(f"{operator:16}{row}", flush=True)
    print_verdicts(device)
    return status


def _compare(operator: str, asked: str, backend: str, length: int, device: torch.device) -> str:
    case = CASES[operator](length, device)
    ours_call = partial(case.ours, backend=backend_argument(asked, backend))
    calls = [evaluate(case, ours_call), evaluate(case, case.reference)]
    calls[0]()  # compiles
    try:
        calls[1]()
    except torch.OutOfMemoryError:
        calls.pop()
    # They take turns, since a GPU's clock follows its temperature.
    rounds = [[_milliseconds(call) for call in calls] for _ in range(_ROUNDS)]
    ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
    beside = f"{theirs[0]:15.3f}{theirs[0] / ours:9.2f}x" if theirs else f"{'out of memory':>15}"
    return f"{'both' if case.learned else 'forward':9}{backend:8}{ours:10.3f}{beside}"


def _milliseconds(call: Callable[[], object]) -> float:
    timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    return 1e3 * timer.blocked_autorange(min_run_time=_SECONDS).median
