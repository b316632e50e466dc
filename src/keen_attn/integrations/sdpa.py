"""`override_sdpa`: putting this library in the place of PyTorch's `scaled_dot_product_attention`."""

import functools
import inspect
import pkgutil
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Proxy
from torch.jit._builtins import _register_builtin

from keen_attn.errors import warn_once
from keen_attn.kernels.launch import softmax as kernels
from keen_attn.ops import context_parallel
from keen_attn.ops.backends import Backend
from keen_attn.ops.causal_bias import pytorch_attention, recognise_stock_function
from keen_attn.ops.modes import any_autocast, autocast, inside_autograd_function
from keen_attn.ops.scored_dispatch import must_repeat
from keen_attn.ops.sdpa import local_attention
from keen_attn.ops.sdpa_arguments import as_number, check_types
from keen_attn.ops.sdpa_order import enabled_kernels
from keen_attn.ops.softmax import Precision, check_options
from keen_attn.runtime.devices import describe
from keen_attn.runtime.probe import unusable_gpu

_Function = Callable[..., Tensor]

_lock = threading.Lock()
# What `torch.nn.functional` held before the first override, then those in force. The last one is installed.
_stack: list[tuple[Any, _Function]] = []


class override_sdpa:  # named like a function, as `torch.no_grad` is
    """Send `torch.nn.functional.scaled_dot_product_attention` to `ka.scaled_dot_product_attention`.

    It holds for all threads, from this call until the end of its `with` block or until `restore()`. Under
    non-reentrant checkpointing it has to hold during the backward too, which calls the function again. Under
    `sdpa_kernel(SDPBackend.MATH)`, calls go to PyTorch.

    Args:
        precision: as in `attention`.
        backend: as in `attention`, but `"auto"` leaves every GPU call that no kernel serves to PyTorch.
    """

    def __init__(self, *, precision: Precision = "high", backend: Backend = "auto") -> None:
        check_options(None, precision, False, backend)
        self._function = _replacement(precision, backend)
        self.__enter__()

    def __enter__(self) -> "override_sdpa":
        self._recomputed = inside_autograd_function()  # then a checkpoint's backward enters it again
        with _lock:
            recognise_stock_function()
            if not _stack:
                _stack.append((None, F.scaled_dot_product_attention))
            if (self, self._function) not in _stack:
                _stack.append((self, self._function))
            F.scaled_dot_product_attention = _stack[-1][1]
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore()

    def restore(self) -> None:
        """End this override. Others stay in force, in whatever order they end."""
        with _lock:
            if (self, self._function) in _stack:
                _stack.remove((self, self._function))
                F.scaled_dot_product_attention = _stack[-1][1]
                if len(_stack) == 1:
                    _stack.clear()
                    context_parallel.rewrap()


class _Replacement:
    """Like PyTorch's builtin, and unlike a function, it can be an attribute of a class or scripted module."""

    def __init__(self, precision: Precision, backend: Backend) -> None:
        self.precision, self.backend = precision, backend
        # PyTorch's `context_parallel` puts its wrapper under the name of the function that it finds.
        self.__name__ = self.__qualname__ = "scaled_dot_product_attention"
        # TorchScript cannot compile it, and takes PyTorch's function for it.
        _register_builtin(self, "aten::scaled_dot_product_attention")

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if type(dropout_p) not in (float, int):
            dropout_p = as_number(dropout_p)
        arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        try:
            check_types(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
            symbolic = isinstance(scale, Proxy)
        except TypeError:
            if not (symbolic := any(isinstance(x, Proxy) for x in arguments)):
                raise
        if symbolic:  # passes over such a graph know only PyTorch's function
            return pytorch_attention(*arguments)
        if not is_compiling() and inside_autograd_function():
            _hold_for_recomputation(self.precision, self.backend)
        if context_parallel.active():
            return context_parallel.attention(self._attend, self.precision, self.backend, *arguments)
        return self._attend(*arguments)

    def _attend(self, *arguments: Any) -> Tensor:
        if _math_only():
            return pytorch_attention(*arguments)
        if self.backend == "auto" and (reasons := _obstacles(arguments[0], arguments[2], arguments[3])):
            if not is_compiling():  # a warning would break the graph
                warn_once("PyTorch's scaled_dot_product_attention", reasons)
            return pytorch_attention(*arguments)
        return local_attention(*arguments, self.precision, self.backend)  # type: ignore[call-arg]

    def __reduce__(self) -> tuple[Any, ...]:
        """It loads as what `torch.nn.functional` then holds, so a saved model does not need this library."""
        return pkgutil.resolve_name, ("torch.nn.functional:scaled_dot_product_attention",)

    def __deepcopy__(self, memo: object) -> "_Replacement":
        return self


_replacement = functools.cache(_Replacement)  # the same each time, so that a block recompiles nothing


def _math_only() -> bool:
    """Whether `sdpa_kernel(SDPBackend.MATH)` holds, which is how a program asks for second derivatives."""
    return enabled_kernels() == 0 and torch._C._get_math_sdp_enabled()


def _hold_for_recomputation(precision: Precision, backend: Backend) -> None:
    """Make each reentrant checkpoint around this call recompute under the override, even after its block.

    It keeps no graph to compare with, so PyTorch's gradients would take the place of ours in silence.
    """
    if _stack and _stack[-1][0]._recomputed:
        return
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            ctx: Any = frame.f_locals.get("ctx")
            run = getattr(ctx, "run_function", None)
            if run is not None and getattr(run, "func", None) is not _recompute:
                ctx.run_function = functools.partial(_recompute, precision, backend, run)
        frame = frame.f_back


def _recompute(precision: Precision, backend: Backend, run: Callable[..., Any], *arguments: Any) -> Any:
    with override_sdpa(precision=precision, backend=backend):
        return run(*arguments)


def _obstacles(query: Tensor, value: Tensor, mask: Tensor | None) -> list[str]:
    """Why no kernel serves a call on a GPU. The torch backend would slow a whole program down there."""
    target, missing = _gpu(query.device)
    if not target or query.is_nested or value.is_nested or torch.jit.is_tracing():
        return []
    # Casting no elements tells the dtype that the call will run in.
    dtype = autocast(query.new_empty(0)).dtype if any_autocast() else query.dtype
    repeats = must_repeat(False, mask is not None and mask.requires_grad and torch.is_grad_enabled())
    reasons = kernels.unsupported(target, dtype, query.shape[-1], value.shape[-1], None, repeats)
    return reasons + ([missing] if missing else [])


@torch.compiler.assume_constant_result
def _gpu(device: torch.device) -> tuple[str | None, str | None]:
    """The target of a CUDA device, and why no kernel can be built for it or loaded on it."""
    return (
        (describe(device.index).arch, unusable_gpu(device.index)) if device.type == "cuda" else (None, None)
    )
