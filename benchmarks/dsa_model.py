"""Train two layers of a DSA model at full width, with use_sparse_kernels and as transformers has it.

A step is the forward, the backward and AdamW, on one sequence. Each model runs every length, from the same
random weights, until it is out of memory. Both compute the loss in chunks, since whole logits would take more
memory than the layers. Peaks count the weights and the optimizer.

families:
  glm_moe_dsa  GLM-5's first two layers, which have no experts
  deepseek_v4  a layer of DeepSeek-V4 for each rate of pooling, with 16 of its 256 experts
"""

import argparse
import gc
import statistics
import sys
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import measure
import model_steps as steps
from keen_attn.integrations.transformers import use_sparse_kernels
from measure import Table

# The defaults of transformers are the sizes of GLM-5 and DeepSeek-V4-Flash.
FAMILIES = {
    "glm_moe_dsa": {"num_hidden_layers": 2},
    "deepseek_v4": {
        "num_hidden_layers": 2,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["moe", "moe"],
        "n_routed_experts": 16,  # all of them would take 96 GiB to train
    },
}
TOKENS = [16384, 20480, 24576, 32768]
MODELS = ("keen", "stock")
CHUNK = 2048


def build(family: str) -> torch.nn.Module:
    """With transformers' own choice of attention: SDPA where the family has it, and else the eager one."""
    return steps.build(transformers.AutoConfig.for_model(family, **FAMILIES[family]), None)


def loss_of(model: torch.nn.Module, ids: Tensor) -> Tensor:
    def summed(hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float(), labels, reduction="sum")

    hidden, labels = model.model(ids, use_cache=False).last_hidden_state[0, :-1], ids[0, 1:]
    chunks = zip(hidden.split(CHUNK), labels.split(CHUNK), strict=True)
    return sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks) / len(labels)


def train(name: str, tokens: int, options: argparse.Namespace) -> dict[str, float]:
    torch.cuda.reset_peak_memory_stats()
    model = build(options.family)
    if name == "keen":
        use_sparse_kernels(model, steps.BACKEND, options.attention_backend or steps.BACKEND)
    optimizer = steps.adam(model, 1e-5)
    history = [
        steps.step(partial(loss_of, model, steps.text(step, 1, tokens)), optimizer)
        for step in range(options.steps)
    ]
    return {
        "ms": statistics.median(ms for _, ms in history[1:]),  # the first step compiles kernels
        "peak GiB": torch.cuda.max_memory_allocated() / 2**30,
        "first loss": history[0][0],
        "last loss": history[-1][0],
    }


def climb(name: str, options: argparse.Namespace) -> None:
    formats = {"ms": ".1f", "peak GiB": ".2f", "first loss": ".4f", "last loss": ".4f"}
    table = Table(f"The {name} model, {options.steps} steps.", {"model": 5, "tokens": 7}, formats)
    for tokens in sorted(options.tokens):
        gc.collect()  # the last model, which refers to itself
        try:
            table.row(name, f"{tokens:,}", figures=train(name, tokens, options))
        except torch.OutOfMemoryError:
            print(f"the {name} model does not fit in this GPU's memory at {tokens:,} tokens", file=sys.stderr)
            return


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--family", choices=FAMILIES, default="glm_moe_dsa", help="default: %(default)s")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: both")
    add("--tokens", nargs="+", type=int, default=TOKENS, help="default: %(default)s")
    add("--steps", type=int, default=5, help="default: %(default)s")
    add("--attention-backend", choices=("cute", "torch"), help="of sparse MLA; default: cute")
    options = parser.parse_args(arguments)
    steps.begin(parser, {"tokens": (min(options.tokens), 2), "steps": (options.steps, 2)})
    return measure.run_sections({name: partial(climb, name, options) for name in options.models})


if __name__ == "__main__":
    sys.exit(main())
