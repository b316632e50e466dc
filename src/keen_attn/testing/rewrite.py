"""Rewriting Blackwell's PTX into PTX for sm_90a that calls the routines in runtime.cu."""

import re
from dataclasses import dataclass

from keen_attn.testing.block import Block
from keen_attn.testing.lowerings import RULES, Instruction, is_for_whole_warp

_STATEMENT = re.compile(
    r"(?:@(?P<guard>!?[%\w$]+)\s+)?(?<![\w.$%])(?P<opcode>[a-z]\w*(?:\.\w+(?:::\w+)*)+)(?P<operands>[^;]*);"
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_HEADER = re.compile(r"^\.(?:version|target|address_size)\b.*$", re.MULTILINE)
_FUNCTION_START = re.compile(r"\.(?:entry|func)\b[^{;]*\{")


@dataclass(frozen=True)
class Options:
    # A wait fails once its block is this old, by the wall clock. A persistent block lives as long as its
    # launch, and may also wait for the launch before, for its tensor memory and for other processes.
    timeout_s: int = 120
    # To provoke races: in block i, warp i (modulo their number) sleeps this long after each wait.
    stall_ms: int = 0


def rewrite(ptx: str, runtime_ptx: str, options: Options) -> str:
    """One module that holds the routines and the rewritten kernels, under the routines' header."""
    body = _STATEMENT.sub(_lower, _HEADER.sub("", re.sub(r"//.*", "", ptx)))
    prologue = (
        " .local .align 16 .b32 emu_staging[128]; .reg .b64 %emu_deadline; .reg .b32 %emu_stall_ms;"
        " mov.u64 %emu_deadline, %globaltimer;"
        f" add.u64 %emu_deadline, %emu_deadline, {options.timeout_s * 10**9};"
        f" mov.b32 %emu_stall_ms, {options.stall_ms};"
    )
    routines = runtime_ptx.replace("$str", "$emu_str")  # both compilers give their strings that name
    return routines + _FUNCTION_START.sub(lambda start: start[0] + prologue, body)


def _lower(statement: re.Match[str]) -> str:
    for pattern, lowering in RULES:
        if match := pattern.fullmatch(statement["opcode"]):
            line = statement.string.count("\n", 0, statement.start()) + 1
            operands = [operand.strip() for operand in _OPERAND.findall(statement["operands"])]
            block, opcode, guard = Block(line), statement["opcode"], statement["guard"]
            if guard and not is_for_whole_warp(opcode):
                block.emit(f"@{guard[1:] if guard.startswith('!') else '!' + guard} bra emu_done")
            lowering(block, Instruction(opcode, operands, line, guard), match)
            return "{ " + " ".join(block.statements) + " emu_done: }"
    return statement[0]
