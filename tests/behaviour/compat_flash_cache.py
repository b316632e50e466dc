"""The FlashAttention adapters over a cache, against a loop over sequences and tokens."""

import pytest
import torch

import keen_attn as ka
from behaviour.compat_flash import BF16, assert_flash_lse, each_flash_option, of_sequence, with_slopes
from keen_attn.compat import _flash_cached, _shared, flash_attn, flash_attn_3
from oracles import flash as oracle
from scored_problems import assert_near, normal
from sites import NAN, offsets

HELD = [17, 0, 40]


class Step:
    """Three sequences with room for 48 keys each. `arguments` has FlashAttention-2's names."""

    def __init__(self, site, page_size=None, rows=5, new=3, chosen=False):
        self.site, self.seeds = site, iter(range(99))
        tables, size = 5 if chosen else 3, page_size or 48
        pages = tables * 48 // size
        self.arguments = {
            "q": self.normal(3, rows, 4, 64),
            "k_cache": self.normal(pages, size, 2, 64),
            "v_cache": self.normal(pages, size, 2, 64),
            "cache_seqlens": self.integers(HELD),
        }
        if new:
            self.arguments |= {"k": self.normal(3, new, 2, 64), "v": self.normal(3, new, 2, 64)}
        if page_size:
            order = torch.randperm(pages, generator=torch.Generator().manual_seed(0))
            self.arguments["block_table"] = self.integers(order.view(tables, -1).tolist())
        if chosen:
            self.arguments["cache_batch_idx"] = self.integers([4, 0, 2])

    def normal(self, *shape):
        return normal(self.site, *shape, dtype=BF16, learns=False, seed=next(self.seeds))

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.site.device)

    def with_rotary(self, pairs, interleaved):
        angles = self.normal(48, pairs) * 3
        tables = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        self.arguments |= tables | {"rotary_interleaved": interleaved}
        return self

    def call(self, module, function=None, **keywords):
        arguments = self.arguments | keywords
        if module is flash_attn_3:
            arguments["page_table"] = arguments.pop("block_table", None)
        return (function or module.flash_attn_with_kvcache)(**arguments)

    def _of(self, name, b, default=None):
        x = self.arguments.get(name)
        if x is not None and (cu := self.arguments.get(_OFFSETS.get(name))) is not None:
            return x[cu[b] : cu[b + 1]]
        return default if x is None else x[b]

    def _place(self, b, position):
        row, size = int(self._of("cache_batch_idx", b, b)), self.arguments["k_cache"].shape[1]
        table = self.arguments.get("block_table")
        return (row if table is None else int(table[row, position // size])), position % size

    def expected(self, **options):
        """Each sequence's `out` and `lse`, and the caches afterwards."""
        caches, results = [self.arguments[name].clone() for name in ("k_cache", "v_cache")], []
        for b in range(3):
            q, held = self._of("q", b), int(self._of("cache_seqlens", b))
            k, v = (self._of(name, b, caches[0][0, :0]) for name in "kv")
            if "rotary_cos" in self.arguments:
                tables = self.arguments["rotary_cos"], self.arguments["rotary_sin"]
                start, style = int(self._of("rotary_seqlens", b, held)), self.arguments["rotary_interleaved"]
                moves = options.get("causal", False) or "window_size" in options
                q = oracle.rotary(q, *tables, start + torch.arange(len(q)) * moves, style)
                k = oracle.rotary(k, *tables, start + torch.arange(len(k)), style)
            for i in range(len(k)):
                caches[0][self._place(b, held + i)], caches[1][self._place(b, held + i)] = k[i], v[i]
            places = [self._place(b, j) for j in range(int(self._of("cache_leftpad", b, 0)), held + len(k))]
            pages, slots = torch.tensor(places, dtype=torch.int64).view(-1, 2).T
            keys, values = (cache[pages, slots] for cache in caches)
            results.append(oracle.attention(q, keys, values, **of_sequence(options, b), qv=self._of("qv", b)))
        return results, caches

    def check(self, module, function=None, **options):
        results, caches = self.expected(**options)
        out, lse, *rest = self.call(module, function, **options, return_softmax_lse=True)
        assert len(rest) == (0 if module is flash_attn else 2) and out.is_contiguous()
        outs, lses = zip(*results, strict=True)
        is_packed = "cu_seqlens_q" in self.arguments
        assert_near(out, torch.cat(outs) if is_packed else torch.stack(outs), BF16)
        assert_flash_lse(module, lse, torch.cat(lses, 1) if is_packed else torch.stack(lses))
        self.assert_caches(caches)

    def assert_caches(self, caches):
        """A product of two bf16 numbers is exact in fp32, so turned keys have the oracle's bits."""
        for name, want in zip(("k_cache", "v_cache"), caches, strict=True):
            torch.testing.assert_close(self.arguments[name], want, rtol=0, atol=0, equal_nan=True)


_OFFSETS = {"q": "cu_seqlens_q", "qv": "cu_seqlens_q", "k": "cu_seqlens_k_new", "v": "cu_seqlens_k_new"}
each_version = pytest.mark.parametrize("module", [flash_attn, flash_attn_3], ids=["2", "3"])


@each_flash_option
@pytest.mark.parametrize("new", [0, 3])
def test_flash_cache_options(site, module, options, new):
    Step(site, 16, new=new).check(module, **with_slopes(site, options))


@pytest.mark.parametrize("page_size", [None, 1, 16, 24])
@pytest.mark.parametrize("chosen", [False, True], ids=["in order", "chosen"])
@pytest.mark.parametrize("leftpad", [None, [5, 0, 43]], ids=["whole", "leftpad"])
def test_flash_cache_layouts(site, page_size, chosen, leftpad):
    step = Step(site, page_size, chosen=chosen).with_rotary(16, True)
    if leftpad:
        step.arguments["cache_leftpad"] = step.integers(leftpad)
    step.check(flash_attn, **with_slopes(site, {"causal": True, "alibi_slopes": (4,)}))


def test_flash_cache_with_heads_first(site):
    step = Step(site, chosen=True)
    for name in ("k_cache", "v_cache"):
        step.arguments[name] = step.arguments[name].transpose(1, 2).contiguous().transpose(1, 2)
    step.check(flash_attn, causal=True)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (9, 1)}], ids=str)
