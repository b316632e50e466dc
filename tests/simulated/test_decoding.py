"""The decoding sweep in the simulator, and the families' forwards over a block table."""

# ruff: noqa: F811
import pytest
import torch

import sass
from behaviour import decoding, paged_values
from behaviour.decoding import (  # noqa: F401
    test_decoding_sums_in_chunks,
    test_packed_decoding_beside_a_longer_sequence_and_spare_rows,
    test_padded_decoding,
)
from behaviour.paged_bad_metadata import *  # noqa: F403
from behaviour.paged_values import (  # noqa: F401
    test_a_query_of_nan_does_not_pass_for_one_without_keys,
    test_a_request_has_the_same_bits_in_any_batch,
    test_an_unaligned_output_for_decoding_and_prefill,
    test_empty_things,
    test_groups_of_heads,
    test_one_partly_used_page_for_each_request,
    test_the_width_of_the_table_changes_no_bit,
)
from keen_attn.runtime.compile import missing_toolchain
from simulator import simulate
from simulator.fixtures import simulation, site  # noqa: F401
from sites import Site


@pytest.mark.parametrize("simulation", ["sm_90a", "sm_120a"], indirect=True)
def test_decoding_beside_prefills(site, simulation):
    for band in paged_values.BANDS:
        paged_values.test_decoding_and_prefill_in_one_call(site, band)
    assert len(simulation.specs) == 2
    sass.assert_all_sound(simulation)


@pytest.mark.parametrize("simulation", ["sm_90a", "sm_80"], indirect=True)
def test_an_e4m3_cache(site, simulation):
    for queries in (1, 40):
        paged_values.test_every_e4m3_code_is_read_exactly(site, queries)
    paged_values.test_e4m3_caches(site, "tensors")
    sass.assert_all_sound(simulation)


@pytest.mark.parametrize("simulation", ["sm_90a"], indirect=True)
def test_prompts_over_an_e4m3_cache(site, simulation):
    for band in ("causal", "lookback"):
        paged_values.test_long_prompts_over_an_e4m3_cache(site, band)
    for name in ("k_cache", "v_cache"):
        paged_values.test_a_code_of_nan_stays_in_its_prompt(site, name)
    paged_values.test_a_prompt_over_an_e4m3_cache_has_the_same_bits_in_any_batch(site)
    paged_values.test_head_sizes_of_prompts_over_an_e4m3_cache(site, torch.bfloat16, (192, 128), 64)
    sass.assert_all_sound(simulation)


@pytest.mark.parametrize("simulation", ["sm_90a"], indirect=True)
def test_dense_mla(site, simulation):
    paged_values.test_dense_mla(site)
    sass.assert_all_sound(simulation)


@pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))
@pytest.mark.parametrize("sm_count", [1, 40])
def test_few_and_many_shares(sm_count):
    with simulate("sm_90a", sm_count):
        paged_values.test_a_long_request_among_hundreds_of_short_and_empty_ones(Site("cpu", "cute"))


def test_modified_scores(site):
    decoding.test_decoding_with_modified_scores(site)
