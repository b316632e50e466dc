"""Other libraries' causal HSTU kernels. A rival maps a batch to its forward and backward calls."""

import ctypes
import inspect
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from hstu_cases import Batch
from measure import Call

Rival = Callable[[Batch], dict[str, Call]]

FBGEMM_WHEEL, RUNTIME_WHEEL = "fbgemm_gpu_hstu_nightly-2026.2.17*.whl", "nvidia_cuda_runtime_cu12*.whl"


def installed_fbgemm() -> Rival:
    """NVIDIA's CUTLASS kernel."""
    from fbgemm_gpu.experimental.hstu import hstu_attn_varlen_func as attention

    def passes(batch: Batch) -> dict[str, Call]:
        # Releases differ in which of these they take.
        offered = {
            **dict.fromkeys(("seq_offsets_q", "seq_offsets_k", "cu_seqlens_q", "cu_seqlens_k"), batch.cu_q),
            **dict.fromkeys(("max_seqlen_q", "max_seqlen_k", "scaling_seqlen"), batch.shape.longest),
            **dict.fromkeys(("seqused_q", "seqused_k", "num_contexts", "num_targets")),
            "window_size": (-1, 0),
            "alpha": batch.alpha,
        }
        taken = {name: offered[name] for name in inspect.signature(attention).parameters if name in offered}
        return _through_autograd(batch, lambda q, k, v: attention(q, k, v, **taken))

    return passes


def fbgemm_from_wheels(folder: Path) -> Rival:
    """The same kernel, not installed: its library links only torch and CUDA 12, whatever Python it is for."""
    with tempfile.TemporaryDirectory() as scratch:
        runtime = _extract(folder, RUNTIME_WHEEL, "libcudart.so.12", scratch)
        library = _extract(folder, FBGEMM_WHEEL, "experimental_hstu.so", scratch)
        if int(torch.version.cuda.split(".")[0]) >= 13:
            # It reads the SM count from torch's cudaDeviceProp at CUDA 12's offset, 0x184. Now it is 0x180.
            read = bytes.fromhex("660f6ebc24b00000008b8084010000")
            code = library.read_bytes()
            if code.count(read) != 1:
                raise ValueError(f"the {FBGEMM_WHEEL} in {folder} is not the x86-64 build that this can load")
            library.write_bytes(code.replace(read, read[:11] + b"\x80" + read[12:]))
        ctypes.CDLL(str(runtime))
        torch.ops.load_library(str(library))
    forward, backward = torch.ops.fbgemm.hstu_varlen_fwd_90, torch.ops.fbgemm.hstu_varlen_bwd_90

    def passes(batch: Batch) -> dict[str, Call]:
        longest = batch.shape.longest
        # No contexts or targets, groups of one, and the window (-1, 0).
        mask = (None, None, 1, -1, 0)
        arguments = (batch.q, batch.k, batch.v, batch.cu_q, batch.cu_k, longest, longest, *mask, batch.alpha)
        return {
            "forward": lambda: forward(*arguments)[0],
            "backward": lambda: tuple(backward(batch.dout, *arguments)[:3]),
        }

    return passes


def installed_meta() -> Rival:
    """Meta's Triton kernel. It tunes itself on each new shape, which takes minutes."""
    from generative_recommenders.common import HammerKernel
    from generative_recommenders.ops.hstu_attention import hstu_mha

    def passes(batch: Batch) -> dict[str, Call]:
        longest, cu = batch.shape.longest, batch.cu_q.long()
        return _through_autograd(
            batch, lambda q, k, v: hstu_mha(longest, batch.alpha, q, k, v, cu, kernel=HammerKernel.TRITON)
        )

    return passes


def _through_autograd(batch: Batch, attention: Callable[..., Tensor]) -> dict[str, Call]:
    leaves = [x.detach().requires_grad_() for x in (batch.q, batch.k, batch.v)]
    out = attention(*leaves)
    return {
        "forward": lambda: attention(batch.q, batch.k, batch.v),
        "backward": lambda: torch.autograd.grad(out, leaves, batch.dout, retain_graph=True),
    }


def _extract(folder: Path, pattern: str, suffix: str, scratch: str) -> Path:
    for path in folder.glob(pattern):
        with zipfile.ZipFile(path) as wheel:
            for name in wheel.namelist():
                if name.endswith(suffix):
                    return Path(wheel.extract(name, scratch))
    raise ValueError(f"{folder} has no {pattern} with {suffix} in it")
