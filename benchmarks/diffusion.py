"""Fine-tune a small Wan video transformer with LoRA, on keen-attn in strict mode and on SDPA.

The two models start from the same weights, see the same latents and noise, and take their steps in turn.
The loss is flow matching's. Nothing is compiled.
"""

import argparse
import sys
from functools import partial

import diffusers
import peft
import torch
from torch import Tensor

import measure
import model_steps as steps
from keen_attn.integrations.diffusers import register

WAN = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "text_dim": 4096}
CHANNELS, TEXT_TOKENS = 16, 512
BACKENDS = {"keen": "keen", "sdpa": "native"}


def adapted(backend: str, layers: int) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device(steps.DEVICE):
        model = diffusers.WanTransformer3DModel(num_layers=layers, **WAN).requires_grad_(False)
    for weight in model.parameters():  # `to` would round the rotary tables too
        weight.data = weight.data.to(steps.DTYPE)
    model.add_adapter(
        peft.LoraConfig(r=16, lora_alpha=32, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
    )
    model.set_attention_backend(backend)
    return model.train()


def inputs(options: argparse.Namespace, step: int) -> dict[str, Tensor]:
    """One clip and its caption, with each step's own noise."""

    def normal(seed: int, *shape: int) -> Tensor:
        chance = torch.Generator(steps.DEVICE).manual_seed(seed)
        return torch.randn(1, *shape, generator=chance, device=steps.DEVICE)

    shape = CHANNELS, options.frames, 2 * options.side, 2 * options.side
    clip, noise, level = normal(0, *shape), normal(2 * step + 2, *shape), normal(2 * step + 3).sigmoid()
    return {
        "hidden_states": clip.lerp(noise, level).to(steps.DTYPE),
        "timestep": 1000 * level,
        "encoder_hidden_states": normal(1, TEXT_TOKENS, WAN["text_dim"]).to(steps.DTYPE),
        "velocity": noise - clip,
    }


def loss_of(model: torch.nn.Module, batch: dict[str, Tensor]) -> Tensor:
    prediction = model(batch["hidden_states"], batch["timestep"], batch["encoder_hidden_states"]).sample
    return torch.nn.functional.mse_loss(prediction.float(), batch["velocity"])


def compare(options: argparse.Namespace) -> None:
    models = {name: adapted(backend, options.layers) for name, backend in BACKENDS.items()}
    title = f"Wan, {options.layers} layers: {options.frames * options.side**2:,} tokens."
    steps.race(title, models, loss_of, partial(inputs, options), options)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    for flag, default in {"layers": 4, "frames": 8, "steps": 20}.items():
        add(f"--{flag}", type=int, default=default, help="default: %(default)s")
    add("--side", type=int, default=32, help="of a frame, in tokens; default: %(default)s")
    add("--rate", type=float, default=2e-4, help="of learning; default: %(default)s")
    options = parser.parse_args(arguments)
    least = {"layers": 1, "frames": 1, "side": 1, "steps": steps.WARM_UP + 1}
    steps.begin(parser, {flag: (getattr(options, flag), value) for flag, value in least.items()}, diffusers)
    register(backend=steps.BACKEND)
    return measure.run_sections({"Wan": partial(compare, options)})


if __name__ == "__main__":
    sys.exit(main())
