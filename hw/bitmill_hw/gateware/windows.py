"""Window generation: from an instruction's loops to the operands of the array."""

from typing import Any

from amaranth import Const, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa, timing
from bitmill_hw.design import Design
from bitmill_hw.gateware.activations import read_port
from bitmill_hw.gateware.array import operands_layout
from bitmill_hw.gateware.memory import fill_layout, table
from bitmill_hw.gateware.nest import Nest
from bitmill_hw.gateware.packer import WindowPacker
from bitmill_hw.gateware.pipeline import delay, delay_strobe, gate, wire
from bitmill_hw.gateware.taps import Taps


def tile_layout(design: Design) -> data.StructLayout:
    """Marks a tile's last word; the instruction's last tile; and strips where a word is padding."""
    return data.StructLayout({"ends": 1, "final": 1, "outside": design.strips})


def _from_lane(first: Value, lanes: int) -> Value:
    """Ones from a lane upwards. A shift, because comparisons would each get a carry chain."""
    return (Const(-1, lanes) << first)[:lanes]


class Windows(wiring.Component):
    """Walks the source tensor and the weights together.

    One nest reads activations and another counts products. They run in step, except in a packed
    layer, where the first gathers a window while the second replays the previous window.

    Members
    -------
    start : In
        A pulse. `instruction` is steady from then on.
    pause : In
        Leaves the read port free ``timing.request`` cycles later.
    operands, tile : Out
        ``timing.fetch`` cycles after the nests' step.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        super().__init__(
            {
                "start": In(1),
                "instruction": In(isa.compute(design)),
                "fill": In(fill_layout(design, isa.Memory.STEPS)),
                "pause": In(1),
                "read": Out(read_port(design)),
                "operands": Out(operands_layout(design)),
                "tile": Out(tile_layout(design)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design, instruction = self._design, self.instruction
        packed = instruction.packed if design.packer else Const(0)
        reading, multiplying = Signal(), Signal()
        counts = instruction.counts
        reads = Nest(m, {loop: counts[loop] for loop in isa.SOURCE_LOOPS}, self.start, reading)
        products = Nest(
            m, {loop: counts[loop] for loop in isa.PRODUCT_LOOPS}, self.start, multiplying
        )
        window_ends = wire(m, reading & reads.ends["read"], name="window_ends")
        tile_ends = wire(m, multiplying & products.ends["step"], name="tile_ends")
        final = self._pace(m, packed, reading, multiplying, reads, products, window_ends, tile_ends)

        # Cycles after a nest's step.
        request, fetch = timing.request(design), timing.fetch(design)
        arrival = fetch - 1

        # The table runs backwards, so that the loop's own counter indexes it.
        address = delay(m, instruction.steps + products.remaining["step"], request - 2)
        step = isa.STEP(table(m, design, isa.Memory.STEPS, self.fill, address)[: isa.STEP.size])

        m.submodules.taps = taps = Taps(design)
        m.d.comb += [
            taps.instruction.eq(instruction),
            taps.source.eq(reads.follow(isa.SOURCE, instruction)),
            taps.x.eq(reads.follow(isa.X, instruction)),
            taps.y.eq(reads.follow(isa.Y, instruction)),
            taps.stored.eq(self.read.data),
        ]
        source, outside = taps.address, taps.outside
        m.d.comb += [
            self.read.valid.eq(delay_strobe(m, reading, request)),
            self.read.address.eq(
                Mux(packed, source >> design.pixel_shift, source + step.activation_plane)
            ),
        ]

        fresh_step, fresh_tile = Signal(reset_less=True), Signal(reset_less=True)
        with m.If(self.start | multiplying):
            m.d.sync += [
                fresh_step.eq(self.start | products.ends["term"]),
                fresh_tile.eq(self.start | products.ends["step"]),
            ]

        early = arrival - 1 - request
        inside = delay(m, gate(~outside, ~packed))
        pad = delay(m, gate(outside, ~packed & delay(m, step.pad, early)))
        lanes = [
            gate(word, inside[row % design.strips]) | pad[row % design.strips].replicate(len(word))
            for row, word in enumerate(taps.words)
        ]
        if design.packer:
            m.submodules.packer = packer = WindowPacker(design)
            terms = products.remaining["term"][: len(packer.word)]
            m.d.comb += [
                packer.pixel.valid.eq(delay(m, reading, arrival)),
                packer.pixel.ends.eq(delay(m, window_ends, arrival)),
                packer.pixel.outside.eq(delay(m, outside).replicate(design.batch)),
                packer.pixel.index.eq(delay(m, source[: design.pixel_shift], arrival - request)),
                packer.pixel.word.eq(taps.words),
                packer.padding.eq(instruction.pad_pixel),
                packer.active.eq(packed),
                packer.word.eq(delay(m, terms, arrival - 1)),
                packer.plane.eq(delay(m, step.activation_plane, early)),
            ]
            lanes = [word | packer.lanes[row] for row, word in enumerate(lanes)]

        # The lanes past the end of a partly filled word hold anything, and must count as zeros.
        partial = delay(m, Mux(packed, fresh_step, reads.ends["word"]), arrival - 1)
        mask = delay(m, ~gate(_from_lane(instruction.last_lanes, design.array.lanes), partial))
        for row, word in enumerate(lanes):
            m.d.comb += self.operands.activations[row].eq(delay(m, word & mask, name="lanes"))

        double = delay(m, fresh_step & ~fresh_tile, request) & step.double
        keep = ~delay(m, fresh_tile, request) & ~double
        operands, late = self.operands, fetch - request
        weight = products.follow(isa.WEIGHT, instruction, late=arrival - timing.WALK)
        weight += delay(m, step.weight_plane, late - 1)
        m.d.comb += [
            operands.control.valid.eq(delay_strobe(m, multiplying, fetch)),
            operands.control.keep.eq(delay(m, keep, late)),
            operands.control.double.eq(delay(m, double, late)),
            operands.control.last.eq(self.tile.ends),
            operands.correction.eq(delay(m, step.correction, late)),
            operands.weight_address.eq(delay(m, weight)),
            self.tile.ends.eq(delay_strobe(m, tile_ends, fetch)),
            self.tile.final.eq(delay(m, final, fetch)),
            self.tile.outside.eq(delay(m, outside, 2)),
        ]
        return m

    def _pace(
        self,
        m: Module,
        packed: Value,
        reading: Signal,
        multiplying: Signal,
        reads: Nest,
        products: Nest,
        window_ends: Value,
        tile_ends: Value,
    ) -> Value:
        """Drive the nests; returns whether the present tile is the final one.

        Nothing downstream can stall, so tiles are spaced here, by the compiler's `gap`.
        """
        instruction = self.instruction
        # The Δ unit works at the start of an instruction, a cycle for each bit of its shift.
        lead = instruction.delta_shift if self._design.delta_bits else Const(0)
        unread, rested = Signal(), Signal()
        rest = Signal(max(len(instruction.gap), len(lead)), reset_less=True)
        with m.If(self.start):
            m.d.sync += unread.eq(1)
        with m.Elif(reading & reads.ends["oy"]):
            m.d.sync += unread.eq(0)
        writes = products.ends["pool"]
        gaps = instruction.gap, instruction.pool_gap
        gapless = [delay(m, gap == 0) for gap in gaps]
        with m.If(self.start):
            m.d.sync += [rest.eq(lead), rested.eq(lead == 0)]
        with m.Elif(rested):
            m.d.sync += [rest.eq(Mux(writes, *gaps)), rested.eq(~tile_ends | Mux(writes, *gapless))]
        with m.Else():
            m.d.sync += [rest.eq(rest - 1), rested.eq(rest == 1)]

        # A window's last pixel waits until the window before it has been replayed.
        held = Signal()
        m.d.sync += held.eq(packed & (window_ends | held & ~tile_ends))
        free = unread & ~self.pause
        m.d.comb += [
            reading.eq(free & Mux(packed, ~(held & reads.ends["ky"]), rested)),
            multiplying.eq(rested & Mux(packed, held, free)),
        ]
        return Mux(packed, ~unread, reads.ends["oy"])