@pytest.mark.parametrize(("pairs", "interleaved"), [(32, False), (8, False), (32, True)])
def test_flash_rotary_embedding(site, options, pairs, interleaved):
    step = Step(site).with_rotary(pairs, interleaved)
    given = {name: step.arguments[name].clone() for name in ("q", "k", "cache_seqlens")}
    step.check(flash_attn, **options)
    assert all(torch.equal(step.arguments[name], x) for name, x in given.items())


@pytest.mark.parametrize("lengths", [[4, 0, 2], [0, 0, 0]], ids=str)
def test_flash_3_packed_step_skips_spare_rows(site, lengths):
    step = Step(site, 16).with_rotary(16, False)
    step.arguments |= {
        "q": step.normal(9, 4, 64),
        "cu_seqlens_q": offsets([1, 2, 6], site.device),
        "k": step.normal(9, 2, 64),
        "v": step.normal(9, 2, 64),
        "cu_seqlens_k_new": offsets(lengths, site.device, first=1),
        "rotary_seqlens": step.integers([3, 30, 0]),
    }
    step.check(flash_attn_3, causal=True)


@pytest.mark.parametrize("is_one_tensor", [False, True])
def test_flash_3_cache_with_qv(site, is_one_tensor):
    step = Step(site, 16).with_rotary(32, True)
    both = step.normal(9, 16, 2, 192)
    values, keys = (x if is_one_tensor else x.clone() for x in both.split([128, 64], 3))
    step.arguments |= {"k_cache": keys, "v_cache": values}
    step.arguments |= {"v": step.normal(3, 3, 2, 128), "qv": step.normal(3, 5, 4, 128)}
    step.check(flash_attn_3, causal=True)
    assert (_flash_cached._side_by_side(values, keys).data_ptr() == both.data_ptr()) == is_one_tensor


