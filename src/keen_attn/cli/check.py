"""`keen-attn check`: each operator beside its fp64 reference, on this machine."""

from argparse import Namespace
from functools import partial

from torch import Tensor

from keen_attn.cli.cases import BATCH, CASES, Case, evaluate
from keen_attn.cli.report import print_setting, print_verdicts
from keen_attn.cli.site import (
    backend_argument,
    device_name,
    find_device,
    is_checked,
    reasons_against_kernel,
    settle_backend,
    was_refused,
)
from keen_attn.first_use import verdicts

LIMIT = 1e-2  # of the relative L2 error; rounding a result to bf16 alone leaves 2e-3

# Neither is a whole number of tiles. The GPU's is long enough for the kernels that training gets.
_LENGTHS = {"cpu": 75, "cuda": 600}


def run(options: Namespace) -> int:
    device = find_device(options.device)
    length = options.length or _LENGTHS[device.type]
    if options.recheck and is_checked(device):
        verdicts.forget(device.index)
    print_setting(device, options.operators)
    print(f"On {device_name(device)}: {BATCH} sequences of {length} tokens in bf16, errors up to {LIMIT:g}")
    failed = []
    for operator in options.operators:
        backend = settle_backend(options.backend, operator, device)
        try:
            errors = _errors(CASES[operator](length, device), backend_argument(options.backend, backend))
            passed = all(error <= LIMIT for error in errors.values())
            detail = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
        except Exception as error:  # whatever stops one operator, the others still have to be checked
            passed, detail = False, f"{type(error).__name__}: {error}"
        if device.type == "cuda" and (options.backend, backend) == ("auto", "torch"):
            detail += f" ({'; '.join(reasons_against_kernel(operator, device))})"
        if options.backend == "auto" and was_refused(operator, device):
            passed, detail = False, f"{detail} (warp-level kernels stood in: see the first-use checks)"
        print(f"{'ok' if passed else 'FAILED':8}{operator:16}{backend:7}{detail}", flush=True)
        if not passed:
            failed.append(operator)
    print_verdicts(device)
    print(f"Failed: {', '.join(failed)}" if failed else "All passed")
    return 1 if failed else 0


def _errors(case: Case, backend: str) -> dict[str, float]:
    results = evaluate(case, partial(case.ours, backend=backend))()
    expected = evaluate(case, case.reference, wide=True)()
    return {name: _error(results[name], want) for name, want in expected.items()}


def _error(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape:
        raise ValueError(f"a result has shape {list(got.shape)}, and its reference {list(want.shape)}")
    if not want.is_floating_point():  # ids are exact, so each wrong one counts in full
        return float((got != want).sum())
    return float((got - want).norm() / want.norm())
