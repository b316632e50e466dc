"""What each gloo process checks, against the same work done whole. `torchrun` starts them."""

import copy
import json
import os
import re
import sys
import traceback
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._context_parallel._attention import _cp_options
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, noop_mask
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import keen_attn as ka
from keen_attn.integrations.distributed import gather_keys, sequence_parallel

TOKENS = 12
OFFSETS = torch.tensor([0, 4, 4, 11])  # a sequence across both shards, an empty one, and a spare row
TARGETS = ka.Targets(torch.tensor([1, 0, 2]))
hstu = partial(ka.hstu_attention, scaling_seqlen=4, mask=TARGETS)
compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def padded(kv_heads=2, heads=4):
    return leaves((2, heads, TOKENS, 8), (2, kv_heads, TOKENS, 8), (2, kv_heads, TOKENS, 5))


def packed(kv_heads=2):
    return leaves((TOKENS, 4, 8), (TOKENS, kv_heads, 8), (TOKENS, kv_heads, 5))


def sparse():
    """q, kv, and the indexer's q, k and weights."""
    return leaves((TOKENS, 4, 8), (TOKENS, 8), (TOKENS, 16, 6), (TOKENS, 6), (TOKENS, 16))


def dsa(q, kv, index_q, index_k, weights, offset=0):
    """A whole layer, with its loss as one more column."""
    ranges = ka.causal_ranges(OFFSETS, q.shape[0], offset=offset)
    ids = ka.dsa_topk(index_q, index_k, weights, *ranges, 3)
    out, _ = ka.sparse_mla(q, kv, ids, scale=0.3, value_dim=5)
    loss = ka.dsa_indexer_loss(index_q, index_k, weights, q, kv, ids, index_scale=0.2, attn_scale=0.3)
    return torch.cat([out.flatten(1), loss[:, None]], 1)


def own(x, dim=0):
    return x.chunk(2, dim)[dist.get_rank()]


@cache
def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def with_gradients(function, inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out, inputs, out.detach().cos())


def check_sequence_shards(whole, parallel, inputs, dim):
    shards = [own(x, dim).detach().requires_grad_() for x in inputs]
    assert_close(with_gradients(parallel, shards), [own(x, dim) for x in with_gradients(whole, inputs)])


def check_heads_traded(operator, inputs, *args, wrap=lambda f: f, **options):
    def parallel(q, k, v):
        return sequence_parallel(operator, q, k, v, *args, **options)

    dim = 2 if inputs[0].ndim == 4 else 0
    check_sequence_shards(lambda *qkv: operator(*qkv, *args, **options), wrap(parallel), inputs, dim)


def check_dtensors(function, inputs, placements, wrap=lambda f: f, on=None):
    """A placement is a dimension to shard, or None. The result must be sharded like the first input."""
    on = on or mesh()
    spread = [
        distribute_tensor(x.detach(), on, [Replicate() if dim is None else Shard(dim) for dim in dims])
        for x, dims in zip(inputs, (p if isinstance(p, tuple) else (p,) for p in placements), strict=True)
    ]
    got = with_gradients(wrap(function), [x.requires_grad_() for x in spread])
    assert got[0].placements == spread[0].placements
    assert_close([x.full_tensor() for x in got], with_gradients(function, inputs))


class Model(nn.Module):
    """Every operator that has a gradient, behind one projection."""

    def __init__(self):
        super().__init__()
        self.project, self.mix = nn.Linear(6, 96, dtype=torch.float64), nn.Linear(75, 1, dtype=torch.float64)

    def forward(self, x):
        q, k, v = self.project(x).unflatten(1, (3, 4, 8)).unbind(1)
        outs = [ka.attention_packed(q, k, v, OFFSETS, causal=True), hstu(q, k, v, OFFSETS)]
        outs.append(dsa(q[:, :2], k[:, 0], v, k[:, 1], q[:, 3, :4]))
        return self.mix(torch.cat([out.flatten(1) for out in outs], 1)).square().mean()


def check_data_parallel(wrap):
    alone, batches = Model(), torch.randn(2, 2, TOKENS, 6, dtype=torch.float64)
    model = wrap(copy.deepcopy(alone))
    optimizer = torch.optim.SGD([*alone.parameters()], 0.1), torch.optim.SGD([*model.parameters()], 0.1)
    for step in batches:
        ((alone(step[0]) + alone(step[1])) / 2).backward()
        model(step[dist.get_rank()]).backward()
        got = [x.grad.full_tensor() if isinstance(x, DTensor) else x.grad for x in model.parameters()]
        assert_close(got, [x.grad for x in alone.parameters()])
        for each in optimizer:
            each.step()
            each.zero_grad()