@each_version
@pytest.mark.parametrize(("given", "count"), [(None, 48), (20, 20)])
def test_flash_cache_with_one_length(site, module, given, count):
    step = Step(site, new=0)
    step.arguments["cache_seqlens"] = step.integers([count] * 3)
    step.arguments["k_cache"][:, count:] = NAN
    want = torch.stack([out for out, _ in step.expected()[0]])
    assert_near(step.call(module, cache_seqlens=given), want, BF16)


def test_flash_varlen_over_pages_has_no_backward(site):
    step = Step(site, 16, new=0)
    q, k, v, table = map(step.arguments.get, ("q", "k_cache", "v_cache", "block_table"))
    cu = offsets([5] * 3, site.device), offsets(HELD, site.device)
    q = q.flatten(0, 1).requires_grad_()
    out = flash_attn.flash_attn_varlen_func(q, k, v, *cu, 5, 40, causal=True, block_table=table)
    assert_near(out, torch.cat([x for x, _ in step.expected(causal=True)[0]]), BF16)
    with pytest.raises(ka.UnsupportedError, match="gradients through a paged cache"):
        out.sum().backward()
    with pytest.raises(ka.UnsupportedError, match="dropout_p with block_table"):
        flash_attn.flash_attn_varlen_func(q, k, v, *cu, 5, 40, 0.1, block_table=table)


