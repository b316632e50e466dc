"""Launching the sweeps of a pass on Hopper. See `passes/family.py`."""

import dataclasses
from functools import partial
from typing import Any

from keen_attn.kernels.attention.call import Call
from keen_attn.kernels.attention.schedule.plan import Plan
from keen_attn.kernels.attention.sm90 import wide_dense
from keen_attn.kernels.attention.sm90.gradient_sweep import GradientSweep
from keen_attn.kernels.attention.sm90.sweep import Job, launch
from keen_attn.kernels.attention.sm90.value_sweep import ValueSweep
from keen_attn.kernels.attention.stages.deltas import Deltas
from keen_attn.kernels.attention.stages.finish import QuerySums
from keen_attn.kernels.attention.stages.leaks import LeakSums
from keen_attn.kernels.attention.stages.mean_keys import Correction
from keen_attn.kernels.attention.stages.splits import SplitSums
from keen_attn.kernels.attention.weights.anchored import Anchored
from keen_attn.kernels.device.tensors import GlobalTensor

find_deltas = partial(Deltas.find, chains=True)


def query_sums(sweep: Any, fields: tuple, leak_fields: tuple = ()) -> QuerySums:
    return (LeakSums if leak_fields else QuerySums)(*fields, *leak_fields)


def attend(
    call: Call, plan: Plan, weighting: Any, operands: Any, out: Any, sums: SplitSums | None, stream: Any
) -> None:
    call.make_plans([plan], stream)
    if call.spec.wide:
        return wide_dense.attend(call, plan, weighting, operands, out, stream)
    job = Job(plan, ValueSweep(GlobalTensor.of(out), sums), operands, call.spec, call.pages)
    launch(weighting, [job], stream)


def differentiate(
    call: Call, plans: Any, weighting: Any, operands: Any, gradients: Any, sums: Any, stream: Any
) -> None:
    if call.spec.wide:
        return wide_dense.differentiate(call, plans, weighting, operands, gradients, sums, stream)
    dq, dk, dv = map(GlobalTensor.of, gradients)
    jobs, spec = [], call.spec
    for plan in plans:
        sweep = plan.sweep
        queries, keys = operands[0][: 2 + sweep.finds_deltas], operands[1]
        rows, columns = (keys, queries) if sweep.by_keys else (queries, keys)
        if sweep.differentiates:
            work = GradientSweep(
                dk if sweep.by_keys else dq,
                dv if "dv" in sweep.outputs else None,
                sums if "dq" in sweep.outputs else None,
            )
            needs_remainders = sweep.by_keys and spec.softmax and not isinstance(weighting, Anchored)
            jobs.append(Job(plan, work, (rows, columns), spec, waits=needs_remainders))
        elif sweep.by_keys:
            jobs.append(Job(plan, ValueSweep(dv, None), (rows[:1], columns), spec))
        else:
            assert isinstance(sums, LeakSums)
            mean_keys = ValueSweep(Correction(sums, dq, call.lengths[0]), None)
            of_keys = dataclasses.replace(spec, widths=(spec.head_dim,) * 2)
            jobs.append(Job(plan, mean_keys, (rows[:1], columns[:1] * 2), of_keys, waits=True))
    launch(weighting, jobs, stream)