def case_ddp():
    check_data_parallel(DistributedDataParallel)


def case_fsdp2():
    check_data_parallel(partial(fully_shard, mesh=mesh()))


def case_fsdp2_trains_the_indexers():
    """In the warm-up all else is frozen, so a layer's only result with a gradient is its indexer's loss."""
    if find_spec("transformers") is None:
        return
    from dsa_models import gradients_of, labelled, stock_model
    from keen_attn.integrations.transformers import use_sparse_kernels
    from transformers_problems import assert_same, batch

    batches = [labelled(batch(layout)) for layout in ("left", "right")]
    for stage, sharded_first in ("warmup", False), ("sparse", True):
        alone, model = (stock_model("glm_moe_dsa") for _ in range(2))
        for name, x in (*alone.named_parameters(), *model.named_parameters()):
            x.requires_grad_(stage == "sparse" or ".indexer." in name)
        if not sharded_first:
            use_sparse_kernels(model, train_indexer=stage)
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh())
        if sharded_first:
            use_sparse_kernels(model, train_indexer=stage).gradient_checkpointing_enable()
        use_sparse_kernels(alone, train_indexer=stage)
        wanted = gradients_of(alone, sum(alone(**inputs).loss for inputs in batches) / 2)
        got = gradients_of(model, model(**batches[dist.get_rank()], use_cache=False).loss)
        assert any(".indexer." in name for name in got)
        assert_same({name: x.full_tensor() for name, x in got.items()}, wanted)


def case_dtensor_warmup_loss():
    def loss(q, k, *indexer):
        ranges = ka.causal_ranges(OFFSETS, TOKENS)
        return ka.dsa_warmup_loss(*indexer, q, k, *ranges, index_scale=0.2, attn_scale=0.3)

    for k in leaves((TOKENS, 8), (TOKENS, 2, 8)):
        q, _, *indexer = sparse()
        check_dtensors(partial(loss, q, k), indexer, (0, None, 0))


