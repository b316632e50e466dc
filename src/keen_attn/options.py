"""Each operator's validated options, declared once. They reach the backends by these names.

`ops/registrar.py` derives a PyTorch operator's schema, saved tensors and sharding from the annotations.
Tensors come before all other fields. A field named `scoring` is last, and is no part of a schema: the
operators for such calls take it as a parameter of its own.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from keen_attn.masks import FlatMask

Tensors = dict[str, Tensor]  # all that a call has, by the names of its operator's parameters and outputs


def pick(tensors: Tensors, names: str) -> Any:
    """Those with these names, and None for any that the call lacks."""
    return map(tensors.get, names.split())


class Operand(NamedTuple):
    """Annotates a tensor.

    `axes` has a letter for each of its last dimensions: `b` batch, `h` head, `t` query, and `.` for one that
    every rank of a mesh needs whole. Of alternatives such as `"bh.. .h."`, a call takes that of its rank.
    """

    axes: str
    learns: bool = False  # whether it gets a gradient
    name: str | None = None  # what users call it, if not what its field is called


Offsets = Annotated[Tensor, Operand(".")]
Number = Annotated[float, "Scalar"]  # which keeps a symbolic int symbolic
Integers = Annotated[Sequence[int], "SymInt[]"]
Table = Annotated[Tensor | None, Operand("", learns=True, name="a bias or captured tensor")]


class Tables(NamedTuple):
    """The captured tensors of a `Scoring`."""

    table0: Table = None
    table1: Table = None
    table2: Table = None
    table3: Table = None
    table4: Table = None
    table5: Table = None
    table6: Table = None
    table7: Table = None


class Scoring(NamedTuple):
    """What a call does to its scores, besides scaling and masking them. It goes with these `Tensors`:

    | Names | Are |
    | --- | --- |
    | `table0`, ... | The expression's captured tensors, with any strides and no dimension of size 0 |
    | `dtable0`, ... | In a backward, the gradients of those that learn, with their shapes and dtypes |
    | `sink`, `dsink` | `[H]`, of any float dtype |
    | `lse`, `dlse` | The first is contiguous. Neither comes with a `sink` |
    | `seed` | Of dropout: two int32 numbers, contiguous |
    | `blocks` | A `BlockMask` as uint8 `[B or 1, H or 1, rows, columns]`: 0 hidden, 1 partial, 2 full |
    """

    expression: str = ""  # see `expressions.py`
    integers: Integers = ()
    reals: Annotated[Sequence[float], "Scalar[]"] = ()
    dropout: int = 0  # in `DROPOUT_STEPS`. A backend zeroes weights, and does not rescale the others
    block_size: Integers = (0, 0)  # of `blocks`, in queries and keys
    longest: Integers = (-1, -1)  # the most queries and keys that a packed call's bias covers, or -1


class HstuOptions(NamedTuple):
    cu_seqlens_q: Offsets
    cu_seqlens_k: Offsets
    mask: FlatMask
    alpha: float
    scaling_seqlen: Number
    deterministic: bool
    backend: str
    scoring: Scoring | None = None


class SoftmaxOptions(NamedTuple):
    cu_seqlens_q: Annotated[Tensor | None, Operand(".")]  # both are None for padded operands
    cu_seqlens_k: Annotated[Tensor | None, Operand(".")]
    allowed: Annotated[Tensor | None, Operand("bh..", name="mask")]  # a boolean one
    mask: FlatMask
    scale: float | None  # the default stays None, so that a symbolic head size stays symbolic
    centered: bool
    backend: str
    scoring: Scoring | None = None

    def scale_for(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale


class PagedOptions(NamedTuple):
    left: int  # as in `FlatMask`
    right: int
    scale: float | None
    k_scale: float  # each is 1 where the call has a tensor instead, `k_scales` or `v_scales`
    v_scale: float
    deterministic: bool
    backend: str
    scoring: Scoring | None = None  # None without an expression, a `sink` and an `lse`. Here both may come

    def scale_for(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale


class SparseOptions(NamedTuple):
    scale: float
    value_dim: int
    deterministic: bool
    backend: str


class LossOptions(NamedTuple):
    index_scale: float
    attn_scale: float
    deterministic: bool
    backend: str
