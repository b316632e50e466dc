"""What each instruction that a Hopper lacks becomes. The first rule that matches an opcode applies."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from keen_attn.testing.block import Block

# In the order of `Shape` in runtime.cu.
SHAPES = ("32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2")


class UnsupportedInstruction(NotImplementedError):
    """The PTX uses a tcgen05 form that has no software routine."""


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: list[str]
    line: int
    guard: str | None  # a predicate, perhaps negated

    def __str__(self) -> str:
        return f"{self.opcode} {', '.join(self.operands)}"


Lowering = Callable[[Block, Instruction, re.Match[str]], None]
RULES: list[tuple[re.Pattern[str], Lowering]] = []


def _rule(opcode: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        RULES.append((re.compile(opcode), lowering))
        return lowering

    return register


def is_for_whole_warp(opcode: str) -> bool:
    """Whether the lanes whose guard is false help the one that issues it."""
    return opcode.startswith(("tcgen05.mma", "tcgen05.commit"))


def _guard(block: Block, op: Instruction) -> str:
    if op.guard is None:
        raise UnsupportedInstruction(
            f"line {op.line}: {op.opcode} needs a guard that picks one lane of a warp"
        )
    choices = (0, 1) if op.guard.startswith("!") else (1, 0)
    return block.value("b32", "selp.b32", *choices, op.guard.lstrip("!"))


def _elements(vector: str) -> list[str]:
    return [element.strip() for element in vector.strip("{}").split(",")]


@_rule(r"setmaxnreg\..*|tcgen05\.(fence::\w+|wait::ld\.sync\.aligned)")
def _drop(block: Block, op: Instruction, match: re.Match[str]) -> None:
    pass


@_rule(r"tcgen05\.alloc\.cta_group::1\.sync\.aligned\.shared::cta\.b32")
def _alloc(block: Block, op: Instruction, match: re.Match[str]) -> None:
    block.call(
        "emu_alloc", block.address(op.operands[0]), block.b32(op.operands[1]), block.b64("%emu_deadline")
    )


@_rule(r"tcgen05\.relinquish_alloc_permit\.cta_group::1\.sync\.aligned")
def _relinquish(block: Block, op: Instruction, match: re.Match[str]) -> None:
    block.call("emu_relinquish")


@_rule(r"tcgen05\.dealloc\.cta_group::1\.sync\.aligned\.b32")
def _dealloc(block: Block, op: Instruction, match: re.Match[str]) -> None:
    block.call("emu_dealloc", *map(block.b32, op.operands))


@_rule(r"tcgen05\.wait::st\.sync\.aligned")
def _wait_store(block: Block, op: Instruction, match: re.Match[str]) -> None:
    block.call("emu_wait_store")


@_rule(r"tcgen05\.commit\.cta_group::1\.mbarrier::arrive::one\.shared::cluster\.b64")
def _commit(block: Block, op: Instruction, match: re.Match[str]) -> None:
    block.call("emu_commit", _guard(block, op), block.address(op.operands[0]))


@_rule(rf"tcgen05\.(ld|st)\.sync\.aligned\.({'|'.join(SHAPES)})\.x\d+\.b32")
def _transfer(block: Block, op: Instruction, match: re.Match[str]) -> None:
    is_store = match[1] == "st"
    if is_store:
        address, *half_split, vector = op.operands
    else:
        vector, address, *half_split = op.operands
    staged = [(name, f"[emu_staging+{4 * index}]") for index, name in enumerate(_elements(vector))]
    if is_store:
        for name, place in staged:
            block.emit(f"st.local.b32 {place}, {name}")
    block.call(
        "emu_transfer",
        block.b32(int(is_store)),
        block.b32(SHAPES.index(match[2])),
        block.address(address),
        block.b32(half_split[0] if half_split else 0),
        block.b32(len(staged)),
        block.value("b64", "cvta.local.u64", "emu_staging"),
    )
    if not is_store:
        for name, place in staged:
            block.emit(f"ld.local.b32 {name}, {place}")


@_rule(r"tcgen05\.mma\.cta_group::1\.kind::f16(\.collector::a::discard)?")
def _mma(block: Block, op: Instruction, match: re.Match[str]) -> None:
    d, a, b, idesc, *rest = op.operands
    disabled_lanes = block.b32(0)
    for word in _elements(rest.pop(0)) if rest[0].startswith("{") else ():
        disabled_lanes = block.value("b32", "or.b32", disabled_lanes, word)
    if len(rest) != 1:
        raise UnsupportedInstruction(f"line {op.line}: scale-input-d in {op}")
    a_in_tmem = a.startswith("[")
    block.call(
        "emu_mma",
        _guard(block, op),
        block.address(d),
        block.b32(int(a_in_tmem)),
        block.value("b64", "cvt.u64.u32", block.address(a)) if a_in_tmem else block.b64(a),
        block.b64(b),
        block.b32(idesc),
        disabled_lanes,
        block.value("b32", "selp.b32", 1, 0, block.value("pred", "mov.pred", rest[0])),
    )


@_rule(r"tcgen05\..*")
def _reject(block: Block, op: Instruction, match: re.Match[str]) -> None:
    raise UnsupportedInstruction(f"line {op.line}: {op.opcode}")


@_rule(r"mbarrier\.(try|test)_wait\..*")
def _bounded_wait(block: Block, op: Instruction, match: re.Match[str]) -> None:
    block.emit(str(op))
    passed = block.value("b32", "selp.b32", 1, 0, op.operands[0])
    block.call("emu_after_poll", passed, block.b64("%emu_deadline"), block.b32("%emu_stall_ms"))


@_rule(r"clusterlaunchcontrol\.try_cancel\.async\.shared::cta\..*")
def _try_cancel(block: Block, op: Instruction, match: re.Match[str]) -> None:
    block.call("emu_try_cancel", *map(block.address, op.operands))


@_rule(r"clusterlaunchcontrol\.query_cancel\.(?:is_canceled|get_first_ctaid\S*)\.(pred|b32)\.b128")
def _query_cancel(block: Block, op: Instruction, match: re.Match[str]) -> None:
    for name in _elements(op.operands[0]):
        if name != "_":
            block.emit(f"mov.{match[1]} {name}, 0")


@_rule(r"((?:add|sub|mul|fma)(?:\.\w+)*\.f32)x2")
def _packed_arithmetic(block: Block, op: Instruction, match: re.Match[str]) -> None:
    result, *sources = op.operands
    low, high = (
        block.value("b32", match[1], *half) for half in zip(*map(block.halves, sources), strict=True)
    )
    block.emit(f"mov.b64 {result}, {{{low}, {high}}}")


@_rule(r"((add|sub|fma)(?:\.\w+)*\.f32)\.(b?f16)")
def _mixed_precision(block: Block, op: Instruction, match: re.Match[str]) -> None:
    result, *narrow, wide = op.operands
    widened = [block.value("b32", f"cvt.f32.{match[3]}", source) for source in narrow]
    block.emit(f"{match[1]} {', '.join((result, *widened, wide))}")


@_rule(r"(max|min)(\.ftz)?(\.NaN)?\.f32")
def _three_input_extremum(block: Block, op: Instruction, match: re.Match[str]) -> None:
    result, first, *others = op.operands
    if len(others) == 2:
        first = block.value("b32", op.opcode, first, others[0])
    block.emit(f"{op.opcode} {result}, {first}, {others[-1]}")
