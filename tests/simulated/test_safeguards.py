"""A sample of what keeps results right on hard inputs and bad metadata, with each family in the simulator."""

# ruff: noqa: F811
import pytest

from behaviour import bad_metadata, hstu_precision, long_walks, softmax_verdicts
from exhaustive import exhaustive
from keen_attn.kernels.launch import attention
from keen_attn.runtime.compile import missing_toolchain
from simulator import simulate
from simulator.fixtures import simulation, site  # noqa: F401
from sites import Site
from softmax_oracle import BF16
from softmax_problems import Packed

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

families = pytest.mark.parametrize("simulation", ["sm_90a", "sm_120a", "sm_100a"], indirect=True)


@pytest.fixture(autouse=True)
def every_length_is_long(monkeypatch):
    monkeypatch.setattr(attention, "_LONG_COLUMNS", 0)


@families
def test_sums_in_chunks(site, short_chunks):
    long_walks.test_softmax_in_chunks_while_the_row_max_keeps_rising(site, (128, 128), short_chunks)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a", "sm_100a"])
def test_softmax_splits(arch):
    with simulate(arch, sm_count=12) as running:
        long_walks.test_softmax_splits_with_far_apart_maxima(Site("cpu", "cute"), 128, BF16, 15)
        assert len(running.launches) == 3
        long_walks.test_softmax_splits_that_see_nothing(Site("cpu", "cute"))


@pytest.mark.parametrize(
    ("simulation", "dim"),
    [("sm_90a", 128), ("sm_120a", 128), ("sm_80", 64)]
    + [pytest.param(*x, marks=exhaustive) for x in [("sm_90a", 80), ("sm_90a", 256), ("sm_86", 256)]],
    indirect=["simulation"],
)
def test_redone_heads(site, dim):
    softmax_verdicts.test_only_the_heads_that_need_it_are_redone(site, dim, BF16)


@pytest.mark.parametrize("simulation", ["sm_90a"], indirect=True)
class TestHopper:
    @pytest.mark.parametrize("dims", [(72, 80), (192, 128)], ids=str)
    def test_sizes_between_powers_of_two(self, site, dims):
        problem = Packed(site, [1, 300, 0, 129], [140, 333, 20, 129], heads=(2, 1), dims=dims, spare=(3, 70))
        problem.verify(*problem.autograd())

    def test_very_negative_logits(self, site):
        hstu_precision.test_only_very_negative_logits(site, 128, -20)

    @pytest.mark.filterwarnings("ignore::keen_attn.MetadataWarning")
    def test_bad_offsets(self, site):
        bad_metadata.test_bad_offsets_of_the_keys_alone(site)
