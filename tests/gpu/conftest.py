import pytest
import torch

from keen_attn.kernels.launch import attention
from keen_attn.ops import repeats


@pytest.fixture(autouse=True)
def every_length_is_long(monkeypatch):
    """Short inputs then reach both kinds of backward, and `deterministic` alone chooses between them."""
    monkeypatch.setattr(attention, "_LONG_COLUMNS", 0)


@pytest.fixture
def each_sweep(monkeypatch):
    """Loop over this to take the sweeps for long sequences and then the others. It gives `deterministic`."""

    def choices():
        for deterministic, threshold in ((False, 0), (True, 2**30)):
            monkeypatch.setattr(attention, "_LONG_COLUMNS", threshold)
            repeats.forget()
            yield deterministic

    return choices


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Parallel workers share one GPU, and each would otherwise keep its largest test's memory."""
    yield
    torch.cuda.empty_cache()
