"""The order in memory of the drop-in's result, beside that of PyTorch's own on the same device."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import keen_attn as ka

STOCK = F.scaled_dot_product_attention
OPERANDS = "query", "key", "value"
EYE = torch.eye(16, dtype=torch.bool)


def heads_last(*shape):
    return torch.ones(*shape).transpose(-2, -3)


def sized(size):
    return dict.fromkeys(OPERANDS, heads_last(2, 16, 4, size))


GROUPED = {"key": heads_last(2, 16, 2, 8), "value": heads_last(2, 16, 2, 8), "enable_gqa": True}
LAYOUTS = {
    "plain": {},
    "grouped": GROUPED,
    "grouped with a mask": GROUPED | {"attn_mask": EYE},
    "groups differ": {"key": heads_last(2, 16, 2, 8), "enable_gqa": True},
    "mask": {"attn_mask": EYE},
    "float mask": {"attn_mask": EYE.float()[None, None]},
    "3-D mask": {"attn_mask": EYE[None]},
    "strided mask": {"attn_mask": EYE.float().T},
    "strided boolean mask": {"attn_mask": EYE.T},
    "learned mask": {"attn_mask": EYE.float().requires_grad_()},
    "causal": {"is_causal": True},
    "causal with fewer queries": {"query": heads_last(2, 8, 4, 8), "is_causal": True},
    "expanded": {"query": heads_last(1, 16, 4, 8).expand(2, -1, -1, -1)},
    "rows first": {"query": torch.ones(16, 2, 4, 8).permute(1, 2, 0, 3), "attn_mask": EYE},
    "3-D": dict.fromkeys(OPERANDS, heads_last(16, 4, 8)),
    "3-D with a mask": dict.fromkeys(OPERANDS, heads_last(16, 4, 8)) | {"attn_mask": EYE[None]},
    "5-D": dict.fromkeys(OPERANDS, heads_last(3, 2, 16, 4, 8)),
    "dropout": {"dropout_p": 0.5},
    "value size": {"value": heads_last(2, 16, 4, 24)},
    "odd heads": sized(12),
    "wide heads": sized(512),
    "shared batch": {"key": heads_last(1, 16, 4, 8)},
    "shared head": {"key": heads_last(2, 16, 1, 8), "value": heads_last(2, 16, 1, 8)},
    "strided query": {"query": torch.ones(2, 4, 8, 16).mT},
    "strided key": {"key": torch.ones(2, 4, 8, 16).mT},
}
# Without cuDNN, every GPU chooses as those before Hopper do.
KERNELS = {
    "all": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION],
    "no cuDNN": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION],
}


def moved(x, device):
    """With the same strides."""
    if not torch.is_tensor(x):
        return x
    dtype = torch.bfloat16 if x.is_floating_point() else x.dtype
    values = x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,))
    return values.to(device, dtype).as_strided(x.shape, x.stride()).requires_grad_(x.requires_grad)


def order(x):
    return sorted(range(x.ndim), key=x.stride)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_result_has_pytorchs_order(site, name):
    """The torch backend lays its result out as the kernels do, and needs no compiling."""
    call = {key: moved(x, site.device) for key, x in (sized(8) | LAYOUTS[name]).items()}
    for query in (call["query"], call["query"].contiguous()):
        call["query"] = query
        for kind, kernels in KERNELS.items():
            with sdpa_kernel([*kernels, SDPBackend.MATH]), ka.override_sdpa(backend="torch"):
                want = order(STOCK(**call))
                for _ in range(2):  # a repeated call takes a shorter way
                    assert order(F.scaled_dot_product_attention(**call)) == want, (kind, query.stride())


@pytest.mark.parametrize("name", ["plain", "learned mask", "wide heads"])
def test_a_compiled_call_has_pytorchs_order(site, name, fresh_compiler):
    call = {key: moved(x, site.device) for key, x in (sized(8) | LAYOUTS[name]).items()}
    call["query"] = call["query"].contiguous()
    compiled = torch.compile(ka.scaled_dot_product_attention, fullgraph=True, dynamic=True, backend="eager")
    assert order(compiled(**call, backend="torch")) == order(STOCK(**call))
