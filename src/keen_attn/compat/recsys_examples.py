"""NVIDIA's recsys-examples, which imports FBGEMM's package `hstu` and calls the operators under it."""

import inspect
import re
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from keen_attn.compat import _fbgemm_operators as operators
from keen_attn.compat import fbgemm
from keen_attn.compat._replacing import mismatch

__all__ = ["install"]

_LAYER = "ops.fused_hstu_op"
_OPERATORS = "hstu_varlen_fwd_80", "hstu_varlen_bwd_80", "hstu_varlen_fwd_90", "hstu_varlen_bwd_90"
_SIGNATURE = inspect.signature(fbgemm.hstu_attn_varlen_func)


def install() -> None:
    """Stand in for the package `hstu`, and for `torch.ops.fbgemm.hstu_varlen_*`, in this process.

    Call it before importing recsys-examples, with its `examples/hstu` on the path. It raises
    `UnsupportedError`, and changes nothing, if the fused layer calls other operators than it knows.
    """
    _check_layer()
    if (present := sys.modules.get("hstu")) is not None:
        if vars(present).get("hstu_attn_varlen_func") is hstu_attn_varlen_func:
            return
        raise RuntimeError(
            "the package hstu is already imported, so its functions may be in use: "
            "call install() before importing it or recsys-examples"
        )
    blackwell = _provide(
        "hstu.hstu_blackwell.hstu_ops_gpu", hstu_varlen_bwd_100=operators.hstu_varlen_bwd_100
    )
    _provide(
        "hstu",
        hstu_attn_varlen_func=hstu_attn_varlen_func,
        hstu_ops_gpu=_provide("hstu.hstu_ops_gpu"),  # FBGEMM's registers shapes, which our operators have
        hstu_blackwell=_provide("hstu.hstu_blackwell", hstu_ops_gpu=blackwell),
    )
    _provide("fbgemm_gpu.experimental.hstu.hstu_blackwell", hstu_ops_gpu=blackwell)  # which is tried first
    # An attribute hides an operator of its name. A definition would clash with FBGEMM's, if that is loaded.
    for name in _OPERATORS:
        setattr(torch.ops.fbgemm, name, getattr(operators, name))


def hstu_attn_varlen_func(*args: Any, **kwargs: Any) -> Tensor:
    """`compat.fbgemm`'s, except on compute capability 10, where FBGEMM always divides by `max_seqlen_q`.

    The fused layer pairs it with `hstu_varlen_bwd_100` there, which is told no other divisor.
    """
    if torch.cuda.is_available() and torch.cuda.get_device_properties(0).major == 10:
        arguments = _SIGNATURE.bind(*args, **kwargs).arguments
        arguments["scaling_seqlen"] = -1
        return fbgemm.hstu_attn_varlen_func(**arguments)
    return fbgemm.hstu_attn_varlen_func(*args, **kwargs)


hstu_attn_varlen_func.__signature__ = _SIGNATURE  # type: ignore[attr-defined]


def _check_layer() -> None:
    """This reads the layer's source, since importing it would need `hstu`."""
    spec = find_spec(_LAYER) if find_spec("ops") else None
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(
            f"found no {_LAYER}: put the folder examples/hstu of recsys-examples on sys.path", name=_LAYER
        )
    source = Path(spec.origin).read_text(encoding="utf-8")
    called = set(re.findall(r"\btorch\.ops\.fbgemm\.(hstu_\w+)\(", source))
    if not called or not re.search(r"^import hstu\b", source, re.MULTILINE):
        raise mismatch("recsys-examples", f"{_LAYER} does not use hstu and torch.ops.fbgemm.hstu_varlen_*")
    called.update(re.findall(r"\.(hstu_varlen_\w+)\(", source))
    if unknown := sorted(called - {*_OPERATORS, "hstu_varlen_bwd_100"}):
        raise mismatch("recsys-examples", f"{_LAYER} calls {', '.join(unknown)}")


def _provide(name: str, **members: object) -> ModuleType:
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members)
    return module
