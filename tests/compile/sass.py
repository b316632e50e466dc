"""What the tests ask of the code that the compiler makes."""

import re

import disassembly
from simulator.building import program, ptx

# PTX that Ampere lacks. Compiled for a later GPU, the warp-level family must still do without it.
LATER_INSTRUCTIONS = re.compile(
    r"[\s;{](wgmma|mbarrier|cp\.async\.bulk|stmatrix|elect|griddepcontrol|fence|mapa|cvt\.f32\.bf16|cvt\S*e4m3x2)\b"
)


def kernels(spec, target):
    ptx(spec, target)  # so that one compilation serves the simulator too
    return disassembly.kernels(program(spec), target)


def assert_sound(kernel, reloads=0):
    faults = "too_much_shared_memory", "spills_in_main_loops", "serialises_products", "overwritten_operands"
    found = {fault: value for fault in faults if (value := getattr(kernel, fault))}
    if len(spills := kernel.spills_in_main_loops) <= reloads and all("LDL" in x for x in spills):
        found.pop("spills_in_main_loops", None)
    assert not found, f"{kernel.name[:40]}: {found}"


def assert_all_sound(simulation):
    """The kernels that it has run, which are then compiled already."""
    assert simulation.specs
    for spec in simulation.specs:
        for kernel in kernels(spec, simulation.device.target):
            assert_sound(kernel)


def warp_level_kernels(spec, target):
    """The kernels of a spec of that family, once they are found sound."""
    assert not LATER_INSTRUCTIONS.search(ptx(spec, target))
    found = kernels(spec, target)
    for kernel in found:
        assert_sound(kernel)
    return found
