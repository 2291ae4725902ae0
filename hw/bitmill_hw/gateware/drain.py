"""The output side: from the array's held sums, through the output units, to memory."""

from itertools import product
from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa, timing
from bitmill_hw.design import Design, index_bits
from bitmill_hw.gateware.activations import write_port
from bitmill_hw.gateware.affine import AffineUnit
from bitmill_hw.gateware.array import values_layout
from bitmill_hw.gateware.delta import DeltaUnit
from bitmill_hw.gateware.memory import fill_layout, table
from bitmill_hw.gateware.nest import Nest
from bitmill_hw.gateware.pipeline import delay, delay_strobe, gate
from bitmill_hw.gateware.threshold import ThresholdUnit
from bitmill_hw.gateware.windows import tile_layout
from bitmill_hw.gateware.writer import PlaneWriter, event_layout


class Drain(wiring.Component):
    """Drains each tile while the array sums the next.

    Members
    -------
    tile : In
        In step with the array's operands.
    column, values
        The array's drain port.
    done : Out
        Pulses with the instruction's last write.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        super().__init__(
            {
                "start": In(1),
                "instruction": In(isa.compute(design)),
                "fill": In(fill_layout(design, isa.Memory.PARAMETERS)),
                "tile": In(tile_layout(design)),
                "column": Out(range(design.drain)),
                "values": In(values_layout(design, design.value_bits)),
                "write": Out(write_port(design)),
                "done": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design, instruction = self._design, self.instruction
        drained, finished = timing.drained(design), timing.finished(design)

        draining = Signal()
        columns = Const(design.drain - 1, index_bits(design.drain))
        counts = {
            loop: columns if loop == "column" else instruction.counts[loop]
            for loop in isa.DRAIN_LOOPS
        }
        nest = Nest(m, counts, self.start, draining)
        event = self._events(m, nest, draining)
        m.d.comb += self.column.eq(nest.remaining["column"])

        layout = data.ArrayLayout(isa.parameter(design), design.units)
        address = nest.follow(isa.PARAMETER, instruction, late=drained - timing.WALK - 2)
        word = table(m, design, isa.Memory.PARAMETERS, self.fill, address)
        parameters = layout(word[: layout.size])

        first_round = delay(m, ~draining | nest.ends["round"], drained + 1)
        codes = self._thresholds(m, parameters, first_round)
        if design.affine:
            measure = event.valid & (instruction.finish == isa.Finish.MEASURE)
            measure = delay_strobe(m, gate(~event.skip, measure), drained + finished - 1)
            lines = self._affines(m, parameters, measure)
            by_affine = delay(m, instruction.finish >= isa.Finish.AFFINE)
            early = delay(m, codes, finished - timing.THRESHOLD - 1)
            codes = delay(m, Mux(by_affine, lines, early), name="codes")

        m.submodules.writer = writer = PlaneWriter(design)
        wiring.connect(m, writer.write, wiring.flipped(self.write))
        late = drained + finished
        m.d.comb += [
            writer.start.eq(self.start),
            writer.instruction.eq(instruction),
            writer.event.eq(delay_strobe(m, event, late)),
            writer.codes.eq(codes),
            writer.minimum.eq(delay(m, Cat(unit.minimum for unit in parameters), finished)),
            writer.address.eq(nest.follow(isa.TARGET, instruction, late=late - timing.WALK)),
            self.done.eq(writer.done),
        ]
        return m

    def _events(self, m: Module, nest: Nest, draining: Signal) -> Any:
        """Start a drain when a tile's sums are held, and say what each of its cycles is."""
        arriving = delay_strobe(m, self.tile, timing.sum_ready(self._design) - 1)
        event = Signal(event_layout(self._design))
        empty = Signal.like(event.first, reset_less=True)
        tile_ends = draining & nest.ends["column"]
        with m.If(arriving.ends):
            m.d.sync += [
                draining.eq(1),
                event.final.eq(arriving.final),
                event.skip.eq(gate(arriving.outside, self.instruction.skip_outside)),
            ]
        with m.Elif(tile_ends):
            m.d.sync += draining.eq(0)
        with m.If(self.start | tile_ends):
            m.d.sync += empty.eq(Mux(self.start | nest.ends["pool"], -1, empty & event.skip))
        m.d.comb += [
            event.valid.eq(draining & nest.ends["round"]),
            event.first.eq(empty),
            event.complete.eq(draining & nest.ends["pool"]),
            event.last_slice.eq(nest.ends["slice"]),
        ]
        return event

    def _thresholds(self, m: Module, parameters: Any, first_round: Value) -> Value:
        bare = delay(m, self.instruction.finish == isa.Finish.BARE)
        codes = []
        for index, (values, parameter) in enumerate(zip(self.values, parameters, strict=True)):
            m.submodules[f"threshold{index}"] = unit = ThresholdUnit(self._design)
            m.d.comb += [
                unit.values.eq(values),
                unit.entry.eq(parameter.entry.threshold),
                unit.first_round.eq(first_round),
                unit.bare.eq(bare),
                unit.piece.eq(self.instruction.piece),
            ]
            codes.append(unit.codes)
        return Cat(codes)

    def _affines(self, m: Module, parameters: Any, measure: Value) -> Value:
        """The codes of the affine and Δ units, a cycle before they are due."""
        design, instruction = self._design, self.instruction
        units = [AffineUnit(design) for _ in range(design.units)]
        for index, unit in enumerate(units):
            m.submodules[f"affine{index}"] = unit
            m.d.comb += [
                unit.instruction.eq(instruction),
                unit.values.eq(self.values[index]),
                unit.entry.eq(parameters[index].entry.affine),
            ]
        codes = Signal(values_layout(design, design.code_bits))
        for sample in range(design.batch):
            rows = range(sample * design.strips, (sample + 1) * design.strips)
            places = list(product(rows, range(design.units)))
            values = [units[index].results[row] for row, index in places]
            results = [value + instruction.code_offset for value in values]
            if design.delta_bits:
                m.submodules[f"delta{sample}"] = delta = DeltaUnit(design)
                m.d.comb += [
                    delta.start.eq(self.start),
                    delta.instruction.eq(instruction),
                    delta.measure.eq(measure),
                    delta.values.eq(Cat(values)),
                ]
                ternarize = delay(m, instruction.finish == isa.Finish.TERNARIZE)
                results = [Mux(ternarize, *pair) for pair in zip(delta.codes, results, strict=True)]
            for (row, index), result in zip(places, results, strict=True):
                code = gate(result[: design.code_bits], units[index].live)
                m.d.comb += codes[index][row].eq(code)
        return codes.as_value()
