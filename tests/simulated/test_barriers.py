"""Each wait and fence of the Blackwell sweeps is dropped in turn, and the simulator must object.

That shows that its silence about the real kernels means something. By default a sample is dropped. For all:

    KEEN_ATTN_EXHAUSTIVE=1 pytest -s tests/simulated/test_barriers.py
"""

import re
from collections import Counter, defaultdict
from functools import partial
from unittest import mock

import pytest

from exhaustive import ALL, exhaustive
from hstu_problems import Problem
from keen_attn.kernels.launch import attention
from keen_attn.runtime.compile import missing_toolchain
from simulator import SimulationError, simulate
from simulator.interpreter import Program
from sites import Site
from softmax_problems import Packed

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

SITE = Site("cpu", "cute")

# PTX has no source lines, so a wait is known by these among the instructions around it.
LANDMARKS = {
    "try_wait": "wait",
    "expect_tx": "expect",
    r" mbarrier\.arrive": "arrive",
    r"bulk\.tensor": "load",
    r"async\.wait_group": "copies",
    r"bar\.sync": "sync",
    "fence::before": "before",
    "fence::after": "after",
    "wait::ld": "loaded",
    "wait::st": "stored",
    "relinquish": "alloc",
    r"tcgen05\.mma.*, \[": "add",  # or the scores of held rows
    r"tcgen05\.mma": "score",
    **{rf"tcgen05\.{name}": name for name in ("ld", "st", "commit", "dealloc")},
}

# Those that may go unnoticed, and why.
SPARE = {
    "[copies] wait expect": "only a block without work has a copy in flight at the end, and nobody reads it",
    "load [wait] expect": "the second row operand, which the loader has just acquired, is released last",
    "[loaded] ld loaded": "it only hands over registers: the next wait covers the reads of tensor memory",
    "two parts: loaded st [wait] after": "a part's sums are committed before the scores just awaited",
    "two parts: st wait [after] ld": "for the same reason, the fence after those scores covers the sums",
    "[after] stored": "no access to tensor memory follows, unless the sums can be rescaled",
    "after [stored] ld loaded st": "the carry follows no store of sums, unless those can be rescaled",
    "[after] score": "the fence before the last addition has covered the buffer of scores",
    "first use: commit wait [wait]": "the buffer of the weights' gradients has had no reader yet",
    "commit [wait] wait after add": "held rows are copied before that buffer, awaited next, is released",
    "stored [before] arrive ld": "so the fence before that release covers them too",
    "alloc [before] sync": "it orders only the allocation, whose result passes through shared memory",
    "sync [after] copies": "the same",
    "[before] sync after dealloc": "the products' own commits have done that",
}


def surroundings(launch, place):
    """Such as `st wait [after] stored`. A repeated landmark counts once."""
    words = []
    for k, instruction in enumerate(launch.instructions):
        if instruction.opcode.startswith(("mbarrier", "cp.", "bar.", "tcgen05")):
            word = next((word for key, word in LANDMARKS.items() if re.search(key, instruction.text)), None)
            if k == place:
                middle, word = len(words), f"[{word}]"
            if word and [word] != words[-1:]:
                words.append(word)
    has_two_parts = any(opcode.startswith("setmaxnreg") for opcode in launch.opcodes)
    is_first_use = "], 1," in launch.instructions[place].text  # a constant parity, which passes at once
    labels = "two parts: " * has_two_parts + "first use: " * is_first_use
    return labels + " ".join(words[max(middle - 2, 0) : middle + 4])


def problems(kind, dim, mask="causal", **options):
    """One block gets items of a single step, and then such long ones that every ring goes round."""
    short = kind(SITE, [20] * 4, None, mask, heads=(1, 1), dims=(dim, dim), **options)
    return short, kind(SITE, [300, 40], [400, 130], mask, heads=(2, 1), dims=(dim, dim), **options)


def is_noticed(calls, sweep):
    """The other sweeps are skipped. No wait in this one depends on their results."""

    def run(program, *arguments, real=Program.run):
        if not program.name.startswith("_sweep") or program.kernel.instructions is sweep.instructions:
            real(program, *arguments)

    try:
        with mock.patch.object(Program, "run", run):
            for call in calls:
                call()
    except SimulationError:
        return True
    return False


def drop_each(calls):
    counts, unexplained, sweeps = Counter(), [], defaultdict(list)
    with simulate("sm_100a", sm_count=1) as simulation:
        for call in calls:
            call()
        for launch in simulation.launches:
            if launch.kernel.startswith("_sweep"):
                sweeps[id(launch.instructions)].append(launch)
        for launches in sweeps.values():
            simulation.settings.dropped = None
            assert not is_noticed(calls, launches[0])
            for place in launches[0].waits[:: 1 if ALL else 7]:
                wait = simulation.settings.dropped = launches[0].instructions[place]
                assert any(launch.counts[place, 0] for launch in launches), f"{wait.text} never ran"
                noticed, words = is_noticed(calls, launches[0]), surroundings(launches[0], place)
                reason = "caught" if noticed else next((key for key in SPARE if key in words), None)
                counts["fence" if "fence" in wait.opcode else "wait", reason] += 1
                unexplained += [f"{wait.text} ({words})"] * (reason is None)
    print(dict(counts))
    assert counts["wait", "caught"] and not unexplained, "\n".join(unexplained)


@pytest.mark.parametrize(
    "dim", [pytest.param(64, marks=exhaustive), 128, 256, pytest.param(512, marks=exhaustive)]
)
def test_softmax(dim, short_chunks):
    # Scores so large that the forward rescales its sums.
    drop_each([problem.autograd for problem in problems(Packed, dim, scale=4.0)])


@exhaustive
def test_wide_slices_of_wide_heads(monkeypatch, short_chunks):
    monkeypatch.setattr(attention, "_LONG_COLUMNS", 0)
    test_softmax(512, short_chunks)


@exhaustive
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_hstu(dim, short_chunks):
    drop_each([problem.autograd for problem in problems(Problem, dim)])


@exhaustive
@pytest.mark.parametrize("dim", [128, 256])
def test_paged(dim, short_chunks):
    short, long = problems(Problem, dim, "groups")
    short.options["mask"].num_targets.zero_()  # they would have a step of their own
    drop_each([partial(x.paged, x.pages(16, beside=True)) for x in (short, long)])


@pytest.mark.parametrize("dim", [128, 256])
def test_the_stream_goes_round(dim):
    """Only the depth of the other rings keeps the scheduler from overwriting steps and items in use."""
    problem = Packed(SITE, [20] * 20 + [200], heads=(1, 1), dims=(dim, dim))
    with simulate("sm_100a", sm_count=1):
        problem.verify(*problem.autograd())
