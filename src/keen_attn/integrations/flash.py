"""keen-attn as an implementation of PyTorch's flash attention operators."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from keen_attn.errors import UnsupportedError, warn_once
from keen_attn.kernels.launch import softmax as kernels
from keen_attn.ops import partial_softmax
from keen_attn.ops.arguments import check_offset_pair
from keen_attn.ops.backends import Backend
from keen_attn.ops.flat_mask import flatten_mask
from keen_attn.ops.operands import check_padded_qkv, check_qkv
from keen_attn.ops.softmax import Precision, check_options
from keen_attn.options import SoftmaxOptions
from keen_attn.runtime.devices import describe
from keen_attn.runtime.probe import unusable_gpu

__all__ = ["register"]

NAME = "keen"

_Arguments = dict[str, Any]  # of an operator, by the names in its schema


def register(*, backend: Backend = "auto", precision: Precision = "high") -> None:
    """Make `torch.nn.attention.activate_flash_attention_impl("keen")` available.

    A later call changes the options from the next activation on.

    Args:
        backend: as in `ka.attention`, but `"auto"` leaves every GPU call that no kernel serves to PyTorch.
        precision: as in `ka.attention`.
    """
    check_options(None, precision, False, backend)
    register_flash_attention_impl(NAME, register_fn=functools.partial(_Activation, backend, precision))


class _Problem(NamedTuple):
    """An operator's call, in the layouts of `attention` or `attention_packed`."""

    arguments: _Arguments
    options: SoftmaxOptions
    swaps: bool  # whether the operator takes `[B, S, H, D]`

    def take(self, *names: str) -> list[Tensor]:
        return [
            self.arguments[name].transpose(1, 2) if self.swaps else self.arguments[name] for name in names
        ]

    def give(self, x: Tensor, name: str) -> Tensor:
        """`x` with the strides that PyTorch's compiler expects: those of `empty_like` of that argument."""
        x, like = x.transpose(1, 2) if self.swaps else x, torch.empty_like(self.arguments[name])
        return x if x.stride() == like.stride() else like.copy_(x)


def _forward(problem: _Problem) -> tuple[Tensor, ...]:
    """`out`, `lse`, and what only dropout would fill: two tensors of the generator's state, and a mask."""
    q, k, v = problem.take("query", "key", "value")
    out, lse = partial_softmax.forward(q, k, v, problem.options)
    lse = lse.float().masked_fill(lse.isneginf(), torch.inf)  # PyTorch's mark of a row that sees no key
    state = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
    return problem.give(out, "query"), (lse.T if q.ndim == 3 else lse).contiguous(), *state, q.new_empty(0)


def _forward_into(problem: _Problem) -> Tensor:
    given, query = problem.arguments["out"], problem.arguments["query"]
    if (given.shape, given.dtype, given.device) != (query.shape, query.dtype, query.device):
        raise ValueError(
            f"out must be like query, {query.dtype} {list(query.shape)} on {query.device}, "
            f"got {given.dtype} {list(given.shape)} on {given.device}"
        )
    out, lse, *_ = _forward(problem)
    given.copy_(out)
    return lse


def _sdpa_forward(problem: _Problem) -> tuple[Any, ...]:
    out, lse, *rest = _forward(problem)
    return out, lse, None, None, out.shape[2], problem.arguments["key"].shape[2], *rest


def _backward(problem: _Problem) -> tuple[Tensor, ...]:
    dout, q, k, v, out = problem.take("grad_out", "query", "key", "value", "out")
    lse = problem.arguments["logsumexp"]
    shapes = {"grad_out": dout.shape, "out": out.shape}
    if wrong := [name for name, shape in shapes.items() if shape != q.shape]:
        raise ValueError(f"{' and '.join(wrong)} must have the shape of query")
    if lse.shape != (rows := (q.shape[1], q.shape[0]) if q.ndim == 3 else q.shape[:3]):
        raise ValueError(f"logsumexp must have shape {list(rows)}, got {list(lse.shape)}")
    grads = partial_softmax.backward(dout, q, k, v, out, lse.T if q.ndim == 3 else lse, problem.options)
    return tuple(map(problem.give, grads, ("query", "key", "value")))


