"""FlexAttention's `BlockMask` as the mask of `ka.attention`."""

import pytest
import torch
from torch.nn.attention.flex_attention import (
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    noop_mask,
    or_masks,
)

import keen_attn as ka
from scored_problems import check, everything, normal, padded

SIZES = 2, 4, 150, 203


def check_block_mask(problem, mask_mod, size=128, shared=False, **features):
    device = problem.site.device
    mask = create_block_mask(mask_mod, *((None, None) if shared else SIZES[:2]), *SIZES[2:], device, size)
    return check(problem, visible=create_mask(mask_mod, *SIZES, device), mask=mask, **features)


def documents(site):
    """Each sequence has its own, and odd heads also see the first keys. Some rows see nothing."""
    ids = (torch.arange(203) // torch.tensor([[70], [33]])).to(site.device)
    own = and_masks(lambda b, h, i, j: ids[b, i] == ids[b][j], lambda b, h, i, j: i != 5)
    return or_masks(own, lambda b, h, i, j: (j < 16) & (h % 2 == 1))


@pytest.mark.parametrize("size", [128, 16, (64, 32), (48, 200)], ids=str)
def test_a_block_mask_by_sequence_and_head(site, size):
    check_block_mask(padded(site, "full"), documents(site), size)


@pytest.mark.parametrize("mask_mod", [noop_mask, lambda b, h, i, j: i - 70 >= j], ids=["noop", "causal"])
def test_a_block_mask_that_all_heads_share(site, mask_mod):
    check_block_mask(padded(site, "full"), mask_mod, 64, shared=True)


def test_a_mask_mod_whose_products_pass_int32(site):
    check_block_mask(padded(site, "full"), lambda b, h, i, j: (i * 15_485_863 + j) % 3 == 0, shared=True)


@pytest.mark.parametrize("band", ["causal", "window"])
def test_a_band_restricts_a_block_mask(site, band):
    check_block_mask(padded(site, band), documents(site), 32)


def test_a_block_mask_with_everything_else(site):
    problem = padded(site, "full")
    check_block_mask(problem, documents(site), 32, **everything(site, problem))


@pytest.mark.parametrize("has_full", [False, True])
def test_the_lists_outrank_the_mask_mod(site, has_full):
    """It has no say in a hidden block or a full one. Entries past a list's count may hold anything."""

    def lists(counts, indices):
        return [torch.tensor([[x]], dtype=torch.int32, device=site.device) for x in (counts, indices)]

    partial, full = lists([2, 0, 1], [[3, 0], [1, 99], [2, -5]]), lists([0, 1, 1], [[1, 1], [2, 0], [0, 3]])
    options = {"BLOCK_SIZE": 64, "seq_lengths": SIZES[2:], "compute_q_blocks": False}
    mask = BlockMask.from_kv_blocks(
        *partial, *full * has_full, mask_mod=lambda b, h, i, j: j % 2 == 0, **options
    )
    kinds = torch.tensor([[1, 0, 0, 1], [0, 0, 2 * has_full, 0], [2 * has_full, 0, 1, 0]], device=site.device)
    kinds = kinds.repeat_interleave(64, 0).repeat_interleave(64, 1)[:150, :203]
    visible = (kinds == 2) | ((kinds == 1) & (torch.arange(203, device=site.device) % 2 == 0))
    check(padded(site, "full"), visible=visible.expand(SIZES), mask=mask)

    mask.kv_num_blocks.zero_()
    check(padded(site, "full"), visible=(kinds == 2).expand(SIZES), mask=mask)


def test_a_table_that_only_the_mask_mod_reads_learns_nothing(site):
    """The sequence is long enough for the anchored backward, and the table has every distance."""
    table = torch.arange(-512.0, 512, device=site.device).requires_grad_()
    mask = create_block_mask(lambda b, h, i, j: table[j - i + 512] <= 0, None, None, 512, 512, site.device)
    q, k, v, dout = normal(site, 4, 1, 2, 512, 64, dtype=torch.bfloat16)
    masked, causal = (
        torch.autograd.grad(
            ka.attention(q, k, v, **x, backend=site.backend), (q, table), dout, allow_unused=True
        )
        for x in ({"mask": mask}, {"causal": True})
    )
    torch.testing.assert_close(masked[0], causal[0], rtol=0.02, atol=0.02)
    assert masked[1] is None or not masked[1].any()
