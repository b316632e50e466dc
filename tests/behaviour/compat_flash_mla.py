"""`compat.flash_mla`."""

import pytest
import torch

from dsa_paged_problems import Sparse
from hstu_problems import assert_accurate
from keen_attn.compat import flash_mla
from oracles import dsa
from paged_problems import E4M3, Paged


def _as_ours(out, lse):
    """From FlashMLA's decoding results, whose `lse` is `[B, H, Sq]`."""
    assert not (lse == -torch.inf).any()
    return out.flatten(0, 1), lse.masked_fill(lse == torch.inf, -torch.inf).mT.flatten(0, 1).contiguous()


@pytest.mark.parametrize(("causal", "scale"), [(False, None), (True, 0.07)])
def test_flash_mla_decodes_densely(site, causal, scale):
    layout = {"heads": (4, 1), "dims": (576, 512), "mla": True, "page_size": 64}
    problem = Paged(site, [2] * 3, [70, 0, 1], causal=causal, scale=scale, **layout)
    metadata, splits = flash_mla.get_mla_metadata(problem.seqlens_k, 8, 1)
    caches = problem.k_cache, problem.block_table, problem.seqlens_k
    results = flash_mla.flash_mla_with_kvcache(
        problem.q.view(3, 2, 4, 576), *caches, 512, metadata, splits, scale, causal
    )
    problem.verify(_as_ours(*results))


@pytest.mark.parametrize(("size", "extra"), [(656, 0), (584, 9)])
def test_flash_mla_decodes_sparsely(site, size, extra):
    problem = Sparse(site, size, 6, extra=extra, sink=torch.arange(8.0))
    given, lengths = problem.arguments, torch.tensor([40, 0, 5], dtype=torch.int32, device=site.device)
    keywords = {"indices": given["slots"].view(3, 2, 40), "topk_length": lengths, "attn_sink": given["sink"]}
    if extra:
        keywords["extra_k_cache"], keywords["extra_topk_length"] = given["extra_cache"], lengths.flip(0)
        keywords["extra_indices_in_kvcache"] = given["extra_slots"].view(3, 2, extra)
    operands = given["q"].unflatten(0, (3, 2)), given["kv_cache"].view(E4M3), None, None, 512
    results = flash_mla.flash_mla_with_kvcache(
        *operands, *flash_mla.get_mla_metadata(), 0.07, False, True, **keywords
    )
    given["slots"][2:4] = given["slots"][4:, 5:] = -1
    if extra:
        given["extra_slots"][2:4] = given["extra_slots"][:2, 5:] = -1
    problem.verify(_as_ours(*results))


@pytest.mark.parametrize("scale", [0.07, -0.07])
def test_flash_mla_prefills_sparsely(site, scale):
    generator = torch.Generator().manual_seed(0)
    q, kv = (torch.randn(shape, generator=generator).bfloat16() for shape in ((3, 16, 576), (50, 1, 576)))
    ids, lengths = torch.randint(-1, 53, (3, 1, 64), generator=generator).int(), torch.tensor([64, 0, 9])
    q, kv, ids, lengths, sink = (x.to(site.device) for x in (q, kv, ids, lengths, torch.arange(16.0)))
    out, top, lse = flash_mla.flash_mla_sparse_fwd(q, kv, ids, scale, 512, sink, lengths)
    quick = flash_mla.flash_mla_sparse_fwd(q, kv, ids, scale, 512, sink, lengths, return_max_logits=False)
    assert torch.equal(quick[0], out) and quick[1] is None and torch.equal(quick[2], lse)

    ids[1], ids[2, :, 9:] = -1, -1
    want, want_lse = dsa.sparse_mla(q, kv[:, 0], ids[:, 0], scale, sink=sink)
    chosen = (ids[..., None] == torch.arange(50, device=site.device)).any(2)
    want_top = (scale * q.double() @ kv[:, 0].double().T).masked_fill(~chosen, -torch.inf).amax(2)
    assert_accurate("out", out, want, torch.tensor([0, 3]))
    torch.testing.assert_close(top.double(), want_top, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(lse.double(), want_lse.nan_to_num(neginf=torch.inf), rtol=1e-5, atol=1e-5)
