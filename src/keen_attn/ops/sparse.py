"""Sparse MLA: the public function and its validation."""

from torch import Tensor

from keen_attn.ops import sparse_dispatch as dispatch
from keen_attn.ops.arguments import FLOATS, check_flag, check_int, check_real, check_shaped
from keen_attn.ops.backends import Backend, check_backend
from keen_attn.ops.modes import any_autocast, autocast
from keen_attn.ops.operands import check_sparse
from keen_attn.ops.repeats import repeatable
from keen_attn.options import SparseOptions


@repeatable
def sparse_mla(
    q: Tensor,
    kv: Tensor,
    ids: Tensor,
    *,
    scale: float,
    value_dim: int = 512,
    sink: Tensor | None = None,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Softmax attention of each query over the rows of `kv` that its ids name, with autograd.

    Args:
        q: `[Q, H, D]`.
        kv: `[K, D]`, shared by all heads. Keys are whole rows, and values their first `value_dim` columns.
        ids: `[Q, topk]`, in any order. One outside `[0, K)` is skipped, and a repeated one counts twice.
        scale: multiplies the scores, and may have any sign.
        value_dim: from 1 to `D`.
        sink: `[H]`, one more logit for each head, whose value is zero. It is not scaled, and has a gradient.
        deterministic: give the same bits of gradient on each run, and of a row's results in any batch.
        backend: `"cute"` for a GPU kernel, `"torch"` for plain PyTorch, `"auto"` for a kernel if one exists.

    Returns:
        `out`, `[Q, H, value_dim]` of `q`'s dtype, and `lse`, fp32 `[Q, H]`: the natural log of the sum of the
        scaled scores' exponentials, without the sink. Both have gradients. A row with no key has 0 and -inf.
    """
    if any_autocast():
        q, kv = autocast(q), autocast(kv)
    _, heads, head_dim = check_sparse(q, kv, ids)
    scale = float(check_real("scale", scale))
    value_dim = check_int("value_dim", value_dim, 1, cap=None)
    if value_dim > head_dim:
        raise ValueError(f"value_dim must be at most the {head_dim} columns of kv, got {value_dim}")
    if sink is not None:
        check_shaped("sink", sink, ("H",), (heads,), q, FLOATS)
    check_flag("deterministic", deterministic)
    check_backend(backend)
    return dispatch.attention(q, kv, ids, sink, SparseOptions(scale, value_dim, deterministic, backend))
