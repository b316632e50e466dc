"""The fifth product of a sweep by keys: `dq += score gradients.T @ keys`, with both warpgroups' keys.

Each warpgroup takes 64 of the queries, or if there are only 64, half of their features. For softmax, eight
more columns get, in turn, the leak and the probe of each. `dq_adder` takes the result to global memory.
"""

from collections.abc import Callable
from dataclasses import replace

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32
from cutlass.cute.nvgpu import warpgroup

from keen_attn.kernels.attention.schedule.stream import Cue
from keen_attn.kernels.attention.sm90 import dq_adder
from keen_attn.kernels.attention.sm90.consumer import Consumer
from keen_attn.kernels.attention.sm90.shared import dq_share
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.device.sm90.turns import FREE_BARRIER


def _barrier(count: Int32, writer: Int32) -> Int32:
    """Even and odd steps each have a named barrier for each writer."""
    return FREE_BARRIER + (count & 1) * 2 + writer


def share(me: Consumer, count: Int32, score_gradients: cute.Tensor) -> None:
    """Write this warpgroup's half of the exchange tile.

    With two such tiles nobody has to wait first: the other warpgroup's arrival in the step before shows that
    it has finished with this one.
    """
    if me.plan.sweep.exchange_stages == 1:
        dq_adder.await_staging(me.shared, count - 1, 1 - me.index)
    half = me.shared.exchange_tile(count).take_rows(me.index * 64, 64)
    tiles.store_operand(half, score_gradients, me.thread)
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.barrier_arrive(barrier_id=_barrier(count, me.index), number_of_threads=256)


@cute.jit
def add(me: Consumer, step: Cue, count: Int32, receive: Constexpr[Callable[[], Cue]]) -> Cue:
    """End a step whose products for `dv` and then `dk` have been started. Returns the next step.

    Up to 96 features the second warpgroup has a narrow product, which is 6% faster. Each arm of that branch
    waits for its own product, or the assembler would serialise them all.
    """
    cute.arch.barrier(barrier_id=_barrier(count, 1 - me.index), number_of_threads=256)
    if cutlass.const_expr(64 < me.shared.widths[0] <= 96):
        if me.index == 0:
            step = _add(me, step, count, receive)
        else:
            step = _add(me, step, count, receive, narrow=True)
    else:
        step = _add(me, step, count, receive)
    return step


def _add(me: Consumer, step: Cue, count: Int32, receive: Callable[[], Cue], narrow: bool = False) -> Cue:
    shared, accs = me.shared, []
    a, b = shared.exchange_tile(count), (keys := shared.row_tile(0, step.item))
    a, b = (a.take_panel(me.index), b) if a.width > 64 else (a, b.take_panel(me.index))
    if third := dq_share(keys.width) - b.width:  # its half of a third panel of features
        accs.append(tiles.accumulator(third))
        panel = keys.take_panel(2)
        tiles.dot_columns(accs[0], a, replace(panel, address=panel.address + me.index * third * 2))
        # The registers hold the larger product only once `dv` and `dk` have freed their operands.
        warpgroup.wait_group(2)
        shared.columns[1].release(count)
        warpgroup.wait_group(1)
        shared.columns[0].release(count)
    ones = None if narrow else shared.ones
    accs.append(tiles.accumulator(32 if narrow else b.width + 8 * (ones is not None)))
    tiles.dot_columns(accs[-1], a, b, ones)
    me.turns.hand_on()
    following, q_start = receive(), shared.stream.item(step.item).sequence.q_start
    if not third:
        warpgroup.wait_group(1)
        for channel in shared.columns:
            channel.release(count)
    dq_adder.reserve(shared, count, me.index)
    warpgroup.wait_group(0)
    me.close_rows(0, step)
    values = [acc[i] for acc in accs for i in range(cute.size(acc))]
    dq_adder.stage(shared, count, me.warp, me.lane, q_start, values)
    return following
