"""Read what the compiler made of a spec, out of its cached object and with no GPU.

To look at one by hand: `for kernel in kernels(Program(spec), "sm_90a"): print(kernel, kernel.sass)`.
"""

import importlib.metadata
import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass, field

import networkx as nx

from keen_attn.runtime.compile import object_code

# HMMA, HGMMA, UTCHMMA and their kin, and loads of their results. "HFMA2.MMA" merely borrows that pipe.
TENSOR_CORE = re.compile(r"(@\S+ )?([A-Z]*MMA|LDTM)\b")
LOCAL_MEMORY = re.compile(r"(@\S+ )?(LDL|STL)\b")
BRANCH = re.compile(r"(@\S+ )?(BRA|BRX|JMP|JMX)")
NO_FALL_THROUGH = re.compile(r"BRA `|EXIT$|RET\b|BRX|JMX|BPT\.TRAP")
CUDA_MACHINE = 190


@dataclass(frozen=True)
class Kernel:
    name: str
    sass: str = field(repr=False)
    registers: int  # a thread's at launch, before any setmaxnreg
    stack_bytes: int  # spilled registers, and arrays indexed at run time
    too_much_shared_memory: bool
    # LDL and STL instructions in any loop that holds a tensor-core instruction, a loop over tiles included,
    spills_in_mma_loops: tuple[str, ...]
    # and those of them in the innermost such loops, or in an outer one that has a wgmma of its own.
    spills_in_main_loops: tuple[str, ...]

    @property
    def serialises_products(self):
        """Short of registers, the assembler waits after each wgmma instead of each group."""
        products = re.findall(r"[HQ]GMMA\.[^;]*", self.sass)
        return len(products) > 1 and all("gsb0" in product for product in products)

    @property
    def overwritten_operands(self):
        """Roundings, in a loop of products, into registers that the loop fills with ldmatrix.

        Hopper's kernels keep such registers from one step to the next. The assembler has been seen to reuse
        them for a later operand of the same size, which gives wrong results from the second step on.
        """
        if "GMMA" not in self.sass:
            return []
        graph, found = control_flow(self.sass), []
        for loop, _ in mma_loops(graph, set(graph)):
            texts = [graph.nodes[address]["text"] for address in sorted(loop)]
            loaded = [first for i in range(len(texts)) if (first := held_matrix(texts[i:])) is not None]
            held = {f"R{first + i}," for first in loaded for i in range(4)}
            found += [text for text in texts if text.startswith("F2FP") and text.split()[1] in held]
        return found


def held_matrix(texts):
    """The first register that the first instruction fills with ldmatrix, if a wgmma takes it as it is."""
    if not (match := re.search(r"LDSM\S*\.4 R(\d+)", texts[0])):
        return None
    use = next((text for text in texts[1:] if re.search(rf", R{match[1]}\b", text)), "")
    product = next((text for text in texts if TENSOR_CORE.match(text)), "")
    is_changed = use.startswith(("HMUL2", "HADD2", "IMAD.U32", "LOP3", "SHF", "PRMT"))  # scaled or unpacked
    return None if is_changed or product.startswith("HMMA") else int(match[1])


def kernels(program, target):
    """Describe each GPU kernel of a `Program`, compiling it only if the cache lacks it."""
    code = object_code(program, target)
    # The launcher compares its shared memory with the target's limit. Both are constants, so the optimiser
    # leaves the complaint in the object only if every launch would fail.
    too_large = re.findall(rb"@(\w+)' launch shared memory exceeds", code)
    found = []
    for cubin in cubins(code):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            usage = run_tool("cuobjdump", "--dump-resource-usage", file.name)
            listing = run_tool("nvdisasm", "--print-code", file.name)
        _, *parts = re.split(r"^//-+ (\S+) -+$", listing, flags=re.MULTILINE)
        sections = dict(zip(parts[::2], parts[1::2], strict=True))
        for name, registers, stack in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage):
            text = sections[f".text.{name}"]
            overflows = name.encode() in too_large
            found.append(Kernel(name, text, int(registers), int(stack), overflows, *spills_in_loops(text)))
    if not found:
        raise LookupError(f"found no GPU kernel in the object of {program}")
    return found


def cubins(code):
    """The GPU's ELF files in a host object. They lie in its data, where cuobjdump does not look."""
    for match in re.finditer(rb"\x7fELF\x02\x01", code):
        header = struct.unpack_from("<18xH12xQQ6xHHHH", code, match.start())
        machine, segments_at, sections_at, segment_size, segments, section_size, sections = header
        if machine == CUDA_MACHINE:
            size = max(segments_at + segment_size * segments, sections_at + section_size * sections)
            yield code[match.start() : match.start() + size]


def run_tool(name, *arguments):
    program = next(file for file in importlib.metadata.files(f"nvidia-cuda-{name}") if file.name == name)
    return subprocess.run([program.locate(), *arguments], check=True, capture_output=True, text=True).stdout


def spills_in_loops(text):
    """Local-memory instructions in all loops with a tensor-core instruction, and in the main ones."""
    graph = control_flow(text)
    anywhere, main = set(), set()
    for loop, own in mma_loops(graph, set(graph)):
        spills = {address for address in loop if LOCAL_MEMORY.match(graph.nodes[address]["text"])}
        anywhere |= spills
        if own == loop or any("GMMA" in graph.nodes[address]["text"] for address in own):
            main |= spills & own
    return [tuple(f"{at:04x} {graph.nodes[at]['text']}" for at in sorted(s)) for s in (anywhere, main)]


def control_flow(text):
    """A graph of instructions by address.

    A backward branch need not be a loop: barrier waits are moved to the end, and jump back from there.
    """
    graph, labels = nx.DiGraph(), {}
    for label, address in re.findall(r"^(\.L\w+):(?=[^/]*/\*([0-9a-f]+)\*/)", text, flags=re.MULTILINE):
        labels[label] = int(address, 16)
    for address, instruction in re.findall(r"/\*([0-9a-f]+)\*/\s+(.*?)\s*;", text):
        graph.add_node(int(address, 16), text=" ".join(instruction.split()))
    addresses = list(graph)
    for address, following in zip(addresses, [*addresses[1:], None], strict=True):
        instruction = graph.nodes[address]["text"]
        if BRANCH.match(instruction):
            graph.add_edges_from((address, labels[label]) for label in re.findall(r"\.L\w+", instruction))
        if following is not None and not NO_FALL_THROUGH.match(instruction):
            graph.add_edge(address, following)
    return graph


def mma_loops(graph, addresses):
    """Yield each loop with a tensor-core instruction, and the part of it outside any such loop in it."""
    for loop in nx.strongly_connected_components(graph.subgraph(addresses).copy()):
        if len(loop) > 1 and any(TENSOR_CORE.match(graph.nodes[address]["text"]) for address in loop):
            # Without its entry a loop falls apart into the loops nested in it.
            entries = {address for address in loop if not loop.issuperset(graph.predecessors(address))}
            inner = list(mma_loops(graph, loop - (entries or {min(loop)})))
            yield loop, loop.difference(*(nested for nested, _ in inner))
            yield from inner
