"""HSTU attention as the cuDNN frontend (`nvidia-cudnn-frontend` 1.35.1) offers it, on any device."""

from collections.abc import Callable, Iterator
from typing import Any, SupportsInt

import torch
from torch import Tensor

from keen_attn.compat._shared import UNMASKED, check_window, function_mask, refuse
from keen_attn.masks import Intervals
from keen_attn.ops import hstu
from keen_attn.ops.arguments import FLOATS, check_int, check_tensor
from keen_attn.ops.modes import needs_operator
from keen_attn.ops.operands import K_AXES, Q_AXES
from keen_attn.runtime.overlap import check_disjoint
from keen_attn.runtime.streams import run_on

__all__ = ["HSTUBwdSm100", "HSTUFwdSm100", "hstu_attention_backward", "hstu_attention_forward"]

# A PyTorch stream, a driver's `CUstream`, or the integer behind one.
_Stream = torch.cuda.Stream | SupportsInt | None
_Settings = dict[str, Any]  # the operators' keywords that hold no tensor

_LEGACY_STREAMS, _PER_THREAD_STREAM = (0, 1), 2  # the driver's reserved handles
_OUTPUTS = ("o", "dq", "dk", "dv")


class _Results(dict):
    """Tensors by name, which also unpack and index as a tuple does."""

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.values())

    def __getitem__(self, key: str | int) -> Tensor:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self)[key]


def hstu_attention_forward(
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    cu_seqlens_q_tensor: Tensor,
    cu_seqlens_k_tensor: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    window_size: tuple[int, int] = (-1, -1),
    alpha: float = 1.0,
    scaling_seqlen: float | None = None,
    func_tensor: Tensor | None = None,
    paged_kv_tensor: Tensor | None = None,
    page_ids_tensor: Tensor | None = None,
    page_indptrs_tensor: Tensor | None = None,
    stream: _Stream = None,
) -> _Results:
    """The forward pass, as `o_tensor`. The divisor `scaling_seqlen` defaults to `max_seqlen_q`.

    With `paged_kv_tensor`, every key and value comes from the cache.
    """
    settings = _settings(q_tensor, k_tensor, max_seqlen_q, max_seqlen_k, window_size, alpha, scaling_seqlen)
    operands = q_tensor, k_tensor, v_tensor, None, cu_seqlens_q_tensor, cu_seqlens_k_tensor, func_tensor
    pages = paged_kv_tensor, page_ids_tensor, page_indptrs_tensor
    return _Results(o_tensor=_forward(settings, *operands, *pages, _torch_stream(stream, q_tensor)))


def hstu_attention_backward(
    do_tensor: Tensor,
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    cu_seqlens_q_tensor: Tensor,
    cu_seqlens_k_tensor: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    window_size: tuple[int, int] = (-1, -1),
    alpha: float = 1.0,
    scaling_seqlen: float | None = None,
    func_tensor: Tensor | None = None,
    deterministic: bool = False,
    stream: _Stream = None,
    dq_tensor: Tensor | None = None,
    dk_tensor: Tensor | None = None,
    dv_tensor: Tensor | None = None,
) -> _Results:
    """The gradients, as `dq_tensor`, `dk_tensor` and `dv_tensor`. Those that are given are overwritten."""
    settings = _settings(
        q_tensor, k_tensor, max_seqlen_q, max_seqlen_k, window_size, alpha, scaling_seqlen, deterministic
    )
    operands = do_tensor, q_tensor, k_tensor, v_tensor, dq_tensor, dk_tensor, dv_tensor
    metadata = cu_seqlens_q_tensor, cu_seqlens_k_tensor, func_tensor
    dq, dk, dv = _backward(settings, *operands, *metadata, _torch_stream(stream, q_tensor))
    return _Results(dq_tensor=dq, dk_tensor=dk, dv_tensor=dv)


