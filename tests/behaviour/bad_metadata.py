"""What kernels make of bad metadata: NaN for the sequences that it affects, and a later warning."""

import warnings

import pytest
import torch

import keen_attn as ka
from hstu_problems import Problem
from softmax_problems import Packed, Padded

LENGTHS = [10, 150, 15, 140]  # offsets 0, 10, 160, 175 and 315


def assert_spoiled(results, sound, queries, keys=None):
    """These rows are NaN, and the others as they were. An fp32 sum may have had another order."""
    for name, got, want in zip(("out", "dq", "dk", "dv"), results, sound, strict=False):
        want = want.clone()
        want[queries if name in ("out", "dq") or keys is None else keys] = torch.nan
        atol = 0.02 * float(want.nan_to_num().abs().max())
        torch.testing.assert_close(got, want, rtol=0, atol=atol, equal_nan=True, msg=name)


def assert_reported_once(site, cause):
    if site.device == "cuda":
        torch.cuda.synchronize()
    healthy = Problem(site, [5])
    with pytest.warns(ka.MetadataWarning, match=cause):
        healthy.forward()
    with warnings.catch_warnings():
        warnings.simplefilter("error", ka.MetadataWarning)
        healthy.verify(healthy.forward())


@pytest.mark.filterwarnings("ignore::keen_attn.MetadataWarning")
@pytest.mark.parametrize(
    ("offsets", "rows", "sequence"),
    [
        ([0, 10, 160, 175, 315, 0, 0], slice(0), 4),
        ([0, 10, 160, 175, 0], slice(175, None), 3),
        ([0, 10, 160, 175, 316], slice(175, None), 3),
        ([-1, 10, 160, 175, 315], slice(10), 0),
        ([0, 10, 999, 175, 315], slice(10, 175), 1),
        ([0, 10, 5, 175, 315], slice(175), 1),
        ([0, 10, 200, 175, 315], slice(10, None), 2),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("kind", "mask"), [(Problem, "causal"), (Problem, "intervals"), (Packed, "causal"), (Packed, "intervals")]
)
def test_bad_offsets(site, kind, mask, offsets, rows, sequence):
    problem = kind(site, LENGTHS, mask=mask, heads=(2, 1))
    sound = problem.autograd()
    problem.cu_q = problem.cu_k = problem.cu_q.new_tensor(offsets)
    for deterministic in (False, True):
        assert_spoiled(problem.autograd(deterministic=deterministic), sound, rows)
    assert_reported_once(site, f"at sequence {sequence},.*cu_seqlens_q")


@pytest.mark.filterwarnings("ignore::keen_attn.MetadataWarning")
@pytest.mark.parametrize("offset", [2**31 - 1, 2**32 + 40, -(2**31)])
def test_a_huge_offset_in_fp16(site, offset):
    """The backward's first kernels walk each sequence's rows."""
    problem = Packed(site, LENGTHS, dtype=torch.float16, index_dtype=torch.int64)
    sound = problem.autograd(precision="highest")
    problem.cu_q[2] = problem.cu_k[2] = offset
    assert_spoiled(problem.autograd(precision="highest"), sound, slice(10, 175), slice(10, 175))


@pytest.mark.filterwarnings("ignore::keen_attn.MetadataWarning")
def test_bad_offsets_of_the_keys_alone(site):
    problem = Problem(site, LENGTHS, [20, 150, 30, 200], index_dtype=torch.int64)
    sound = problem.autograd()
    problem.cu_k[2] = 2**32 + 170
    assert_spoiled(problem.autograd(), sound, slice(10, 175), slice(20, 200))
    assert_reported_once(site, "at sequence 1,.*cu_seqlens_k")


@pytest.mark.filterwarnings("ignore::keen_attn.MetadataWarning")
@pytest.mark.parametrize("counts", [(-1, 0), (0, -1), (16, 0), (8, 8), (2**31 - 1, 2**31 - 1)], ids=str)
def test_wrong_counts(site, counts):
    problem = Problem(site, LENGTHS, mask="groups")
    sound, mask = problem.autograd(), problem.options["mask"]
    for sequence in (0, 2):
        mask.num_targets[sequence], mask.num_contexts[sequence] = counts
    assert_spoiled(problem.autograd(), sound, [*range(10), *range(160, 175)])
    assert_reported_once(site, "at sequence 0,.*num_targets")


@pytest.mark.filterwarnings("ignore::keen_attn.MetadataWarning")
def test_wrong_counts_in_a_padded_batch(site):
    problem = Padded(site, 3, 70, mask="groups")
    sound = problem.autograd()
    problem.options["mask"].num_targets[1] = 71
    assert_spoiled(problem.autograd(), sound, 1)
    assert_reported_once(site, "at sequence 1,.*num_targets")


@pytest.mark.parametrize(
    ("lengths", "mask"), [([40, 3, 150], "causal"), ([1, 2, 1], "causal"), ([40, 3, 150], "groups")], ids=str
)
@pytest.mark.parametrize("fault", ["negative id", "id past the end", "a page short", "falling table"])
def test_bad_pages(site, fault, lengths, mask):
    """Few queries split their keys, and targets stand beside the cache."""
    problem = Problem(site, lengths, [90, 1300, 300], mask, heads=(2, 1), dims=(128, 128))
    pages = problem.pages(16, beside=mask == "groups")
    sound, ids, starts = problem.paged(pages), pages["page_ids"], pages["page_indptr"]
    last, rows, cause = int(starts[2]) - 1, slice(lengths[0], sum(lengths[:2])), "outside the cache"
    if fault == "a page short":
        pages["page_ids"], cause = torch.cat([ids[:last], ids[last + 1 :]]), "too few pages"
        starts[2:] -= 1
    elif fault == "falling table":
        starts[2], rows, cause = 1, slice(None), "page_indptr is negative, falls"
    else:
        ids[last] = -1 if fault == "negative id" else len(pages["kv_cache"])
    assert_spoiled([problem.paged(pages)], [sound], rows)
    assert_reported_once(site, f"at sequence 1,.*{cause}")


def test_a_cache_without_pages(site):
    problem = Problem(site, [3, 4], [0, 20], dims=(128, 128))
    pages = problem.pages(16)
    out = problem.paged(pages, kv_cache=pages["kv_cache"][:0])
    assert not out[:3].any() and out[3:].isnan().all()
    assert_reported_once(site, "at sequence 1,")


def test_ranges_among_bad_offsets_are_empty(site):
    starts, ends = ka.causal_ranges(torch.tensor([0, 2, 6, 4, 7, 9, 0, 0], device=site.device), 10)
    assert (ends - starts).tolist() == [1, 2] + [0] * 8
    assert_reported_once(site, "at sequence 2,.*cu_seqlens")
    starts, ends = ka.causal_ranges(torch.tensor([0, 2, -1, 4, 7, 9], device=site.device), 10)
    assert (ends - starts).tolist() == [1, 2, 0, 0, 1, 2, 3, 1, 2, 0] and starts[4:9].tolist() == [
        4,
        4,
        4,
        7,
        7,
    ]
    assert_reported_once(site, "at sequence 1,.*cu_seqlens")
