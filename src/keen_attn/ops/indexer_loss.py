"""The loss that trains the DSA indexer: the public function and its validation."""

from torch import Tensor

from keen_attn.ops import indexer_loss_dispatch as dispatch
from keen_attn.ops.arguments import FLOATS, check_flag, check_real, check_shaped, check_tensor
from keen_attn.ops.backends import Backend, check_backend
from keen_attn.ops.modes import any_autocast, autocast, has_tangent
from keen_attn.ops.operands import check_sparse
from keen_attn.ops.repeats import repeatable
from keen_attn.options import LossOptions


@repeatable
def dsa_indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    ids: Tensor,
    *,
    index_scale: float,
    attn_scale: float,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """The KL divergence from the head-averaged attention to the softmax of the index scores, over `ids`.

    Gradients reach the first three arguments only.

    Args:
        index_q: `[Q, Hi, Di]`, of `q`'s dtype.
        index_k: `[K, Di]`, of `q`'s dtype.
        weights: `[Q, Hi]`. The score is `sum_h weights[t, h] * relu(index_q[t, h] . index_k[s])`.
        q: `[Q, H, D]`, as given to `sparse_mla`.
        kv: `[K, D]`.
        ids: `[Q, topk]`, in any order. One outside `[0, K)` is skipped, and a repeated one counts twice.
        index_scale: multiplies the index scores.
        attn_scale: multiplies the attention scores, as `scale` does in `sparse_mla`.
        deterministic: give the same bits of gradient on each run.
        backend: `"cute"` for a GPU kernel, `"torch"` for plain PyTorch, `"auto"` for a kernel if one exists.

    Returns:
        `[Q]` in nats, fp32, or fp64 for fp64 inputs. A row with no key has 0.
    """
    if any_autocast():
        index_q, index_k, q, kv = autocast(index_q), autocast(index_k), autocast(q), autocast(kv)
    rows = check_sparse(q, kv, ids)[0]
    index_rows, heads, dim = check_tensor("index_q", index_q, ("Q", "Hi", "Di"), (q.dtype,), q.device)
    if index_rows != rows or heads < 1 or dim < 1:
        raise ValueError(
            f"index_q must have shape [Q, Hi, Di] with q's Q = {rows}, Hi >= 1 and Di >= 1, "
            f"got {list(index_q.shape)}"
        )
    check_shaped("index_k", index_k, ("K", "Di"), (kv.shape[0], dim), q)
    check_shaped("weights", weights, ("Q", "Hi"), (rows, heads), q, FLOATS)
    scales = float(check_real("index_scale", index_scale)), float(check_real("attn_scale", attn_scale))
    check_flag("deterministic", deterministic)
    check_backend(backend)
    options = LossOptions(*scales, deterministic, backend)
    q, kv = (x.detach() if x.requires_grad or has_tangent(x) else x for x in (q, kv))
    return dispatch.loss(index_q, index_k, weights, q, kv, ids, options)
