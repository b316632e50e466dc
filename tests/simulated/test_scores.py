"""Modified scores in the simulator. Each expression is a compilation, so `tests/gpu` has many more."""

# ruff: noqa: F811
import pytest

import sass
from behaviour import bias, block_masks, score_mods, scored_precision
from exhaustive import exhaustive
from keen_attn.kernels.launch import attention
from keen_attn.kernels.launch.softmax import tally_verdicts
from scored_problems import alibi, check, learn, normal, packed, padded, run
from simulator.fixtures import simulation, site  # noqa: F401
from softmax_oracle import BF16
from softmax_problems import Packed

on_hopper = pytest.mark.parametrize("simulation", ["sm_90a"], indirect=True)


@pytest.mark.parametrize("simulation", ["sm_90a", "sm_120a", "sm_100a"], indirect=True)
def test_everything_at_once(site):
    score_mods.test_everything_at_once(site, 64)


@on_hopper
def test_the_anchored_backward_with_a_sink_and_dropout(site, simulation, monkeypatch):
    monkeypatch.setattr(attention, "_LONG_COLUMNS", 0)
    slopes, sink = normal(site, 4, learns=False), normal(site, 4)
    check(packed(site, dims=(128, 128)), score_mod=alibi, tables=[slopes], sink=sink, dropout_p=0.3)
    assert all(spec.anchored for spec in simulation.specs)


@on_hopper
def test_the_anchored_backward_with_a_learned_bias(site, simulation, monkeypatch):
    monkeypatch.setattr(attention, "_LONG_COLUMNS", 0)
    with tally_verdicts(site.device) as tally:
        bias.test_the_gradient_of_a_bias_in_heads_that_are_peaked_or_redone(site)
    assert tally.tolist() == [5, 0, 3]
    check(packed(site, dims=(64, 64), dtype=BF16), bias=normal(site, 4, 140, 131, dtype=BF16))
    assert all(spec.anchored and spec.sweeps[0].bias_stages for spec in simulation.specs)


@on_hopper
def test_the_anchored_backward_with_a_table_by_distance(site, simulation, monkeypatch):
    monkeypatch.setattr(attention, "_LONG_COLUMNS", 0)
    with tally_verdicts(site.device) as tally:
        score_mods.test_the_gradient_of_a_table_in_heads_that_are_peaked_or_redone(site)
    assert tally.tolist() == [5, 0, 3]
    score_mods.test_a_learned_table_with_every_distance(site, Packed, 64)
    assert all(spec.anchored for spec in simulation.specs)
    with tally_verdicts(site.device) as tally:  # most keys share the last element of a short table
        run(learn(padded(site)), score_mod=score_mods.every_distance, tables=[normal(site, 4, 32)])
    assert not tally.any()


@on_hopper
@pytest.mark.parametrize("dim", [64, pytest.param(512, marks=exhaustive)])
def test_terms_by_distance(site, simulation, dim):
    score_mods.test_terms_that_follow_from_the_distance_and_others_that_look_so(site, dim)


@pytest.mark.parametrize("planes", [1, 35])
def test_clearing_the_sums_of_a_bias(site, planes):
    bias.test_what_a_mask_hides_of_a_bias_gets_no_gradient_from_an_earlier_call(site, planes)


@on_hopper
def test_the_anchored_backward_with_a_soft_cap(site, simulation, monkeypatch):
    monkeypatch.setattr(attention, "_LONG_COLUMNS", 0)
    monkeypatch.setattr(scored_precision, "precisions", lambda site: ["high"])
    with tally_verdicts(site.device) as tally:
        for case in "saturated_deep", "v_offset", "saturated_scalar":
            scored_precision.check_hard_case(site, "softcap", case, BF16, 128)
    assert tally.tolist() == [1, 1, 1]
    check(packed(site, dims=(128, 128), dtype=BF16, scale=0.3), softcap=5)
    sass.assert_all_sound(simulation)


@pytest.mark.parametrize("case", ["saturated_deep", "k_offset", "logits_1e7_exact"])
def test_hard_inputs_with_a_gradient_through_the_lse(site, case):
    scored_precision.check_hard_case(site, "bias+lse+dropout", case, BF16)


@pytest.mark.parametrize(
    "family", ["functions", *(pytest.param(x, marks=exhaustive) for x in ("integers", "rounding"))]
)
def test_operations(site, family):
    score_mods.test_each_operation(site, family)


def test_the_bias_of_the_hstu_paper(site):
    score_mods.test_the_bias_of_the_hstu_paper(site)


@on_hopper
def test_a_block_mask(site, simulation):
    for size in 128, (48, 200):
        block_masks.test_a_block_mask_by_sequence_and_head(site, size)
    sass.assert_all_sound(simulation)
