import pytest
import torch


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Parallel workers share one GPU, and each would otherwise keep its largest test's memory."""
    yield
    torch.cuda.empty_cache()
