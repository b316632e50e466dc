"""The stream of steps that a block's scheduler writes, and its loaders and consumers read.

A step is one tile of columns for one head. Only the scheduler knows the plan and which tiles a mask hides.
"""

from dataclasses import dataclass

from cutlass import Boolean, Int32

from keen_attn.kernels.attention.schedule.plan import Item
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.channel import Channel
from keen_attn.kernels.specs.attention import ITEM_BYTES, MAX_STAGES

FIRST, LAST = 1, 2  # of their item
PARTIAL = 4  # the mask hides part of the tile
DONE = 8  # two such steps end the stream, since a consumer may look that far ahead
LOADS, STORES = 16, 32  # what is to be done with the `Carry` before the step's sums
CARRIES = LOADS | STORES
FLAG_BITS = 6
ITEM_SHIFT = FLAG_BITS + 4

# Loaders take steps through a channel of LEAD stages. Consumers need no barriers of their own: they read a
# step once its first column operand has arrived, and until they release the one after the next. So the
# scheduler, with one item or closing step written early, overwrites nothing in use within this many places.
LEAD = 3
_PLACES = LEAD + MAX_STAGES + 5
_STEP_BYTES = 32
STREAM_BYTES = _PLACES * (_STEP_BYTES + ITEM_BYTES)


@dataclass(frozen=True)
class Step:
    flags: Int32
    item: Int32  # how many items the block has had before, modulo a large power of two
    column: Int32  # in its sequence
    head: Int32  # of the queries
    kv_head: Int32
    valid: Int32  # how many columns exist; 0 for the one step of rows that need none

    def has(self, flag: int) -> Boolean:
        return self.flags & flag != 0


@dataclass(frozen=True)
class Cue:
    """A step in one register: its flags, its place in the stream and its item. Consumers look up the rest."""

    word: Int32

    @property
    def item(self) -> Int32:
        return ptx.divide(self.word, 1 << ITEM_SHIFT)

    def has(self, flag: int) -> Boolean:
        return self.word & flag != 0

    def without(self, flags: int) -> "Cue":
        """For a step that is known to lack them. The compiler then drops the code that they guard."""
        return Cue(self.word & ~flags)


@dataclass(frozen=True)
class Stream:
    channel: Channel
    address: Int32

    def item_address(self, item: Int32) -> Int32:
        return self.address + _PLACES * _STEP_BYTES + (item & (_PLACES - 1)) * ITEM_BYTES

    def item(self, item: Int32) -> Item:
        return Item.load("shared", self.item_address(item))

    def _step_address(self, count: Int32) -> Int32:
        return self.address + (count & (_PLACES - 1)) * _STEP_BYTES

    def cue(self, count: Int32) -> Cue:
        return Cue(ptx.load("shared", self._step_address(count)))

    def step(self, count: Int32) -> Step:
        address = self._step_address(count)
        word, column, head, kv_head = ptx.load("shared", address, 4)
        return Step(word, Cue(word).item, column, head, kv_head, ptx.load("shared", address + 16))

    def look_up(self, cue: Cue) -> Step:
        return self.step(cue.word >> FLAG_BITS)

    def write(self, count: Int32, step: Step) -> None:
        address = self._step_address(count)
        word = step.flags | (count & (_PLACES - 1)) << FLAG_BITS | step.item << ITEM_SHIFT
        ptx.store("shared", address, word, step.column, step.head, step.kv_head)
        ptx.store("shared", address + 16, step.valid)

    def take(self, count: Int32) -> Step:
        """For a loader warp."""
        self.channel.wait(count)
        step = self.step(count)
        self.channel.release(count)
        return step
