"""Where a tap lies: in a row's own words, in a neighbouring row's strip, or in the padding."""

from typing import Any

from amaranth import Array, Cat, Module, Mux, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa, timing
from bitmill_hw.design import Design
from bitmill_hw.gateware.pipeline import delay, gate


class Taps(wiring.Component):
    """Turns the walks into an address, and the memory's word into each row's operand.

    Members
    -------
    source, x, y : In
        ``timing.WALK`` cycles after a nest's step.
    address : Out
        At ``timing.request``. `stored` is what the memory answers.
    outside : Out
        For each strip, a cycle before `words`.
    words : Out
        A cycle before ``timing.fetch``.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        instruction = isa.compute(design)
        source, x, y = (instruction[walk].shape["start"].shape for walk in ("source", "x", "y"))
        words = data.ArrayLayout(design.array.word_lanes, design.array.rows)
        super().__init__(
            {
                "instruction": In(instruction),
                "source": In(source),
                "x": In(x),
                "y": In(y),
                "address": Out(source),
                "outside": Out(design.strips),
                "stored": In(words),
                "words": Out(words),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design, instruction = self._design, self.instruction
        address, words = delay(m, self.source), self.stored
        if design.split:
            y = self.y.as_signed()
            above, below = delay(m, y < 0), delay(m, y >= instruction.height)
            # Only the first row has no strip above it.
            beyond = delay(m, Cat(y >= height for height in instruction.row_heights)) | above
            wrap = gate(instruction.wraps[0], above) | gate(instruction.wraps[1], below)
            address, words = delay(m, address + wrap), self._exchange(m, above, below)
        else:
            beyond = delay(m, self.y >= instruction.height)
        outside = beyond | delay(m, self.x >= instruction.width).replicate(design.strips)
        m.d.comb += [
            self.address.eq(address),
            self.outside.eq(delay(m, outside, timing.fetch(design) - 3 - timing.WALK)),
            self.words.eq(words),
        ]
        return m

    def _exchange(self, m: Module, above: Value, below: Value) -> Value:
        """Each row takes its neighbour's word for a tap past the edge of its strip."""
        stored = list(self.stored)
        wait = timing.request(self._design) + timing.READ - timing.WALK - 1
        # The first row can take any row's word, which is how strips are put together again.
        first = delay(m, Mux(delay(m, below, wait - 1), 1, self.instruction.first_row))
        above, below = delay(m, above, wait), delay(m, below, wait)
        words = [Array(stored)[first]]
        for row in range(1, len(stored)):
            own = Mux(below, stored[row + 1], stored[row]) if stored[row + 1 :] else stored[row]
            words.append(Mux(above, stored[row - 1], own))
        return delay(m, Cat(words), name="exchanged")