def case_dtensor_softmax():
    bounds = torch.randint(0, TOKENS, (2, TOKENS, 2, 2))
    masks = [torch.rand(shape) < 0.7 for shape in ((2, 4, TOKENS, TOKENS), (4, 1, TOKENS), (TOKENS,))]
    masks += [None, ka.Intervals(bounds), ka.Intervals(bounds[:1]), ka.Targets(torch.tensor([2, 5]))]
    for dim in (0, 1, None):
        for mask in masks:
            check_dtensors(partial(ka.attention, mask=mask), padded(), [dim] * 3)
        sdpa = partial(ka.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        check_dtensors(sdpa, padded(), [dim] * 3)


def case_dtensor_sdpa_leaves_float_masks_and_dropout_to_pytorch():
    q, k, v, mask = (
        distribute_tensor(x.detach(), mesh(), [Shard(0)])
        for x in (*padded(4), torch.randn(2, 4, TOKENS, TOKENS))
    )
    with sdpa_kernel(SDPBackend.MATH):
        for keywords in ({"attn_mask": mask.double()}, {"dropout_p": 1e-4}):
            results = []
            for function in (ka.scaled_dot_product_attention, functional):
                torch.manual_seed(0)
                results.append(function(q, k, v, **keywords).full_tensor())
            assert torch.equal(*results)


def case_dtensor_operands_follow_the_queries():
    check_dtensors(ka.attention, padded(kv_heads=1), [1, None, None])
    check_dtensors(ka.attention, padded(), [1, 0, 2])


def case_dtensor_two_mesh_dimensions():
    for shape in ((2, 1), (1, 2)):
        check_dtensors(ka.attention, padded(), [(0, 1)] * 3, on=init_device_mesh("cpu", shape))


def case_dtensor_packed():
    for operator in (hstu, partial(ka.attention_packed, causal=True)):
        check_dtensors(partial(operator, cu_seqlens_q=OFFSETS), packed(), [1] * 3)


def case_dtensor_dsa():
    check_dtensors(dsa, sparse(), [0] * 5)
    ids = torch.randint(-1, TOKENS, (TOKENS, 3))
    for dim in (0, 1):
        check_dtensors(
            lambda q, kv, sink: ka.sparse_mla(q, kv, ids, scale=0.3, value_dim=5, sink=sink)[0],
            leaves((TOKENS, 4, 8), (TOKENS, 8), (4,)),
            [dim, None, None],
        )


def case_dtensor_compiled():
    check_dtensors(partial(ka.attention, causal=True), padded(), [1] * 3, compiled)
    check_dtensors(dsa, sparse(), [0] * 5, compiled)


def case_dtensor_refusals():
    def spread(inputs, placement):
        return [distribute_tensor(x.detach(), mesh(), [placement]) for x in inputs]

    with pytest.raises(ValueError, match=r"q must be replicated or sharded by batch .* or head .*dim=2"):
        ka.attention(*spread(padded(), Shard(2)))
    with pytest.raises(ValueError, match=r"q must be replicated or sharded by head \(dimension 1\)"):
        hstu(*spread(packed(), Shard(0)), OFFSETS)
    with pytest.raises(ValueError, match=r"k must split evenly by head over 2 ranks, got shape \[2, 3,"):
        ka.attention(*spread(padded(3, 6), Shard(1)))
    other_mesh = init_device_mesh("cpu", (1, 2))
    mask = distribute_tensor(torch.ones(TOKENS, TOKENS, dtype=torch.bool), other_mesh, [Replicate()] * 2)
    with pytest.raises(ValueError, match=r"^mask must be on the other operands'"):
        ka.attention(*spread(padded(), Shard(1)), mask=mask)
    with pytest.raises(TypeError, match="q must be a DTensor"):
        ka.attention(padded()[0], *spread(padded()[1:], Shard(1)))
    with pytest.raises((NotImplementedError, RuntimeError), match="keen_attn.hstu_forward"):
        hstu(*packed(), *spread([OFFSETS], Replicate()))


def case_sequence_softmax():
    for heads, kv_heads in ((4, 4), (4, 2), (4, 1), (6, 3)):
        check_heads_traded(ka.attention, padded(kv_heads, heads), causal=True, window=(7, 0))
    check_heads_traded(ka.attention, padded(), mask=torch.rand(2, 4, TOKENS, TOKENS) < 0.7)
    check_heads_traded(ka.attention_packed, packed(), OFFSETS, causal=True)


def case_sequence_hstu():
    check_heads_traded(hstu, packed(), OFFSETS)


def dsa_on_shards(q, kv, index_q, index_k, weights):
    offset = dist.get_rank() * q.shape[0]
    return dsa(q, gather_keys(kv), index_q, gather_keys(index_k), weights, offset)


def case_sequence_dsa():
    check_sequence_shards(dsa, dsa_on_shards, sparse(), 0)
    keys = torch.randn(TOKENS, 4).to(torch.float8_e4m3fn)
    assert torch.equal(gather_keys(own(keys)).float(), keys.float())


def case_sequence_compiled():
    check_heads_traded(ka.attention, padded(kv_heads=1), causal=True, wrap=compiled)
    check_sequence_shards(dsa, compiled(dsa_on_shards), sparse(), 0)


def case_sequence_subgroup():
    group, _ = dist.new_subgroups(1)
    inputs = [x + dist.get_rank() for x in padded()]
    assert_close(sequence_parallel(ka.attention, *inputs, group=group), ka.attention(*inputs))
    assert_close(gather_keys(inputs[0], group), inputs[0])


def case_sequence_refusals():
    with pytest.raises(ValueError, match="heads that the group's 2 ranks divide, got 3"):
        sequence_parallel(ka.attention, *padded(3, 3))
    with pytest.raises(
        ValueError, match=r"x must have the same shape .* \[3\] on rank 0 and \[4\] on rank 1"
    ):
        gather_keys(torch.zeros(3 + dist.get_rank()))
    with pytest.raises(ValueError, match="q must have the same shape on every rank"):
        sequence_parallel(hstu, *(x[dist.get_rank() :] for x in packed()), OFFSETS)
    with pytest.raises(TypeError, match="group must be a ProcessGroup .* got int"):
        gather_keys(torch.zeros(3), 0)


def case_second_derivatives_are_refused():
    def traded(q, k, v):
        return sequence_parallel(ka.attention, q, k, v)

    def gathered(q, kv, *_):
        return ka.sparse_mla(q, gather_keys(kv), OFFSETS.expand(TOKENS, 4), scale=1, value_dim=5)[0]

    def spread(*operands):
        return ka.attention(*(DTensor.from_local(x, mesh(), [Shard(1)]) for x in operands)).to_local()

    for function, inputs in ((traded, padded()), (gathered, sparse()), (spread, padded())):
        (grad,) = torch.autograd.grad(function(*inputs).sum(), inputs[1], create_graph=True)
        with pytest.raises(ka.UnsupportedError, match="cannot differentiate twice"):
            torch.autograd.grad(grad.square().sum() + inputs[1].sum(), inputs[1])

    *operands, dout = (distribute_tensor(x, mesh(), [Shard(1)]) for x in leaves(*[(1, 2, 3, 4)] * 4))
    (wanted,) = torch.autograd.grad(ka.attention(*operands), operands[0], dout)
    (grad,) = torch.autograd.grad(ka.attention(*operands), operands[0], dout, create_graph=True)
    assert torch.equal(grad.to_local(), wanted.to_local())
    for source in (*operands, dout):
        with pytest.raises(ka.UnsupportedError, match="cannot differentiate twice"):
            torch.autograd.grad((grad + source).to_local().sum(), source, retain_graph=True)


@contextmanager
def sharded_context(tensors, dim, balanced=True):
    """PyTorch's `context_parallel`. It gives this rank's shards of `tensors`."""
    shards = [x.detach().clone() for x in tensors]
    _cp_options.enable_load_balance = balanced
    with context_parallel(mesh(), buffers=shards, buffer_seq_dims=[dim] * len(shards)):
        yield [x.clone() for x in shards]


def check_context_parallel(function, balanced=True, **options):
    inputs = padded(kv_heads=1)
    wanted = with_gradients(partial(ka.scaled_dot_product_attention, **options), inputs)
    with sharded_context([*inputs, *wanted], 2, balanced) as shards:
        got = with_gradients(partial(function, **options), [x.requires_grad_() for x in shards[:3]])
    assert_close(got, shards[3:])


def functional(*operands, **options):
    return F.scaled_dot_product_attention(*operands, **options)


def overridden(*operands, **options):
    with ka.override_sdpa():
        return functional(*operands, **options)


def case_context_parallel():
    stock = F.scaled_dot_product_attention
    for balanced, causal in ((True, True), (False, True), (False, False)):
        check = partial(check_context_parallel, balanced=balanced, is_causal=causal, enable_gqa=True)
        check(ka.scaled_dot_product_attention)
        check(overridden)
        with ka.override_sdpa():
            check(functional)
            with sdpa_kernel(SDPBackend.MATH):
                check(functional)
    assert F.scaled_dot_product_attention is stock


def case_context_parallel_dropout():
    """With the identity for values, the output is the weights. The ranks are seeded alike."""
    values = torch.eye(64).repeat(1, 4, 1, 1)
    with sharded_context([values], 2, balanced=False) as (v,):
        out = ka.scaled_dot_product_attention(v * 0, v * 0, v.requires_grad_(), dropout_p=0.5)
        (dv,) = torch.autograd.grad(out, v, v.detach())
    weights, dv = (gather_keys(x.detach()[0].transpose(0, 1)).transpose(0, 1) for x in (out, dv))
    assert weights.unique().tolist() == [0, 2 / 64] and torch.equal(dv, weights.mT)
    assert len(weights.unique(dim=0)) == 4
    assert len(gather_keys(torch.rand(1)).unique()) == 1


def case_context_parallel_after_compiling():
    function, inputs = torch.compile(ka.scaled_dot_product_attention, backend="aot_eager"), padded(kv_heads=1)
    function(*(own(x, 2).detach().clone().requires_grad_() for x in inputs), is_causal=True)
    check_context_parallel(function, is_causal=True)


def case_context_parallel_and_an_override_end_in_any_order():
    stock, switch = F.scaled_dot_product_attention, ka.override_sdpa()
    with sharded_context(padded(), 2):
        switch.restore()
        assert F.scaled_dot_product_attention.__module__.startswith("torch.distributed")
        switch = ka.override_sdpa()
    switch.restore()
    assert F.scaled_dot_product_attention is stock


def case_context_parallel_refusals():
    with ka.override_sdpa(), sharded_context(padded(4), 2) as shards:
        with pytest.raises(ka.UnsupportedError, match="attn_mask must be None on every rank"):
            functional(*shards, None if dist.get_rank() else torch.ones(2, 1, 6, 6, dtype=torch.bool))
        with pytest.raises(ka.UnsupportedError, match="attn_mask must be None on every rank"):
            functional(*shards, torch.zeros(2, 1, 6, 6))
        with pytest.raises(ka.UnsupportedError, match="load balancing needs is_causal=True"):
            functional(*shards)


def case_context_parallel_models():
    if find_spec("transformers") is None:
        return
    from transformers.models.llama import modeling_llama

    from keen_attn.integrations.transformers import register, use_sparse_kernels
    from transformers_problems import batch, build, keen_twin

    def check(model, layout, balanced=True, **options):
        inputs = {"position_ids": torch.arange(16).expand(3, -1)} | batch(layout, 16)
        wanted = model(**inputs, **options).logits
        with sharded_context([wanted, *inputs.values()], 1, balanced) as (wanted, *shards):
            got = model(**dict(zip(inputs, shards, strict=True)), **options).logits
        assert_close(got, wanted, atol=1e-4, rtol=1e-4)

    register()
    with ka.override_sdpa():
        check(build("llama"), "whole")
        check(build("llama"), "whole", balanced=False, use_cache=False)
    for family in ("gemma2", "gpt_oss", "llama", "qwen2", "llama4_text"):
        model = keen_twin(build(family, "eager"))
        for layout in ("whole", "packed", "holes"):
            check(model, layout)
            check(model, layout, balanced=False, use_cache=False)

    # Some models show their positions to their layers, and not to their mask.
    describe = modeling_llama.create_causal_mask
    with mock.patch.object(modeling_llama, "create_causal_mask", lambda position_ids, **x: describe(**x)):
        check(keen_twin(build("llama")), "packed")

    ids = batch("whole", 16)["input_ids"]
    cached = model(ids)
    with sharded_context([ids], 1) as (shard,):
        with pytest.raises(ka.UnsupportedError, match=r"attention_mask must be .* \[B, 8\] .* got \[3, 16\]"):
            model(shard, attention_mask=torch.ones_like(ids))
        with pytest.raises(ka.UnsupportedError, match="no earlier keys in the cache"):
            model(shard, past_key_values=cached.past_key_values)
        with pytest.raises(ka.UnsupportedError, match="cannot attend across the ranks"):
            use_sparse_kernels(build("deepseek_v32"))(shard)


def case_context_parallel_beyond_the_heads():
    """The ranks do not divide 3 heads. Four of them run this case and the next too."""
    inputs = leaves((2, 3, 16, 8), (2, 1, 16, 8), (2, 1, 16, 5))
    for balanced, causal in ((True, True), (False, True), (False, False)):
        for function in (ka.scaled_dot_product_attention, overridden):
            options = {"is_causal": causal, "scale": 0.3, "enable_gqa": True}
            wanted = with_gradients(partial(ka.scaled_dot_product_attention, **options), inputs)
            with sharded_context([*inputs, *wanted], 2, balanced) as shards:
                got = with_gradients(partial(function, **options), [x.requires_grad_() for x in shards[:3]])
            assert_close(got, shards[3:])
    with sharded_context([torch.eye(64)[None, None]], 2, balanced=False) as (v,):
        weights = ka.scaled_dot_product_attention(v * 0, v * 0, v, dropout_p=0.5)[0, 0]
    assert len(gather_keys(weights).unique(dim=0)) == 64  # no two rows drop the same keys


def case_context_parallel_models_beyond_the_heads():
    if find_spec("transformers") is None:
        return
    from keen_attn.integrations.transformers import register
    from transformers_problems import assert_same, batch, build, keen_twin

    def step(model, inputs):
        logits = model(**inputs).logits
        names, weights = zip(*model.named_parameters(), strict=True)
        return logits, dict(zip(names, torch.autograd.grad(logits.square().sum(), weights), strict=True))

    register()
    for family, layout, balanced in (
        ("llama", "holes", True),
        ("gpt_oss", "packed", True),
        ("qwen2", "packed", False),
    ):
        model = keen_twin(build(family, "eager", num_attention_heads=1, num_key_value_heads=1))
        inputs = {"position_ids": torch.arange(16).expand(3, -1)} | batch(layout, 16)
        wanted, wanted_grads = step(model, inputs)
        with sharded_context([wanted, *inputs.values()], 1, balanced) as (wanted, *shards):
            got, grads = step(model, dict(zip(inputs, shards, strict=True)))
        assert_close(got, wanted, atol=1e-4, rtol=1e-4)
        for grad in grads.values():
            dist.all_reduce(grad)
        assert_same(grads, wanted_grads)


def case_modified_scores_with_heads_traded():
    tables = leaves((4, TOKENS, TOKENS), (4,), (4,))

    def attend(operator, q, k, v):
        bias, sink, slopes = tables
        options = {"bias": bias, "sink": sink, "score_mod": lambda s, b, h, i, j: s * slopes[h] + h * j}
        out, lse = operator(q, k, v, softcap=2, return_lse=True, **options)
        return out * lse[..., None].sigmoid()

    inputs = padded()
    shards = [own(x, 2).detach().requires_grad_() for x in inputs]
    whole, part = attend(ka.attention, *inputs), attend(partial(sequence_parallel, ka.attention), *shards)
    assert_close(part, own(whole, 2), rtol=1e-6, atol=1e-6)
    for got, want in zip(
        *(torch.autograd.grad(x.square().sum(), tables) for x in (part, whole)), strict=True
    ):
        dist.all_reduce(got)
        assert_close(got, want, rtol=1e-5, atol=1e-5)
    with pytest.raises(ka.UnsupportedError, match="no dropout_p"):
        sequence_parallel(ka.attention, *shards, dropout_p=0.5)
    with pytest.raises(ka.UnsupportedError, match="no BlockMask"):
        sequence_parallel(
            ka.attention, *shards, mask=create_block_mask(noop_mask, 1, 1, TOKENS, TOKENS, "cpu")
        )


def case_modified_scores_on_dtensors():
    def attend(q, k, v, sink, bias, table):
        options = {"sink": sink, "bias": bias, "score_mod": lambda s, b, h, i, j: s * table[i - j]}
        return ka.attention(q, k, v, softcap=2, **options)

    def with_lse(q, k, v):
        out, lse = ka.attention(q, k, v, return_lse=True)
        return out * lse[..., None]

    inputs = padded() + leaves((4,), (1, 1, TOKENS, TOKENS), (2 * TOKENS,))
    check_dtensors(attend, inputs, (1, 1, 1, 0, None, None))
    check_dtensors(attend, inputs, (0, 0, 0, None, None, 0), compiled)
    check_dtensors(with_lse, padded(), (1, 1, 1))
    by_head = partial(ka.attention, score_mod=lambda s, b, h, i, j: s * h)
    check_dtensors(by_head, padded(), (0, 0, 0))


def case_no_coordinate_of_a_dtensor_is_silently_local():
    for dim, options, message in [
        (1, {"score_mod": lambda s, b, h, i, j: s * h}, "depend on the head"),
        (0, {"score_mod": lambda s, b, h, i, j: s * b}, "depend on the batch"),
        (1, {"bias": torch.zeros(4, 1, TOKENS)}, "depend on the head"),
        (0, {"dropout_p": 0.5}, "dropout_p takes no DTensors"),
    ]:
        operands = [distribute_tensor(x.detach(), mesh(), [Shard(dim)]) for x in padded()]
        with pytest.raises(ka.UnsupportedError, match=message):
            ka.attention(*operands, **options)
    with pytest.raises(TypeError, match="q must be a DTensor"):
        ka.attention(*padded(), bias=distribute_tensor(torch.zeros(TOKENS), mesh(), [Shard(0)]))


def case_docs():
    page = Path(__file__).parents[1] / "docs/distributed.md"
    namespace = {}
    for block in re.findall(
        r"^```py\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    ):
        exec(block, namespace)
    assert namespace["kv"].grad.any() and namespace["index_k"].grad.any()


def main(folder, ending):
    """Run the cases whose names end so. Write each one's traceback, or None, to a file named for the rank."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    outcomes = {}
    for name, case in list(globals().items()):
        if name.startswith("case_") and name.endswith(ending):
            torch.manual_seed(0)
            try:
                outcomes[name] = case()
            except (Exception, pytest.fail.Exception):
                outcomes[name] = traceback.format_exc()
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    os._exit(0)  # the mesh keeps gloo's threads alive, and they may abort an interpreter that is ending


if __name__ == "__main__":
    main(*sys.argv[1:])
