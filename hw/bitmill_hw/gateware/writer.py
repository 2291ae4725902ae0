"""Max pooling, and turning codes into the bit planes that memory holds."""

from typing import Any

from amaranth import Array, Cat, Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa, timing
from bitmill_hw.design import Design
from bitmill_hw.gateware.activations import write_port
from bitmill_hw.gateware.array import values_layout
from bitmill_hw.gateware.pipeline import delay, delay_strobe


def event_layout(design: Design) -> data.StructLayout:
    """Codes arrive; they open a pool window; they lie outside it; they are the window's last."""
    by_strip = dict.fromkeys(("first", "skip"), design.strips)
    return data.StructLayout({"valid": 1, **by_strip, "complete": 1, "last_slice": 1, "final": 1})


class PlaneWriter(wiring.Component):
    """Collects a tile's codes in shift registers, which also hold the pool's running maxima.

    After a `complete` event it writes a plane a cycle. The next codes may arrive with the last.

    Members
    -------
    address : In
        Of the tile's first plane, with its `complete` event.
    done : Out
        Pulses with the last write of the final tile.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        super().__init__(
            {
                "start": In(1),
                "instruction": In(isa.compute(design)),
                "event": In(event_layout(design)),
                "codes": In(values_layout(design, design.code_bits)),
                "minimum": In(design.units),
                "address": In(isa.address_bits(design, isa.Memory.ACTIVATIONS)),
                "write": Out(write_port(design)),
                "done": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design, instruction, event = self._design, self.instruction, self.event
        plane = Signal.like(instruction.last_plane, reset_less=True)

        words = []
        for row in range(design.array.rows):
            held, strip = [], row % design.strips
            for unit, codes in enumerate(self.codes):
                planes = [
                    Signal(design.drain, reset_less=True, name=f"plane{bit}")
                    for bit in range(design.code_bits)
                ]
                old, new = Cat(bits[-1] for bits in planes), codes[row]
                keep = event.skip[strip] | ~event.first[strip] & ((old > new) ^ self.minimum[unit])
                with m.If(event.valid):
                    for bits, bit in zip(planes, Mux(keep, old, new), strict=True):
                        m.d.sync += bits.eq(Cat(bit, bits))
                held.append(planes)
            tile = Array(Cat(bits) for bits in zip(*held, strict=True))[plane]
            words.append(tile.replicate(design.array.slices))

        writing, final, last_slice = Signal(), Signal(reset_less=True), Signal(reset_less=True)
        address = Signal.like(self.address, reset_less=True)
        tile_index = Signal.like(instruction.first_slice, reset_less=True)
        ends = writing & (plane == instruction.last_plane)
        with m.If(event.complete):
            m.d.sync += [writing.eq(1), plane.eq(0), address.eq(self.address)]
            m.d.sync += [final.eq(event.final), last_slice.eq(event.last_slice)]
        with m.Else():
            m.d.sync += [writing.eq(writing & ~ends), plane.eq(plane + 1), address.eq(address + 1)]
        with m.If(self.start | ends):
            wraps = self.start | last_slice
            m.d.sync += tile_index.eq(Mux(wraps, instruction.first_slice, tile_index + 1))
        # Later tiles of the word get a copy for now, so that no lane is left undefined.
        slices = Cat(tile_index <= index for index in range(design.array.slices))
        valid = writing & delay(m, instruction.finish != isa.Finish.MEASURE)
        late = timing.written(design)
        m.d.comb += [
            self.write.valid.eq(delay_strobe(m, valid, late)),
            self.write.address.eq(delay(m, address, late)),
            self.write.slices.eq(delay(m, slices, late)),
            self.write.data.eq(delay(m, Cat(words), late, name="word")),
            self.done.eq(delay_strobe(m, ends & final, late)),
        ]
        return m
