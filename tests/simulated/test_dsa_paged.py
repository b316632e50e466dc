"""DSA over FP8 caches in the simulator. The tests share a few specs, since each takes seconds to compile."""

# ruff: noqa: F811
import pytest
import torch

import keen_attn as ka
import sass
from behaviour import batch_invariance, dsa_paged
from behaviour.dsa_paged import (  # noqa: F401
    test_contexts_of_about_topk_keys_in_shuffled_pages,
    test_dsa_with_any_strides_and_wide_integers,
    test_more_good_keys_than_a_list_holds,
)
from behaviour.dsa_paged_bad_metadata import *  # noqa: F403
from dsa_paged_problems import Topk
from keen_attn.kernels.launch import indexer_paged
from simulator.fixtures import simulation, site  # noqa: F401


def on(*archs):
    return pytest.mark.parametrize("simulation", archs, indirect=True)


@on("sm_90a")
@pytest.mark.parametrize("heads", [8, 24], ids=["warp-level", "wide"])
def test_scales_that_are_no_powers_of_two(site, simulation, heads):
    for case in ("offset_16", "peak_8", "size_1e4"):
        dsa_paged.test_hard_inputs_written_to_a_cache(site, case, heads)
    dsa_paged.test_every_code_is_read_exactly_and_nan_keeps_to_its_rows(site, 656, heads)
    batch_invariance.test_paged_sparse_rows_in_batches_of_any_size(site, {"deterministic": True}, 656, heads)
    sass.assert_all_sound(simulation)


@pytest.mark.parametrize(
    ("simulation", "size", "heads", "dtype"),
    [
        ("sm_90a", 656, 20, torch.bfloat16),
        ("sm_90a", 584, 70, torch.float16),
        ("sm_86", 584, 20, torch.bfloat16),
    ],
    indirect=["simulation"],
    ids=str,
)
def test_many_heads(site, simulation, size, heads, dtype):
    dsa_paged.test_many_heads_over_many_slots(site, size, heads, dtype)
    sass.assert_all_sound(simulation)


@on("sm_80")
def test_few_heads_in_fp16(site, simulation):
    dsa_paged.test_the_heaviest_weight_with_the_largest_mantissa_in_fp16(site, 16)
    dsa_paged.test_sparse_attention_over_the_dequantised_keys(site, 656, 11, 16, torch.float16)
    sass.assert_all_sound(simulation)


@on("sm_80")
def test_the_indexer_with_a_deep_ring(site, simulation):
    dsa_paged.test_a_long_request_among_short_ones(site, 47, 3)
    sass.assert_all_sound(simulation)


def test_too_many_slots_are_named_as_such(site):
    cache = torch.zeros(1, 64, 1, 656, dtype=torch.uint8).expand(2**24, -1, -1, -1)
    q, slots = torch.zeros(1, 8, 576, dtype=torch.bfloat16), torch.zeros(1, 4, dtype=torch.int32)
    with pytest.raises(ValueError, match="a cache of fewer than 1073741824 slots"):
        ka.sparse_mla_paged(q, cache, slots, scale=1.0, backend=site.backend)


def test_more_rows_than_a_launch_takes(site, simulation, monkeypatch):
    """One request then has rows in both launches."""
    monkeypatch.setattr(indexer_paged, "_MOST_ROWS", 8)
    Topk(site, [[90, 91, 5, 93, 94, 95], [60, 61, 62, 63, 64, 200]], 20).check()
    assert len(simulation.launches) == 6
