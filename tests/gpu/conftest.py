import pytest
import torch

from keen_attn.kernels import hstu


@pytest.fixture(autouse=True)
def fuse_at_any_length(monkeypatch):
    """Short inputs then reach both kinds of backward, and `deterministic` alone chooses between them."""
    monkeypatch.setattr(hstu, "_FUSED_COLUMNS", 0)


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Parallel workers share one GPU, and each would otherwise keep its largest test's memory."""
    yield
    torch.cuda.empty_cache()
