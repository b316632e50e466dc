"""The PyTorch modes that change how a call runs: tracing, transforms and autocast."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.fx import Proxy

from keen_attn.errors import UnsupportedError

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")

PLAIN = frozenset({Tensor, torch.nn.Parameter})

# One cheap test for every device type. Where it is true, `autocast` looks closer.
any_autocast = torch._C._is_any_autocast_enabled


def needs_operator(*tensors: Any) -> bool:
    """Whether a call has to run as one PyTorch operator. Give this every tensor that a backend would touch.

    A tracer, a mode or a subclass has to see the call. And a kernel reads memory as it is, so the dispatcher
    has to spell out a tensor that is only marked as negated or as zero. Other calls go straight to a backend,
    since the dispatcher takes longer than launching a kernel.
    """
    if is_compiling():
        return True
    if _is_tracing():  # it would miss a launch, and freeze each choice that a length decides
        raise UnsupportedError("torch.jit.trace cannot record keen_attn's operators; use torch.export")
    for x in tensors:
        if x is not None and (type(x) not in PLAIN or x.is_neg() or x._is_zerotensor()):
            return True
    return tensors[0].is_meta or _len_torch_dispatch_stack() > 0 or _are_functorch_transforms_active()


def vectorized(*grads: Tensor | None) -> bool:
    """Whether a backward is run for a batch of gradients at once, as by `jacobian(..., vectorize=True)`."""
    return any(x is not None and torch._C._functorch.is_legacy_batchedtensor(x) for x in grads)


def any_mode() -> bool:
    """Whether a tracer, a dispatch mode, a transform or forward-mode differentiation is active."""
    return bool(
        _is_tracing()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def inside_autograd_function() -> bool:
    """Only their forwards and inference mode turn forward-mode differentiation off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def constant_to_dynamo(function: _F) -> _F:
    """This is `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_to_dynamo
def is_exporting() -> bool:
    """The Dynamo of torch 2.11 would answer yes under `torch.compile` too, if it saw the question."""
    return torch.compiler.is_exporting()


def as_node(function: Callable[..., Any], proxy: Proxy, arguments: dict[str, Any]) -> Any:
    """Under `torch.fx.symbolic_trace`, record a whole call, whose checks need real shapes."""
    return proxy.tracer.create_proxy("call_function", function, (), dict(arguments))


def has_tangent(*tensors: Tensor | None) -> bool:
    """Whether forward-mode differentiation reaches a tensor. An operator would silently drop its tangent."""
    return forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    )


def transformed(*tensors: Tensor) -> bool:
    """Whether a call on these runs under a `torch.func` transform or forward-mode differentiation."""
    return _are_functorch_transforms_active() or has_tangent(*tensors)


def autocast(x: _T) -> _T:
    """Cast `x` as autocast casts an operand of a matrix product. Anything else is left for validation."""
    if isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float16, torch.bfloat16) and not x.is_meta:
        kind = x.device.type
        if torch.is_autocast_enabled(kind):
            return x.to(torch.get_autocast_dtype(kind))  # type: ignore[return-value]
    return x