_OPERATORS: dict[str, Callable[[_Problem], Any]] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": _backward,
}

# Any other argument, also one that a later PyTorch adds, must be off.
_UNDERSTOOD = {"query", "key", "value", "out", "grad_out", "logsumexp", "cum_seq_q", "cum_seq_k", "scale"}
_UNDERSTOOD |= {"is_causal", "window_size_left", "window_size_right"}
_UNDERSTOOD |= {"max_q", "max_k", "num_splits", "rng_state", "unused", "philox_seed", "philox_offset"}


class _Activation:
    """Our kernels in PyTorch's dispatcher. Its registry calls `remove`."""

    def __init__(self, backend: Backend, precision: Precision) -> None:
        self._backend, self._precision = backend, precision
        self._library = torch.library.Library("aten", "IMPL")
        for name in _OPERATORS:
            if not hasattr(torch.ops.aten, name):  # an older PyTorch
                continue
            operator = getattr(torch.ops.aten, name).default
            names = [argument.name for argument in operator._schema.arguments]
            for key in ("CPU", "CUDA"):
                exists = operator.has_kernel_for_dispatch_key(key)
                stock = torch.library.get_kernel(operator, key) if exists else None
                kernel = functools.partial(self._run, name, names, stock)
                with warnings.catch_warnings():  # overriding is what the user has asked for
                    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                    self._library.impl(name, kernel, key, with_keyset=True, allow_override=True)

    def remove(self) -> None:
        self._library._destroy()

    def _run(self, name: str, names: list[str], stock: Any, keys: Any, /, *given: Any, **named: Any) -> Any:
        arguments = dict(zip(names, given, strict=False)) | named
        if not (reasons := _obstacles(arguments, self._backend)):
            return _OPERATORS[name](self._problem(arguments, name.startswith("_flash")))
        if self._backend != "auto" or stock is None:
            raise UnsupportedError(f"keen_attn cannot run aten.{name}: " + "; ".join(reasons))
        warn_once("PyTorch's flash attention", reasons)
        return stock.call_boxed(keys, *given, **named)

    def _problem(self, arguments: _Arguments, has_heads_last: bool) -> _Problem:
        q, k, v = arguments["query"], arguments["key"], arguments["value"]
        cu_q, cu_k = arguments.get("cum_seq_q"), arguments.get("cum_seq_k")
        if is_packed := has_heads_last and cu_q is not None:
            check_qkv(q, k, v)
            batch, cu_k = check_offset_pair(cu_q, cu_k, q.device)
        else:
            if has_heads_last:
                q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            check_padded_qkv(q, k, v)
            batch, cu_q, cu_k = q.shape[0], None, None
        window = arguments.get("window_size_left"), arguments.get("window_size_right")
        mask = flatten_mask(arguments.get("is_causal", False), window, None, q, batch)
        settings = arguments.get("scale"), self._precision, False, self._backend
        options = check_options(*settings, mask, None, cu_q, cu_k)
        return _Problem(arguments, options, has_heads_last and not is_packed)


def _obstacles(arguments: _Arguments, backend: Backend) -> list[str]:
    query, value = arguments["query"], arguments["value"]
    reasons = [
        f'the flash attention "{NAME}" takes no {name}'
        for name, x in arguments.items()
        if name not in _UNDERSTOOD and (isinstance(x, Tensor) or x)
    ]
    if query.shape[-1] != value.shape[-1]:
        reasons.append("PyTorch's flash attention operators need one head size for query and value")
    if backend == "auto" and query.is_cuda:
        index, size = query.get_device(), query.shape[-1]
        reasons += kernels.unsupported(describe(index).arch, query.dtype, size, size)
        reasons += filter(None, [unusable_gpu(index)])
    return reasons
