"""The comparison of a first-use check, on a real kernel."""

import pytest
import torch

from keen_attn.cli import trial_problems as problems
from keen_attn.kernels.launch import hstu
from keen_attn.runtime.compile import missing_toolchain
from simulator import simulate

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))


def test_a_sound_kernel_passes_and_all_its_launches_are_tried():
    trial = hstu.variant_of(torch.bfloat16, 128, 128, "targets")  # which `tests/compile` builds too
    with simulate("sm_120a", sm_count=16) as simulation:
        assert problems.prepare(trial, torch.device("cpu"))().outcome == "passed"
    assert len(simulation.launches) == 2 + 3, "the second problem merges split keys"