def test_flash_step_reads_nothing_back(site, fresh_compiler):
    """A tensor on the meta device has no values, and a full graph has no break."""
    step = Step(site, 24, chosen=True).with_rotary(16, True)
    step.arguments["cache_leftpad"] = step.integers([5, 0, 7])
    on_meta = {name: x.to("meta") for name, x in step.arguments.items() if torch.is_tensor(x)}
    assert step.call(flash_attn, **on_meta).shape == step.call(flash_attn_3, **on_meta).shape == (3, 5, 4, 64)
    compiled = torch.compile(
        flash_attn.flash_attn_with_kvcache, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    step.check(flash_attn, compiled, causal=True)


BAD_STEPS = {
    "cache_seqlens must be from 0 to 45.* sequence 1, got 46": ("cache_seqlens", [17, 46, 40]),
    "cache_seqlens must be from 0 to 45.* sequence 1, got -1": ("cache_seqlens", [17, -1, 40]),
    "cache_leftpad must be from 0 to the 3 keys of sequence 1, got 4": ("cache_leftpad", [0, 4, 0]),
    r"cache_batch_idx must name rows of page_table, in \[0, 5\), got 5": ("cache_batch_idx", [4, 5, 2]),
    "rotary_cos must have a row for the 5 positions of sequence 1": ("rotary_seqlens", [17, 44, 40]),
}


@pytest.mark.parametrize("message", BAD_STEPS, ids=lambda message: BAD_STEPS[message][0])
def test_flash_bad_counts_store_nothing(site, monkeypatch, message):
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    step, (name, values) = Step(site, 16, chosen=True).with_rotary(16, True), BAD_STEPS[message]
    before = [step.arguments[name].clone() for name in ("k_cache", "v_cache")]
    with pytest.raises(ValueError, match=message):
        step.call(flash_attn_3, causal=True, **{name: step.integers(values)})
    step.assert_caches(before)

    # Where the adapter may not read them, the other sequences are stored, and the operator finds the fault.
    monkeypatch.setattr(_shared, "may_read", lambda x: False)
    _, after = step.expected(causal=True)
    own = step.arguments["block_table"][0]
    after[0][own], after[1][own] = before[0][own], before[1][own]
    with pytest.raises(ValueError, match="seqlens_k must not be negative|block_table must name pages"):
        step.call(flash_attn_3, causal=True, **{name: step.integers(values)})
    step.assert_caches(after)


@each_version
@pytest.mark.parametrize(("page_size", "leftpad"), [(16, None), (6, None), (6, [5, 0, 7])], ids=str)
@pytest.mark.parametrize("position", [12, 42], ids=["read", "written"])
def test_flash_bad_page_raises_before_any_is_written(site, monkeypatch, module, page_size, leftpad, position):
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    step, column, pages = Step(site, page_size), position // page_size, 144 // page_size
    step.arguments["block_table"][2, column] = pages
    before = [step.arguments[name].clone() for name in ("k_cache", "v_cache")]
    name = "block_table" if module is flash_attn else "page_table"
    message = rf"{name} must name .* \[0, {pages}\), got {pages} in column {column} for sequence 2"
    with pytest.raises(ValueError, match=message):
        step.call(module, cache_leftpad=leftpad and step.integers(leftpad))
    step.assert_caches(before)


@pytest.mark.parametrize("new", [0, 3])
@pytest.mark.parametrize(("page_size", "holder"), [(None, "k_cache"), (16, "block_table")])
def test_flash_overrun_names_the_argument_and_is_the_originals_error(
    site, monkeypatch, new, page_size, holder
):
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    step = Step(site, page_size, new=new)
    with pytest.raises(RuntimeError, match=f"cache_seqlens .* the 48 that {holder} holds for sequence 1"):
        step.call(flash_attn, cache_seqlens=step.integers([17, 49 - new, 40]))


def test_flash_pages_out_of_use_may_be_bad(site, monkeypatch):
    """Those are the pages after the keys, before `cache_leftpad`, and before the window."""
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    step = Step(site, 6)
    keywords = {"cache_leftpad": step.integers([6, 0, 0]), "window_size": (20, 0)}
    want, table = step.call(flash_attn, **keywords), step.arguments["block_table"]
    table[0, 0] = table[0, 4:] = table[1, 1:] = table[2, :3] = -1
    assert torch.equal(step.call(flash_attn, **keywords), want)


@each_version
def test_flash_cache_takes_the_originals_flags_and_a_tensor_scale(site, module):
    step = Step(site, 16).with_rotary(16, 1)
    step.check(module, causal=1, softmax_scale=torch.tensor(0.25, device=site.device), softcap=2.0)
    on_meta = {name: x.to("meta") for name, x in step.arguments.items() if torch.is_tensor(x)}
    keywords = {"softmax_scale": torch.ones((), device="meta"), "causal": None, "return_softmax_lse": 0}
    assert step.call(module, **on_meta, **keywords).shape == (3, 5, 4, 64)  # so the scale is not read


def test_flash_cache_refusals(site):
    step = Step(site, 16).with_rotary(16, True)
    k, table, wide = step.arguments["k"], step.arguments["block_table"], step.normal(48, 33)
    for error, message, keywords in [
        (ValueError, "k and v go together", {"v": None}),
        (ValueError, "k and v need cache_seqlens", {"cache_seqlens": None}),
        (ValueError, "rotary_cos and rotary_sin go together", {"rotary_sin": None}),
        (ValueError, "need the new keys k", {"k": None, "v": None}),
        (ValueError, "at most half of the head size 64", {"rotary_cos": wide, "rotary_sin": wide}),
        (ValueError, "k must have shape", {"k": k[:2]}),
        (TypeError, "k must have dtype torch.bfloat16", {"k": k.half()}),
        (TypeError, "k_cache must have dtype torch.float16", {"q": step.arguments["q"].half()}),
        (ValueError, "block_table must have a row for each of the 3", {"block_table": table[:2]}),
        (ValueError, "cache_seqlens must have shape", {"cache_seqlens": table[0, :2]}),
    ]:
        with pytest.raises(error, match=message):
            step.call(flash_attn, **keywords)
