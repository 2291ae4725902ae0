"""The top module."""

from typing import Any

from amaranth import Module, ResetInserter
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw.design import Design
from bitmill_hw.gateware import CELLS
from bitmill_hw.gateware.activations import Activations
from bitmill_hw.gateware.array import SystolicArray
from bitmill_hw.gateware.backing import AxiBacking, InternalBacking, axi_master
from bitmill_hw.gateware.control import AXI_LITE, Control
from bitmill_hw.gateware.drain import Drain
from bitmill_hw.gateware.sequencer import Sequencer
from bitmill_hw.gateware.transfer import Loader, Storer
from bitmill_hw.gateware.windows import Windows


def axi_stream(width: int) -> wiring.Signature:
    return wiring.Signature(
        {"tdata": Out(width), "tlast": Out(1), "tvalid": Out(1), "tready": In(1)}
    )


class Accelerator(wiring.Component):
    """``bitmill_accelerator``. It has one clock, and a synchronous reset that is active high.

    Members
    -------
    s_axi : In
        Control registers.
    s_axis : In
        A model's streams, then its inputs. `tlast` is ignored.
    m_axis : Out
        Outputs. `tlast` marks the last word of a run.
    m_axi : Out
        External memory, in designs that have it.
    interrupt : Out
        High from the end of a job until the next command.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        master = {"m_axi": Out(axi_master(design))} if design.has_axi_master else {}
        super().__init__(
            {
                **master,
                "s_axi": In(AXI_LITE),
                "s_axis": In(axi_stream(design.bus_bits)),
                "m_axis": Out(axi_stream(design.bus_bits)),
                "interrupt": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design = self._design
        if platform is not None:
            platform.add_file("bitmill_cells.v", CELLS.read_text())
        m.submodules.control = control = Control(design)
        sequencer, loader, storer = Sequencer(design), Loader(design), Storer(design)
        windows, array, drain = Windows(design), SystolicArray(design), Drain(design)
        activations = Activations(design)
        parts = {
            "sequencer": sequencer,
            "loader": loader,
            "storer": storer,
            "windows": windows,
            "array": array,
            "drain": drain,
            "activations": activations,
        }
        if design.backing:
            backing = AxiBacking(design) if design.has_axi_master else InternalBacking(design)
            parts["backing"] = backing
            wiring.connect(m, loader.backing, backing.read)
            wiring.connect(m, storer.backing, backing.write)
            if isinstance(backing, AxiBacking):
                wiring.connect(m, backing.bus, wiring.flipped(self.m_axi))
                m.d.comb += backing.base.eq(control.memory_base)
                m.d.comb += [control.bus_error.eq(backing.error), control.active.eq(backing.active)]
        for name, part in parts.items():
            m.submodules[name] = ResetInserter(control.abort)(part)

        wiring.connect(m, wiring.flipped(self.s_axi), control.bus)
        wiring.connect(m, control.job, sequencer.job)
        wiring.connect(m, windows.read, activations.reads[0])
        wiring.connect(m, storer.read, activations.reads[1])
        wiring.connect(m, drain.write, activations.writes[0])
        wiring.connect(m, loader.write, activations.writes[1])
        wiring.connect(m, sequencer.load, loader.order)
        wiring.connect(m, sequencer.store, storer.order)

        source, sink = self.s_axis, self.m_axis
        for consumer in sequencer.i, loader.i:
            m.d.comb += [consumer.payload.eq(source.tdata), consumer.valid.eq(source.tvalid)]
        for engine in windows, drain:
            m.d.comb += engine.start.eq(sequencer.compute.start)
            m.d.comb += engine.instruction.eq(sequencer.compute.instruction)
        m.d.comb += [
            source.tready.eq(sequencer.i.ready | loader.i.ready),
            sink.tdata.eq(storer.o.payload.data),
            sink.tlast.eq(storer.o.payload.last),
            sink.tvalid.eq(storer.o.valid),
            storer.o.ready.eq(sink.tready),
            self.interrupt.eq(control.interrupt),
            control.took_input.eq(source.tvalid & source.tready),
            control.gave_last.eq(sink.tvalid & sink.tready & sink.tlast),
            storer.last_batch.eq(sequencer.last_batch),
            windows.pause.eq(storer.claim),
            sequencer.compute.done.eq(drain.done),
            sequencer.fill.eq(loader.program),
            windows.fill.eq(loader.steps),
            array.fill.eq(loader.weights),
            drain.fill.eq(loader.parameters),
            array.operands.eq(windows.operands),
            drain.tile.eq(windows.tile),
            array.column.eq(drain.column),
            drain.values.eq(array.values),
        ]
        return m
