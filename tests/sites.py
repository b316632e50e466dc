"""What the tests of all operators share."""

from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import torch

NAN = float("nan")


class Site(NamedTuple):
    """Where a test runs."""

    device: str
    backend: str


CPU, GPU = Site("cpu", "torch"), Site("cuda", "cute")


def offsets(lengths, device, first=0, dtype=torch.int32):
    return torch.tensor(list(accumulate(lengths, initial=first)), dtype=dtype, device=device)


@contextmanager
def matmul_precision(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