class _Plan:
    """The three steps that both passes share. `samples` are the tensor arguments of `run`."""

    execute: Callable[..., None]

    def __init__(self, run: Callable[..., object], settings: _Settings, **samples: Tensor | None) -> None:
        self._run, self._settings, self._samples = run, settings, samples
        self._given = {name: x is not None for name, x in samples.items()}
        self._compiled = False

    @property
    def scaling_seqlen(self) -> float:
        """The divisor, with its default filled in."""
        return float(self._settings["scaling_seqlen"])

    def check_support(self) -> bool:
        """Return True, or raise what a call on the samples would. Nothing is launched."""
        if not self._compiled:
            device = self._samples["q"].device  # type: ignore[union-attr]
            shapes: dict[str, Any] = {}
            for name, x in self._samples.items():
                if isinstance(x, Tensor) and x.device != device:
                    raise ValueError(f"the sample of {name} must be on {device} with q, got {x.device}")
                shapes[name] = torch.empty_like(x, device="meta") if isinstance(x, Tensor) else x
            self._run(self._settings, **shapes)
            self._check_memory()
        return True

    def _check_memory(self) -> None:
        """What the samples' shapes on the meta device cannot show."""
        if (cache := self._samples.get("paged_kv")) is not None and cache.shape[0] == 0:
            raise ValueError("paged_kv_tensor must have num_pages > 0, got none")
        _check_storage(self._samples)

    def compile(self) -> None:
        """Load the kernel, by a call on empty sequences that leaves the samples as they are."""
        if self._compiled:
            return
        self.check_support()
        arguments = dict(self._samples)
        for name, x in self._samples.items():
            if name in _OUTPUTS:
                arguments[name] = None
            elif name in ("cu_seqlens_q", "cu_seqlens_k", "page_indptrs") and x is not None:
                arguments[name] = torch.zeros_like(x)
        with torch.autocast("cuda", enabled=False):  # which a call with given outputs ignores too
            self._run(self._settings, **arguments)
        self._samples, self._compiled = {}, True

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        """`compile` if that is still to do, then `execute`."""
        self.compile()
        self.execute(*arguments, **keywords)

    def _launch(self, stream: _Stream, *tensors: Any) -> None:
        """`tensors` come in the order of the samples."""
        if not self._compiled:
            raise RuntimeError(f"{type(self).__name__}.execute needs a call of compile() first")
        arguments = dict(zip(self._given, tensors, strict=True))
        for name, given in self._given.items():
            if given == (arguments[name] is None):
                raise ValueError(
                    f"{name}_tensor must be {'given' if given else 'None'}, as its sample "
                    f"was, got {type(arguments[name]).__name__}"
                )
        self._run(self._settings, **arguments, stream=_torch_stream(stream, arguments["q"]))


class HSTUFwdSm100(_Plan):
    """`hstu_attention_forward` in three steps. `execute` is not tied to the samples' lengths."""

    def __init__(
        self,
        sample_q: Tensor,
        sample_k: Tensor,
        sample_v: Tensor,
        sample_o: Tensor,
        sample_cu_seqlens_q: Tensor,
        sample_cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        window_size: tuple[int, int] = (-1, -1),
        alpha: float = 1.0,
        scaling_seqlen: float | None = None,
        sample_func: Tensor | None = None,
        sample_paged_kv: Tensor | None = None,
        sample_page_ids: Tensor | None = None,
        sample_page_indptrs: Tensor | None = None,
    ) -> None:
        super().__init__(
            _forward,
            _settings(sample_q, sample_k, max_seqlen_q, max_seqlen_k, window_size, alpha, scaling_seqlen),
            q=sample_q,
            k=sample_k,
            v=sample_v,
            o=sample_o,
            cu_seqlens_q=sample_cu_seqlens_q,
            cu_seqlens_k=sample_cu_seqlens_k,
            func=sample_func,
            paged_kv=sample_paged_kv,
            page_ids=sample_page_ids,
            page_indptrs=sample_page_indptrs,
        )

    def execute(
        self,
        q_tensor: Tensor,
        k_tensor: Tensor,
        v_tensor: Tensor,
        o_tensor: Tensor,
        cu_seqlens_q_tensor: Tensor,
        cu_seqlens_k_tensor: Tensor,
        func_tensor: Tensor | None = None,
        paged_kv_tensor: Tensor | None = None,
        page_ids_tensor: Tensor | None = None,
        page_indptrs_tensor: Tensor | None = None,
        current_stream: _Stream = None,
    ) -> None:
        """Overwrite `o_tensor`."""
        metadata = cu_seqlens_q_tensor, cu_seqlens_k_tensor, func_tensor
        pages = paged_kv_tensor, page_ids_tensor, page_indptrs_tensor
        self._launch(current_stream, q_tensor, k_tensor, v_tensor, o_tensor, *metadata, *pages)


