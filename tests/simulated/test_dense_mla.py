"""Dense MLA's kernels in the simulator. The tests share a few specs, since each takes seconds to compile."""

# ruff: noqa: F811
import pytest

import sass
from behaviour import dense_mla
from behaviour.dense_mla import (  # noqa: F401
    short_pieces,
    test_bad_metadata_spoils_its_requests_alone_in_mla,
    test_mla_ignores_the_pages_that_a_window_has_passed,
    test_mla_keeps_nan_to_its_rows,
    test_mla_of_more_queries_than_a_launch_takes,
    test_mla_of_random_batches,
    test_mla_with_any_strides_and_index_dtypes,
    test_mla_without_a_table,
)
from keen_attn.kernels.specs.dense_mla import DenseMlaSpec
from simulator.fixtures import simulation, site  # noqa: F401

pytestmark = pytest.mark.parametrize("simulation", ["sm_90a"], indirect=True)


@pytest.fixture
def heads():
    return 11


@pytest.mark.parametrize("heads", [11, 70], ids=["warp-level", "wide"])
def test_both_sweeps(site, simulation, heads, short_pieces):
    dense_mla.test_mla_with_mixed_requests_and_spare_rows(site, heads, "window")
    dense_mla.test_mla_of_a_request_has_the_same_bits_in_any_batch(site, heads, short_pieces)
    for case in ("k_offset", "group_offsets", "saturated_mild", "logits_1e4"):
        dense_mla.test_mla_of_hard_inputs(site, heads, case)
    assert [type(spec) for spec in simulation.specs] == [DenseMlaSpec]
    sass.assert_all_sound(simulation)


def test_separate_values_go_to_the_decoding_sweep(site, simulation):
    dense_mla.test_separate_values_laid_out_like_a_view(site)
    assert len(simulation.specs) == 2
    sass.assert_all_sound(simulation)


def test_more_shares_than_there_is_work_for(site, simulation):
    simulation.device = simulation.device._replace(sm_count=40)
    dense_mla.latent(site, [1, 1, 2], [1500, 0, 100], 11).check()
