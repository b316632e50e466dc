import warnings

import pytest
import torch

from keen_attn.kernels.launch import hstu, softmax
from keen_attn.kernels.launch.mailbox import mailbox
from keen_attn.ops import repeats
from keen_attn.runtime.devices import describe
from keen_attn.runtime.targets import LIMITS

pytest.register_assert_rewrite(
    "behaviour",
    "dsa_paged_problems",
    "hstu_problems",
    "indexer_problems",
    "paged_problems",
    "scored_problems",
    "softmax_problems",
    "sparse_problems",
)

# Test tensors are small, and parallel workers would fight over the cores.
torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs the kernels, so needs a GPU that has some")
    config.addinivalue_line("markers", "sanitizer: a GPU test small enough to run under compute-sanitizer")
    config.addinivalue_line("markers", "large: too much work for the emulator of Blackwell")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and describe(0).target in LIMITS):
        pytest.skip("needs a GPU from Ampere on")


@pytest.fixture(autouse=True)
def default_checks(monkeypatch):
    monkeypatch.delenv("KEEN_ATTN_CHECK", raising=False)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def no_remembered_launches():
    """Another test may have made them with a stand-in for a kernel or a threshold."""
    repeats.forget()


@pytest.fixture(autouse=True)
def no_faults_left_to_report():
    """Another test may have given a kernel bad metadata."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        mailbox.check()


@pytest.fixture(params=[False, True], ids=["whole groups", "split groups"])
def each_grouping(request, monkeypatch):
    """Left to choose, Hopper's anchored backward would split the groups of all small problems."""
    monkeypatch.setattr(softmax, "_splits_groups", lambda *_: request.param)


@pytest.fixture
def short_chunks(monkeypatch):
    """Sums of a few hundred terms then go through the kernels' carry, as very long ones do."""
    monkeypatch.setattr(softmax, "ANCHORED_CHUNK", 128)
    monkeypatch.setattr(softmax, "_CHUNK", 128)
    monkeypatch.setattr(hstu, "_CHUNKS", dict.fromkeys(hstu._CHUNKS, 128))
