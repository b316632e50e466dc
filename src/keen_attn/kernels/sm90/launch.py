"""Launching the sweeps of a pass on Hopper. See `passes/family.py`."""

from typing import Any

from keen_attn.kernels.common.call import Call
from keen_attn.kernels.common.centres import Centres
from keen_attn.kernels.common.finish import Destination, PartSums, QuerySums
from keen_attn.kernels.common.pages import Pages
from keen_attn.kernels.common.plan import Plan
from keen_attn.kernels.sm90 import wide_dense
from keen_attn.kernels.sm90.gradient_sweep import GradientSweep
from keen_attn.kernels.sm90.sweep import Job, launch
from keen_attn.kernels.sm90.value_sweep import ValueSweep

find_centres = Centres.find


def query_sums(sweep: Any, *fields: Any) -> QuerySums:
    return QuerySums(*fields)


def attend(
    call: Call,
    plan: Plan,
    weighting: Any,
    operands: Any,
    out: Any,
    sums: PartSums | None,
    pages: Pages | None,
    stream: Any,
) -> None:
    if call.spec.wide:
        return wide_dense.attend(call, (plan.sweep,), weighting, operands, out, stream)
    launch(
        call.spec,
        weighting,
        [Job(plan, ValueSweep(Destination.of(out), sums), operands, pages)],
        None,
        stream,
    )


def differentiate(
    call: Call,
    sweeps: Any,
    weighting: Any,
    operands: Any,
    gradients: Any,
    sums: QuerySums | None,
    stream: Any,
) -> None:
    if call.spec.wide:
        return wide_dense.differentiate(call, sweeps, weighting, operands, gradients, sums, stream)
    dq, dk, dv = map(Destination.of, gradients)
    jobs, needs_remainders = [], call.spec.softmax and not call.spec.anchored
    for index, sweep in enumerate(sweeps):
        plan = call.plan(sweep, index)
        rows, columns = operands[::-1] if sweep.by_keys else operands
        if sweep.differentiates:
            work = GradientSweep(
                dk if sweep.by_keys else dq,
                dv if "dv" in sweep.outputs else None,
                sums if "dq" in sweep.outputs else None,
            )
            jobs.append(Job(plan, work, (rows, columns), waits=needs_remainders and sweep.by_keys))
        else:
            jobs.append(Job(plan, ValueSweep(dv, None), (rows[:1], columns)))
    launch(call.spec, weighting, jobs, None if call.spec.softmax else sums, stream)
