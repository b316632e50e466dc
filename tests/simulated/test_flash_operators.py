"""PyTorch's flash attention operators in the simulator."""

# ruff: noqa: F811
import pytest

from behaviour import flash_impl
from behaviour.flash_impl import activated  # noqa: F401
from keen_attn.kernels.launch import attention
from simulator.fixtures import simulation, site  # noqa: F401


@pytest.mark.parametrize("simulation", ["sm_90a"], indirect=True)
def test_whole_rows_stay_precise_and_partial_ones_add_up(site, monkeypatch):
    monkeypatch.setattr(attention, "_LONG_COLUMNS", 0)
    for case in ("saturated_deep", "k_offset", "logits_1e7_exact"):
        flash_impl.test_gradients_stay_precise(site, case)
    flash_impl.test_a_backward_over_some_keys_heeds_the_whole_row(site)
