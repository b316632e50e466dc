"""Time transformers' `generate` for a Llama with a long prompt, on keen-attn in strict mode and on SDPA.

The two models have the same weights, and run eagerly with the default cache. Times are on the wall clock, so
the host's share counts. "tokens/s" is the batch over the median time from one new token to the next.
"again" is the same for a second request, whose lengths are not new: SDPA's cuDNN backend plans for each one.
"""

import argparse
import statistics
import sys
import time
from functools import partial
from itertools import pairwise

import torch
import transformers
from torch import Tensor

import measure
import model_steps as steps
from keen_attn.integrations.transformers import register

LLAMA = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


class Clock(transformers.LogitsProcessor):
    """Notes when it was made, and when each token's logits are ready."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.note()

    def note(self) -> None:
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        self.note()
        return logits


def generate(model: transformers.PreTrainedModel, prompt: Tensor, count: int) -> dict[str, float]:
    clock = Clock()
    model.generate(prompt, max_new_tokens=count, do_sample=False, logits_processor=[clock])
    first, *later = (end - start for start, end in pairwise(clock.times))
    return {"first token ms": 1e3 * first, "tokens/s": len(prompt) / statistics.median(later)}


def compare(options: argparse.Namespace) -> None:
    sizes = {"num_hidden_layers": options.layers, "max_position_embeddings": options.tokens + options.new}
    title = f"{options.batch} x {options.new} new tokens, after {options.tokens:,}."
    columns = dict.fromkeys(("first token ms", "tokens/s", "again"), ".1f")
    table = measure.Table(title, {"attention": 9}, columns)
    prompt = steps.text(0, options.batch, options.tokens)
    for name in ("keen", "sdpa"):
        model = steps.build(transformers.LlamaConfig(**LLAMA, **sizes, eos_token_id=None), name).eval()
        generate(model, prompt, steps.WARM_UP)
        first, second = (generate(model, prompt, options.new) for _ in range(2))
        table.row(name, figures=first | {"again": second["tokens/s"]})


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, default in {"layers": 16, "batch": 1, "tokens": 32768, "new": 32}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args(arguments)
    least = {"layers": 1, "batch": 1, "tokens": 1, "new": 2}
    steps.begin(parser, {flag: (getattr(options, flag), value) for flag, value in least.items()})
    register(backend=steps.BACKEND)
    return measure.run_sections({"generate": partial(compare, options)})


if __name__ == "__main__":
    sys.exit(main())
