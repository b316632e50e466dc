"""Where `check` and `bench` run an operator: the device, and the backend on it."""

import torch

from keen_attn.cli.catalog import KERNELS, Sizes
from keen_attn.first_use import gate, verdicts
from keen_attn.kernels.specs import KernelSpec
from keen_attn.kernels.specs.attention import AttentionSpec
from keen_attn.runtime.devices import describe
from keen_attn.runtime.probe import unusable_gpu
from keen_attn.runtime.targets import HOPPER


def find_device(name: str | None) -> torch.device:
    """The device of `--device`, or exit with what there is to choose from."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    wanted = name or ("cuda" if gpus else "cpu")
    wanted = "cuda:0" if wanted == "cuda" else wanted
    if wanted != "cpu" and wanted not in gpus:
        raise SystemExit(f"keen-attn: --device must be {' or '.join(['cpu', *gpus])} here, got {name!r}")
    return torch.device(wanted)


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return "the CPU"
    target, _, arch = describe(device.index)
    borrowed = f", with the kernels of {arch}" * (arch != target)
    return f"{device}, {torch.cuda.get_device_name(device)} ({target}{borrowed})"


def reasons_against_kernel(operator: str, device: torch.device) -> list[str]:
    if device.type == "cpu":
        return ["kernels need a CUDA device"]
    unusable = unusable_gpu(device.index)
    return KERNELS[operator].unsupported(describe(device.index).arch, Sizes()) + (
        [unusable] if unusable else []
    )


def kernels_of(operator: str, device: torch.device) -> list[KernelSpec]:
    return KERNELS[operator].specs(describe(device.index).arch, Sizes())


def _blackwell_kernels(operator: str, device: torch.device) -> list[AttentionSpec]:
    specs = kernels_of(operator, device)
    return [spec for spec in specs if isinstance(spec, AttentionSpec) and spec.blackwell]


def family_of(operator: str, device: torch.device) -> str:
    gpu = describe(device.index)
    if reasons_against_kernel(operator, device):
        return "none"
    if _blackwell_kernels(operator, device):
        return "emulated Blackwell" if gpu.emulates else "Blackwell"
    return "Hopper" if gpu.arch == HOPPER else "warp-level"


def is_emulated(device: torch.device) -> bool:
    return device.type == "cuda" and describe(device.index).emulates


def is_checked(device: torch.device) -> bool:
    """Whether its kernels have a first-use check."""
    return device.type == "cuda" and gate.applies(describe(device.index)) and not unusable_gpu(device.index)


def was_refused(operator: str, device: torch.device) -> bool:
    """Whether the first-use check has kept this process from one of the operator's kernels."""
    if not is_checked(device):
        return False
    met = verdicts.of_this_process(device.index)
    trials = (spec.variant for spec in _blackwell_kernels(operator, device))
    return any(met[trial].outcome != "passed" for trial in trials if trial in met)


def backend_argument(asked: str, settled: str) -> str:
    """A kernel stays "auto", so that the warp-level one is tried in the place of any that is refused."""
    return asked if settled == "cute" else settled


def settle_backend(backend: str, operator: str, device: torch.device) -> str:
    """Make the choice of "auto" beforehand, so that the backend that is printed is the one that ran."""
    if backend != "auto":
        return backend
    return "torch" if reasons_against_kernel(operator, device) else "cute"