class HSTUBwdSm100(_Plan):
    """`hstu_attention_backward` in the same three steps."""

    def __init__(
        self,
        sample_do: Tensor,
        sample_q: Tensor,
        sample_k: Tensor,
        sample_v: Tensor,
        sample_dq: Tensor,
        sample_dk: Tensor,
        sample_dv: Tensor,
        sample_cu_seqlens_q: Tensor,
        sample_cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        window_size: tuple[int, int] = (-1, -1),
        alpha: float = 1.0,
        scaling_seqlen: float | None = None,
        sample_func: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        numbers = max_seqlen_q, max_seqlen_k, window_size, alpha, scaling_seqlen, deterministic
        super().__init__(
            _backward,
            _settings(sample_q, sample_k, *numbers),
            do=sample_do,
            q=sample_q,
            k=sample_k,
            v=sample_v,
            dq=sample_dq,
            dk=sample_dk,
            dv=sample_dv,
            cu_seqlens_q=sample_cu_seqlens_q,
            cu_seqlens_k=sample_cu_seqlens_k,
            func=sample_func,
        )

    def execute(
        self,
        do_tensor: Tensor,
        q_tensor: Tensor,
        k_tensor: Tensor,
        v_tensor: Tensor,
        dq_tensor: Tensor,
        dk_tensor: Tensor,
        dv_tensor: Tensor,
        cu_seqlens_q_tensor: Tensor,
        cu_seqlens_k_tensor: Tensor,
        func_tensor: Tensor | None = None,
        current_stream: _Stream = None,
    ) -> None:
        """Overwrite `dq_tensor`, `dk_tensor` and `dv_tensor`."""
        operands = do_tensor, q_tensor, k_tensor, v_tensor, dq_tensor, dk_tensor, dv_tensor
        self._launch(current_stream, *operands, cu_seqlens_q_tensor, cu_seqlens_k_tensor, func_tensor)


def _settings(
    q: Tensor,
    k: Tensor,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    window_size: tuple[int, int],
    alpha: float,
    scaling_seqlen: float | None,
    deterministic: bool = False,
) -> _Settings:
    """A longest length of None stands for the number of rows."""
    rows_q, rows_k = check_tensor("q", q, Q_AXES, FLOATS)[0], check_tensor("k", k, K_AXES, FLOATS)[0]
    longest_q = rows_q if max_seqlen_q is None else check_int("max_seqlen_q", max_seqlen_q, 1, cap=None)
    longest_k = rows_k if max_seqlen_k is None else check_int("max_seqlen_k", max_seqlen_k, 1, cap=None)
    window = check_window(window_size, max(longest_q, longest_k))
    divisor = longest_q if scaling_seqlen is None else scaling_seqlen
    return {"scaling_seqlen": divisor, "alpha": alpha, "window": window, "deterministic": deterministic}


def _mask(func: Tensor | None, q: Tensor, window: tuple[int, int]) -> Intervals | None:
    has_heads = isinstance(func, Tensor) and func.ndim == 3 and func.shape[0] > 1
    refuse({"mask for each head (func_tensor.shape[0] above 1)": has_heads})
    if func is not None and window != UNMASKED:
        raise ValueError(f"func_tensor is the whole mask, so window_size must be {UNMASKED}, got {window}")
    return function_mask("func_tensor", func, q)


def _check_storage(arguments: dict[str, Any]) -> None:
    """Raise, in the original's words, if an output shares memory with another of these tensors."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    if needs_operator(*tensors.values()) or any(x.is_meta for x in tensors.values()):
        return
    outputs = {f"{name}_tensor storage": tensors.pop(name) for name in _OUTPUTS if name in tensors}
    check_disjoint(outputs, {f"{name}_tensor storage": x for name, x in tensors.items()})


def _reword(error: ValueError, arguments: dict[str, Any]) -> None:
    """The operators find an overlap themselves, but under their own names."""
    if "must not overlap" in str(error):
        try:
            _check_storage(arguments)
        except ValueError as reworded:
            raise reworded from None


def _torch_stream(stream: _Stream, q: Tensor) -> Any:
    # `run_on` refuses what is returned unchanged here and is no stream for `q`.
    if stream is None or isinstance(stream, torch.Stream) or not isinstance(stream, SupportsInt):
        return stream
    if not (isinstance(q, Tensor) and q.is_cuda):
        raise ValueError(f"stream needs inputs on a CUDA device, got q on {getattr(q, 'device', None)}")
    handle = int(stream)
    if handle == _PER_THREAD_STREAM:
        raise ValueError("stream must be one that PyTorch can name, got cudaStreamPerThread")
    if handle in _LEGACY_STREAMS:
        return torch.cuda.default_stream(q.device)
    return torch.cuda.ExternalStream(handle, q.device)


def _forward(
    settings: _Settings,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    func: Tensor | None,
    paged_kv: Tensor | None,
    page_ids: Tensor | None,
    page_indptrs: Tensor | None,
    stream: torch.cuda.Stream | None = None,
) -> Tensor:
    if stream is not None:  # here, so that `func` is read on the stream too
        return run_on(_forward, locals())
    keywords = {**settings, "mask": _mask(func, q, settings["window"])}
    if func is not None:  # of which the operator sees only a copy
        _check_storage({"o": o, "func": func})
    try:
        if paged_kv is None and page_ids is None and page_indptrs is None:
            return hstu.hstu_attention_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, out=o, **keywords)
        if paged_kv is not None and page_ids is not None and page_indptrs is not None:
            return hstu.hstu_attention_paged(
                q, paged_kv, cu_seqlens_q, cu_seqlens_k, page_ids, page_indptrs, out=o, **keywords
            )
    except ValueError as error:
        _reword(error, locals())
        raise
    raise ValueError(
        "paged_kv_tensor, page_ids_tensor and page_indptrs_tensor go together, got None for some"
    )


def _backward(
    settings: _Settings,
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    func: Tensor | None,
    stream: torch.cuda.Stream | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if stream is not None:
        return run_on(_backward, locals())
    keywords = {**settings, "mask": _mask(func, q, settings["window"])}
    if func is not None:
        _check_storage({"dq": dq, "dk": dk, "dv": dv, "func": func})
    try:
        return hstu.hstu_attention_backward(
            do, q, k, v, cu_seqlens_q, cu_seqlens_k, dq=dq, dk=dk, dv=dv, **keywords
        )
    except ValueError as error:
        _reword(error, locals())
        raise
