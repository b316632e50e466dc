"""DSA's kernels over FP8 caches: full sizes, CUDA graphs, and small problems for compute-sanitizer."""

import pytest
import torch

import keen_attn as ka
from dsa_paged_problems import Sparse, Topk
from sites import GPU

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("size", [656, 584])
@pytest.mark.parametrize(("rows", "heads"), [(1, 64), (3, 128), (16, 8)])
def test_attention_over_2048_slots(size, rows, heads):
    Sparse(GPU, size, rows, 2048, heads=heads, extra=128).check()


@pytest.mark.parametrize("size", [656, 584])
@pytest.mark.parametrize("heads", [16, 128])
def test_more_queries_than_blocks(size, heads):
    Sparse(GPU, size, 450, 150, heads=heads, extra=9).check()


@pytest.mark.parametrize(
    ("lengths", "heads", "topk"),
    [([[70000]], 64, 2048), ([[9000, 9001]] * 16, 32, 4096), ([[3 * n] for n in range(700)], 64, 512)],
    ids=["one request", "two queries each", "many requests"],
)
def test_selecting_at_full_size(lengths, heads, topk):
    Topk(GPU, lengths, topk, heads=heads).check()


def test_one_graph_serves_any_lengths_and_tables():
    selection, attention = Topk(GPU, [[3000, 3001], [40, 41]], 256), Sparse(GPU, 656, 4, 256, heads=24)
    cache = attention.arguments["kv_cache"] = torch.zeros(64, 64, 1, 656, dtype=torch.uint8, device="cuda")
    ka.write_cache(cache, torch.arange(4096, device="cuda"), torch.randn(4096, 576, device="cuda"))

    def step():
        slots = selection.call()
        return slots, attention.call(slots=slots.flatten(0, 1))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        slots, results = step()
    lengths, table = selection.arguments["seqlens_k"], selection.arguments["block_table"]
    lengths.copy_(torch.tensor([[0, 7], [257, 2900]]))
    table.copy_(table.flip(0))
    selection.slots.reverse()
    graph.replay()
    selection.verify(slots)
    attention.arguments["slots"] = slots.flatten(0, 1)
    attention.verify(results)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("size", "dtype"), [(656, torch.bfloat16), (584, torch.float16)], ids=str)
@pytest.mark.parametrize("heads", [8, 16, 70])
def test_attention_under_the_sanitizer(size, dtype, heads):
    problem = Sparse(GPU, size, 3, 300, heads=heads, extra=21, dtype=dtype)
    for deterministic in (False, True):  # with splits, and with every stage used twice
        problem.check(deterministic=deterministic)


@pytest.mark.sanitizer
def test_selecting_under_the_sanitizer():
    """Beside so many requests the first has few blocks, whose lists fill."""
    Topk(GPU, [[35000, 34999], [100, 700]] + [[0, 0]] * 300, 600, heads=32).check()
