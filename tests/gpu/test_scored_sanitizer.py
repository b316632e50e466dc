"""Small problems that reach the kernels with modified scores and those for serving, for compute-sanitizer."""

import pytest

from behaviour import bias, block_masks, decoding, paged_values, score_mods
from scored_problems import alibi, check, normal, packed
from sites import GPU

pytestmark = [pytest.mark.gpu, pytest.mark.sanitizer]


@pytest.mark.parametrize("dim", [128, 512])
def test_everything_at_once(dim):
    score_mods.test_everything_at_once(GPU, dim)


def test_an_lse_on_packed_sequences():
    score_mods.test_everything_at_once_with_an_lse_on_packed_sequences(GPU)


def test_the_anchored_backward_with_a_sink_and_dropout():
    slopes, sink = normal(GPU, 4, learns=False), normal(GPU, 4)
    check(packed(GPU, dims=(128, 128)), score_mod=alibi, tables=[slopes], sink=sink, dropout_p=0.3)


def test_the_anchored_backward_with_a_soft_cap():
    check(packed(GPU, dims=(128, 128), scale=0.3), softcap=5)


def test_a_learned_bias_of_16_bits():
    bias.test_the_gradient_of_a_bias_in_heads_that_are_peaked_or_redone(GPU)
    bias.test_a_16_bit_bias_that_hstu_s_heads_share(GPU, 128)


def test_a_learned_table_by_distance():
    score_mods.test_the_gradient_of_a_table_in_heads_that_are_peaked_or_redone(GPU)


def test_indices_outside_a_table():
    score_mods.test_an_index_outside_a_table_reads_its_last_element(GPU, 2**33)


def test_the_bias_of_the_hstu_paper():
    score_mods.test_the_bias_of_the_hstu_paper(GPU)


def test_a_block_mask():
    block_masks.test_a_block_mask_by_sequence_and_head(GPU, (48, 200))


def test_decoding(short_chunks):
    decoding.test_packed_decoding_beside_a_longer_sequence_and_spare_rows(GPU, "causal")
    decoding.test_decoding_with_other_head_sizes(GPU, (192, 128))


def test_paged_caches():
    paged_values.test_decoding_and_prefill_in_one_call(GPU, "lookback")
    paged_values.test_e4m3_caches(GPU, "tensors")
    paged_values.test_dense_mla(GPU)
