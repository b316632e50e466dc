"""Fine-tune a Llama with LoRA, compiled and checkpointed, on keen-attn in strict mode and on SDPA.

The two models start from the same weights, see the same text, and take their steps in turn.

layouts:
  whole   every row is one document
  padded  each row has its own length, and an attention mask
  packed  every row is several documents, told apart by position_ids

Compiling each layer leaves the mask outside the graph, where SDPA can drop it and use its fastest kernel.
Compiling the whole model always gives SDPA a full mask.
"""

import argparse
import sys
from functools import partial

import peft
import torch
import transformers
from torch import Tensor

import measure
import model_steps as steps
from keen_attn.integrations.transformers import register

LLAMA = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632}
LLAMA |= {"num_attention_heads": 16, "num_key_value_heads": 4}
LAYOUTS = ("whole", "padded", "packed")
COMPILER = "inductor"


def adapted(implementation: str, options: argparse.Namespace) -> torch.nn.Module:
    sizes = {"num_hidden_layers": options.layers, "max_position_embeddings": options.tokens}
    model = steps.build(transformers.LlamaConfig(**LLAMA, **sizes), implementation)
    layers = model.model.layers
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # only reentrant checkpoints need that hook, and it breaks the graph
    for part in layers if options.compile == "layers" else [model]:
        part.compile(fullgraph=True, backend=COMPILER)
    return model


def inputs(layout: str, step: int, options: argparse.Namespace) -> dict[str, Tensor]:
    ids = steps.text(step, options.batch, options.tokens)
    chance = torch.Generator().manual_seed(step)
    lengths = torch.randint(options.tokens // 2, options.tokens + 1, (options.batch, 1), generator=chance)
    columns, lengths = torch.arange(options.tokens, device=ids.device), lengths.to(ids.device)
    if layout == "padded":
        real = columns < lengths
        return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~real, -100)}
    if layout == "packed":
        positions = columns % (lengths // 2)
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    return {"input_ids": ids, "labels": ids}


def loss_of(model: torch.nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch, use_cache=False).loss


def compare(layout: str, options: argparse.Namespace) -> None:
    torch.compiler.reset()
    models = {name: adapted(name, options) for name in ("keen", "sdpa")}
    title = f"{layout}: {options.batch} x {options.tokens:,} tokens."
    steps.race(title, models, loss_of, partial(inputs, layout, options=options), options)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS), help="default: all")
    add("--compile", choices=("layers", "model"), default="layers", help="default: %(default)s")
    for flag, default in {"layers": 16, "batch": 4, "tokens": 4096, "steps": 30}.items():
        add(f"--{flag}", type=int, default=default, help="default: %(default)s")
    add("--rate", type=float, default=2e-4, help="of learning; default: %(default)s")
    options = parser.parse_args(arguments)
    least = {"layers": 1, "batch": 1, "tokens": 8, "steps": steps.WARM_UP + 1}
    steps.begin(parser, {flag: (getattr(options, flag), value) for flag, value in least.items()})
    register(backend=steps.BACKEND)
    # Newer releases of transformers set and restore a global inside each layer.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        return measure.run_sections({layout: partial(compare, layout, options) for layout in options.layouts})


if __name__ == "__main__":
    sys.exit(main())
