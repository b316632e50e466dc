"""What the process of a first-use check does. It calls the public functions, as a user would."""

import json
import re
import signal
from collections.abc import Callable

import torch

from keen_attn.cli import trial_problems as problems
from keen_attn.first_use.process import STARTED
from keen_attn.first_use.trial import Gpu, Verdict, identify, with_forward
from keen_attn.kernels.launch.attention import make_spec
from keen_attn.kernels.launch.loading import load
from keen_attn.kernels.specs.variant import Variant
from keen_attn.runtime.devices import Device

# In the words of PyTorch, the CUDA runtime and the driver.
_NOT_THE_KERNEL = re.compile(
    r"out.of.memory|Memory(Error|Allocation)|allocate memory|busy or unavailable|Devices?_?Unavailable"
    r"|uncorrectable",
    re.IGNORECASE,
)


def main(request: str) -> None:
    trial, index, gpu, progress, setup_limit, kernel_limit = json.loads(request)
    # With no handler, an alarm ends the process even inside the driver. The parent's settings are inherited.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.alarm(setup_limit)
    with open(progress, "a", buffering=1) as file:
        try:
            run = _prepare(Variant.of(trial), index, Gpu(*gpu))
        except Exception as error:
            verdict = Verdict("undecided", _summary(error))
        else:
            signal.alarm(kernel_limit)
            print(STARTED, file=file)
            verdict = _try(run)
        print(json.dumps(verdict), file=file)


def _prepare(trial: Variant, index: int, gpu: Gpu) -> Callable[[], Verdict]:
    if identify(index) != gpu:  # CUDA_VISIBLE_DEVICES may have changed since the parent read it
        raise RuntimeError(f"a new process finds another GPU at cuda:{index}: {identify(index)}")
    torch.cuda.set_device(index)
    run = problems.prepare(trial, torch.device("cuda", index))
    for each in with_forward(trial):
        load(make_spec(each, gpu.arch), Device(gpu.target, gpu.sm_count, gpu.arch))
    torch.cuda.synchronize()
    return run


def _try(run: Callable[[], Verdict]) -> Verdict:
    try:
        return run()
    except Exception as error:
        innocent = _NOT_THE_KERNEL.search(f"{type(error).__name__} {error}")
        return Verdict("undecided" if innocent else "failed", _summary(error))


def _summary(error: Exception) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:300]
