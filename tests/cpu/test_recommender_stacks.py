"""`install()` for the three recommender stacks, on stand-ins with their modules' names and calls."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

import keen_attn as ka
from compat_tools import differentiate, impose_function
from hstu_problems import Problem
from keen_attn.compat import _fbgemm_operators, fbgemm, generative_recommenders, recsys_examples, torcheasyrec
from sites import CPU, NAN

LENGTHS, TARGETS = [9, 5, 12], torch.tensor([3, 0, 4])
OPERATORS = [f"hstu_varlen_{way}_{gpu}" for way in ("fwd", "bwd") for gpu in (80, 90)]

META, TZREC = "generative_recommenders", "tzrec"
META_FUSED = f"{META}.ops.triton.triton_hstu_preprocess_and_attention"
TZREC_FUSED = f"{TZREC}.ops._triton.triton_hstu_preprocess_and_attention"
CUTLASS = f"{TZREC}.ops._cuda.cutlass_hstu_attention"
FUSED_LAYER = """
import hstu
import hstu.hstu_ops_gpu
import torch
from hstu.hstu_blackwell import hstu_ops_gpu

def forward(*arguments):
    return torch.ops.fbgemm.hstu_varlen_fwd_90(*arguments)
"""


def stack(root, triton, layer, mha, delta, forward, backward):
    """The sources of a library whose four functions have these parameters, and return nothing."""
    passes, attention = f"{root}.ops.{triton}.triton_hstu_attention", f"{root}.ops.hstu_attention"
    names = "triton_hstu_attention_fwd", "triton_hstu_attention_bwd"
    fused = f"{root}.ops.{triton}.triton_hstu_preprocess_and_attention"
    return {
        attention: f"def hstu_mha({mha}): pass\ndef delta_hstu_mha({delta}): pass",
        passes: f"def {names[0]}({forward}): pass\ndef {names[1]}({backward}): pass",
        fused: f"from {passes} import {','.join(names)}",
        f"{root}.ops.hstu_compute": f"from {attention} import hstu_mha",
        f"{root}.{layer}": f"from {attention} import delta_hstu_mha",
    }


MHA = "max_seq_len, alpha, q, k, v, seq_offsets, causal, dropout_pr, training, num_targets"
MASK, TAIL = "max_attn_len, contextual_seq_len", "min_full_attn_seq_len, sort_by_length, kernel, enable_tma"
DELTA = f"max_seq_len, alpha, delta_q, k, v, seq_offsets, num_targets, {MASK}, kernel, enable_tma"
BACKWARD = "dout, q, k, v, dq, dk, dv, seq_offsets, num_targets, N, alpha"
TUNING = "sort_by_length_indices, enable_tma"
META_SOURCES = stack(
    META,
    "triton",
    "modules.stu",
    f"{MHA}, attn_scale, {MASK}, {TAIL}",
    DELTA,
    f"N, alpha, q, k, v, seq_offsets, num_targets, {MASK}, {TUNING}, num_softmax_heads",
    f"{BACKWARD}, {MASK}, {TUNING}, num_softmax_heads",
)
TZREC_SOURCES = {CUTLASS: "hstu_attn_varlen_func = None"} | stack(
    TZREC,
    "_triton",
    "modules.gr.stu",
    f"{MHA}, {MASK}, {TAIL}, attn_func, scaling_seqlen",
    f"{DELTA}, scaling_seqlen",
    f"N, alpha, q, k, v, seq_offsets, causal, num_targets, {MASK}, {TUNING}, scaling_seqlen",
    f"{BACKWARD}, max_attn_len, causal, contextual_seq_len, {TUNING}, scaling_seqlen",
)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """It writes modules from their sources. What they and `install()` leave in the process is removed."""
    roots = META, TZREC, "ops", "hstu", "fbgemm_gpu", "early"
    monkeypatch.setattr(torcheasyrec, "find_spec", lambda name: name)  # as if Triton were installed

    def write(sources):
        for name, source in sources.items():
            file = tmp_path / f"{name.replace('.', '/')}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for name in [name for name in sys.modules if name.split(".")[0] in roots]:
        del sys.modules[name]
    for name in OPERATORS:
        vars(torch.ops.fbgemm).pop(name, None)


def small(mask, **options):
    options = {"dims": (8, 8), "dtype": torch.float32, "alpha": 0.25} | options
    return Problem(CPU, LENGTHS, mask=mask, **options)


def columns(problem):
    """`dq`, `dk` and `dv` as the layers give them: parts of each row of one tensor."""
    widths = [x[0].numel() for x in (problem.q, problem.k, problem.v)]
    parts = problem.q.new_full((len(problem.q), sum(widths)), NAN).split(widths, 1)
    return [part.unflatten(1, (2, -1)) for part in parts]


@pytest.mark.parametrize(("targets", "contexts", "reach"), [(None, 0, 0), (None, 0, 3), (TARGETS, 2, 3)])
@pytest.mark.parametrize("root", [META, TZREC])
def test_the_fused_triton_layers_get_both_passes(library, root, targets, contexts, reach):
    library(META_SOURCES | TZREC_SOURCES)
    (generative_recommenders if root == META else torcheasyrec).install()
    fused = sys.modules[META_FUSED if root == META else TZREC_FUSED]
    problem = small({"mask": ka.Targets(targets, contexts, 1, reach)}, dims=(8, 4))
    call = {"q": problem.q, "k": problem.k, "v": problem.v, "seq_offsets": problem.cu_q, "alpha": 0.25}
    call |= {"num_targets": targets, "max_attn_len": reach, "contextual_seq_len": contexts}
    call |= {"sort_by_length_indices": torch.tensor([2, 0, 1]), "enable_tma": True}
    if root == META:
        call, refused = call | {"N": 100, "num_softmax_heads": 0}, {"num_softmax_heads": 1}
    else:
        call, refused = call | {"N": 12, "scaling_seqlen": 100, "causal": True}, {"causal": False}
    dq, dk, dv = columns(problem)
    with torch.autocast("cpu"):  # which does not reach a Triton kernel either
        out = fused.triton_hstu_attention_fwd(**call)
    returned = fused.triton_hstu_attention_bwd(dout=problem.dout, dq=dq, dk=dk, dv=dv, **call)
    problem.verify(out, dq, dk, dv)
    assert returned is None if root == META else list(map(id, returned)) == list(map(id, (dq, dk, dv)))
    with pytest.raises(ka.UnsupportedError, match=next(iter(refused))):
        fused.triton_hstu_attention_fwd(**call | refused)
    with pytest.raises(ka.UnsupportedError, match=next(iter(refused))):
        fused.triton_hstu_attention_bwd(dout=problem.dout, dq=dq, dk=dk, dv=dv, **call | refused)


def test_names_imported_earlier_are_replaced_and_a_second_call_is_harmless(library):
    early = f"from {META}.ops.hstu_attention import hstu_mha\ndef delta_hstu_mha(): return 'its own'"
    library(META_SOURCES | {"early": early})
    early = importlib.import_module("early")
    generative_recommenders.install()
    generative_recommenders.install()
    assert early.hstu_mha is sys.modules[f"{META}.ops.hstu_compute"].hstu_mha is ka.compat.meta.hstu_mha
    assert sys.modules[f"{META}.modules.stu"].delta_hstu_mha is ka.compat.meta.delta_hstu_mha
    assert early.delta_hstu_mha() == "its own"


PASSES = f"{META}.ops.triton.triton_hstu_attention"


@pytest.mark.parametrize(
    ("module", "source", "message"),
    [
        (META_FUSED, None, f"has no module {META_FUSED}"),
        (META_FUSED, "", "does not import triton_hstu_attention_fwd"),
        (PASSES, "", "has no function triton_hstu_attention_fwd"),
        (PASSES, META_SOURCES[PASSES].replace("dq, dk", "dk, dq"), r"takes \(dout, q, k, v, dk, dq"),
        (CUTLASS, "", "does not import hstu_attn_varlen_func"),
    ],
    ids=["module", "import", "function", "order", "wheel"],
)
def test_another_version_is_refused_and_left_alone(library, module, source, message):
    sources = META_SOURCES | TZREC_SOURCES | {module: source}
    library({name: text for name, text in sources.items() if text is not None})
    root = module.split(".")[0]
    attention = importlib.import_module(f"{root}.ops.hstu_attention")
    before = attention.hstu_mha
    with pytest.raises(ka.UnsupportedError, match=message):
        (generative_recommenders if root == META else torcheasyrec).install()
    assert attention.hstu_mha is before


def test_a_custom_operator_is_known_by_its_schema(library):
    library(META_SOURCES)

    def one_argument(q: torch.Tensor) -> torch.Tensor:
        return q.clone()

    operator = torch.library.custom_op("stand_in::forward", one_argument, mutates_args=())
    importlib.import_module(PASSES).triton_hstu_attention_fwd = operator
    with pytest.raises(ka.UnsupportedError, match=r"takes \(q\), not \(N, alpha"):
        generative_recommenders.install()


@pytest.mark.parametrize("stack", [generative_recommenders, recsys_examples, torcheasyrec])
def test_a_missing_library_is_an_import_error(library, stack):
    with pytest.raises(ModuleNotFoundError):
        stack.install()


def test_torcheasyrec_needs_neither_triton_nor_the_wheel(library, monkeypatch):
    library({name: source for name, source in TZREC_SOURCES.items() if "_triton" not in name})
    monkeypatch.setattr(torcheasyrec, "find_spec", lambda name: None)
    torcheasyrec.install()
    assert sys.modules[CUTLASS].hstu_attn_varlen_func is fbgemm.hstu_attn_varlen_func
    mha = sys.modules[f"{TZREC}.ops.hstu_compute"].hstu_mha
    problem = small({"mask": ka.Targets(TARGETS, 2, 1, 3)})
    offsets, mask = problem.cu_q, {"num_targets": TARGETS, "max_attn_len": 3, "contextual_seq_len": 2}
    problem.verify(*differentiate(problem, lambda *qkv: mha(100, 0.25, *qkv, offsets, **mask)))

    traced = torch.fx.symbolic_trace(lambda q, k, v, o: mha(12, 0.25, q, k, v, o, scaling_seqlen=100))
    small("causal").verify(traced(problem.q, problem.k, problem.v, offsets))

    last = (offsets[1:, None] - torch.tensor([2, 1])).flatten()
    delta = sys.modules[f"{TZREC}.modules.gr.stu"].delta_hstu_mha
    out = delta(12, 0.25, problem.q[last], problem.k, problem.v, offsets, **mask, scaling_seqlen=100)
    torch.testing.assert_close(out, problem.forward()[last])


def test_torcheasyrecs_attn_func_means_what_its_kernel_makes_of_it():
    problem = small("full")
    func = impose_function(problem, ends=3)[:, :, : len(problem.q)].expand(2, -1, -1)
    operands, offsets = (problem.q, problem.k, problem.v), problem.cu_q

    def attend(kernel, **more):
        mask = {"num_targets": TARGETS, "contextual_seq_len": 2, "attn_func": func, "scaling_seqlen": 100}
        return torcheasyrec.hstu_mha(
            12, 0.25, *operands, offsets, kernel=SimpleNamespace(name=kernel), **mask, **more
        )

    problem.verify(attend("PYTORCH"))
    lengths, counts = (offsets, offsets, None, None, 12, 12, 100), (torch.full((3,), 2), TARGETS)
    fbgemms = fbgemm.hstu_attn_varlen_func(*operands, *lengths, *counts, 1, (-1, 0), 0.25, func=func)
    assert torch.equal(attend("CUTLASS"), fbgemms)
    with pytest.raises(ValueError, match="max_attn_len=0"):
        attend("CUTLASS", max_attn_len=3)
    with pytest.raises(ka.UnsupportedError, match="dropout"):
        attend("PYTORCH", dropout_pr=0.1)


@pytest.mark.parametrize("gpu", [80, 90, 100])
def test_recsys_examples_gets_both_passes(library, monkeypatch, gpu):
    library({"ops.fused_hstu_op": FUSED_LAYER})
    recsys_examples.install()
    layer = importlib.import_module("ops.fused_hstu_op")
    recsys_examples.install()
    contexts = torch.tensor([2, 1, 0])
    divisor = 12 if gpu == 100 else 100
    problem = small({"mask": ka.Targets(TARGETS, contexts, 2)}, dtype=torch.float16, scaling_seqlen=divisor)
    (q, k, v, *offsets), dout, buffers = problem.inputs, problem.dout, columns(problem)
    lengths, mask = (*offsets, None, None, 12, 12, 100), (contexts, TARGETS, 2, -1, 0, 0.25)
    if gpu == 80:
        out, _ = torch.ops.fbgemm.hstu_varlen_fwd_80(q, k, v, *lengths, *mask, None, None)
        found = torch.ops.fbgemm.hstu_varlen_bwd_80(
            dout, q, k, v, *lengths, *buffers, *mask, None, False, None, False
        )
    elif gpu == 90:
        out, _ = layer.forward(q, k, v, *lengths, *mask, None, None, -1, 1)
        operands = dout, None, q, None, k, None, v
        found = torch.ops.fbgemm.hstu_varlen_bwd_90(
            *operands, *lengths, *buffers, *mask, -1, None, False, *[None] * 12, 1, False
        )
    else:
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=10))
            out = layer.hstu.hstu_attn_varlen_func(q, k, v, *lengths, *mask[:3], (-1, 0), alpha=0.25)
        found = layer.hstu_ops_gpu.hstu_varlen_bwd_100(
            dout, q, k, v, *offsets, 12, 12, *buffers, *mask, None, False, None, False
        )
    problem.verify(out, *buffers)
    assert list(map(id, found)) == list(map(id, (*buffers, None)))


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("import hstu_attn_2_cuda", ka.UnsupportedError, "does not use hstu"),
        (FUSED_LAYER.replace("_90", "_130"), ka.UnsupportedError, "calls hstu_varlen_fwd_130"),
        (FUSED_LAYER, RuntimeError, "already imported"),
    ],
    ids=["older", "newer", "late"],
)
def test_recsys_examples_is_not_left_half_served(library, source, error, message):
    library({"ops.fused_hstu_op": source, "hstu": ""})
    theirs = importlib.import_module("hstu")
    with pytest.raises(error, match=message):
        recsys_examples.install()
    assert sys.modules["hstu"] is theirs and not hasattr(torch.ops.fbgemm, "hstu_varlen_fwd_90")


def test_fbgemms_backward_takes_the_options_of_its_forward():
    problem = small("full")
    (q, k, v, *offsets), func = problem.inputs, impose_function(problem)
    lengths = *offsets, torch.tensor([7, 5, 12]), torch.tensor([8, 5, 12]), 12, 12, 100
    leaves = [x.clone().requires_grad_() for x in (q, k, v, torch.randn(3, 1, 12, 12))]
    options = {"alpha": 0.25, "rab": leaves[3], "has_drab": True, "func": func}
    out = fbgemm.hstu_attn_varlen_func(*leaves[:3], *lengths, **options)
    expected, (dq, dk, _) = torch.autograd.grad(out, leaves, problem.dout), columns(problem)
    with torch.no_grad():
        again, rab = _fbgemm_operators.hstu_varlen_fwd_80(
            q, k, v, *lengths, alpha=0.25, rab=leaves[3], func=func
        )
        found = _fbgemm_operators.hstu_varlen_bwd_80(problem.dout, q, k, v, *lengths, dq, dk, **options)
    torch.testing.assert_close((again, rab, dq, dk, *found[2:]), (out, leaves[3], *expected))
    with pytest.raises(ka.UnsupportedError, match="deterministic"):
        _fbgemm_operators.hstu_varlen_bwd_80(problem.dout, q, k, v, *lengths, deterministic=True)


def test_fbgemms_hopper_operators_refuse_fp8():
    q, k, v, *offsets = small("full").inputs
    lengths = *offsets, None, None, 12, 12
    assert _fbgemm_operators.hstu_varlen_fwd_90(q, k, v, *lengths, output_dtype=0)[0].dtype == torch.bfloat16
    with pytest.raises(ValueError, match="output_dtype"):
        _fbgemm_operators.hstu_varlen_fwd_90(q, k, v, *lengths, output_dtype=2)
    with pytest.raises(ka.UnsupportedError, match="FP8"):
        _fbgemm_operators.hstu_varlen_fwd_90(q, k, v, *lengths, quant_mode=0)
    with pytest.raises(ka.UnsupportedError, match="FP8"):
        _fbgemm_operators.hstu_varlen_bwd_90(q, None, q, None, k, None, v, *lengths, q_descale=q)
