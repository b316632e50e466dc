"""What a kernel of HSTU or softmax attention depends on, before a GPU family chooses its tiles."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from keen_attn.expressions import parse
from keen_attn.kernels.specs.scoring import Changes, bends, bias_read, is_cap

MaskKind = Literal["band", "targets", "intervals", "boolean", "blocks"]


@dataclass(frozen=True, order=True)
class Variant:
    """Its weighting, its layout and its operands' dtypes may be chosen independently."""

    weighting: Literal["silu", "softmax"]
    dtypes: tuple[str, str]  # of `q` and `k`, then of `v` and `out`. A backward or a cache has only one
    widths: tuple[int, int]  # their head sizes
    mask: MaskKind = "band"
    backward: bool = False
    padded: bool = False  # whether tensors have a leading dimension of sequences
    page_size: int = 0  # of the cache that has the keys, or 0
    beside: bool = False  # whether the targets stand beside that cache
    anchored: bool = False  # whether this is softmax's anchored backward, or the forward that saves for it
    expression: str = ""  # see `expressions.py`
    learned: tuple[int, ...] = ()  # those of its tables that get a gradient
    extras: tuple[str, ...] = ()  # any of "dropout", "sink", "lse" and a cache's "scales", in that order
    tabled: bool = False  # whether `k` and `v` are caches of their own, with a block table and lengths
    quantised: bool = False  # whether those are e4m3
    decodes: bool = False  # whether it is the forward for a few queries over many keys

    @staticmethod
    def of(values: Any) -> "Variant":
        """From a subclass's `values`, also after JSON has turned their tuples into lists."""
        return Variant(*(tuple(x) if isinstance(x, list) else x for x in values))  # type: ignore[arg-type]

    @property
    def values(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(Variant)]

    @property
    def softmax(self) -> bool:
        return self.weighting == "softmax"

    @property
    def changes(self) -> Changes:
        return Changes(self.expression, self.learned, self.extras)

    @property
    def modifies(self) -> bool:
        return bool(parse(self.expression).find("modified"))

    @property
    def bends(self) -> bool:
        return bends(self.expression)

    @property
    def is_capped(self) -> bool:
        return is_cap(parse(self.expression))

    @property
    def has_narrow_bias(self) -> bool:
        """Whether it reads a dense bias of 16 bits."""
        read = bias_read(expression := parse(self.expression))
        return read is not None and expression.nodes[read].dtype in ("float16", "bfloat16")

    @property
    def only_adds_bias(self) -> bool:
        """Whether adding such a bias is all the work that its steps have beyond a plain call's."""
        nodes = parse(self.expression).nodes
        steps = [x.operation for x in nodes if x.arguments]
        is_plain = steps == ["table", "cast", "bias", "add", "modified"] and "dropout" not in self.extras
        return is_plain and self.has_narrow_bias

    @property
    def shares_bias(self) -> bool:
        """Whether it reads a dense bias that differs by head, and is the same for all sequences."""
        read = bias_read(expression := parse(self.expression))
        return read is not None and expression.inputs(read) & {"batch", "head"} == {"head"}

    @property
    def adds_work(self) -> bool:
        """Whether its steps run an expression or dropout, which need registers."""
        return bool(self.expression) or "dropout" in self.extras

    @property
    def head_dim(self) -> int:
        return self.widths[0]

    @property
    def value_dim(self) -> int:
        return self.widths[1]

    def __str__(self) -> str:
        name = "anchored softmax" if self.anchored else "softmax" if self.softmax else "HSTU"
        details = [
            "/".join(dict.fromkeys(self.dtypes)),
            f"{self.head_dim}/{self.value_dim}",
            f"{self.mask} mask",
        ]
        details += [f"pages of {self.page_size}"] * bool(self.page_size) + ["targets beside"] * self.beside
        details += (
            ["e4m3 cache"] * self.quantised
            + ["modified scores"] * self.modifies
            + ["learned tables"] * bool(self.learned)
        )
        name += " backward" if self.backward else " decoding" if self.decodes else " forward"
        return f"{name} ({', '.join([*details, *self.extras])})"
