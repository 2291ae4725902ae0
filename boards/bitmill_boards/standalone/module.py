"""``bitmill_standalone``: a core, and all that it needs to work without a host."""

from collections.abc import Iterable
from typing import Any

from amaranth import Module, ResetInserter, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bitmill_boards import top
from bitmill_boards.standalone.gateware.control import Controller
from bitmill_boards.standalone.gateware.frames import Framer
from bitmill_boards.standalone.gateware.inputs import Packer, Quantizer, Queue
from bitmill_boards.standalone.gateware.outputs import Ranker, Unpacker, score_digits
from bitmill_boards.standalone.gateware.verifier import Verifier
from bitmill_boards.standalone.image import seed
from bitmill_boards.standalone.parameters import Standalone
from bitmill_hw.design import Design
from bitmill_hw.fabric import Area, Fabric, Ram, ceil_div, index_bits, ram_area
from bitmill_hw.units.backing import axi_master

NAME = "bitmill_standalone"


def signature(design: Design, standalone: Standalone) -> wiring.Signature:
    """Return the module's ports, which the manual explains."""

    def axi_stream(**fields: int) -> wiring.Signature:
        members = {name: Out(bits) for name, bits in (fields | {"tvalid": 1}).items()}
        return wiring.Signature(members | {"tready": In(1)})

    members = {
        "s_axis": In(axi_stream(tdata=8, tuser=1)),
        "m_axis": Out(axi_stream(tdata=32, tuser=index_bits(standalone.format.classes), tlast=1)),
        **dict.fromkeys(("loaded", "error", "dropped", "idle"), Out(1)),
        "abandon": In(1),
    }
    if design.has_axi_master:
        members |= {"m_axi": Out(axi_master(design)), "memory_base": In(32), "memory_ready": In(1)}
    return wiring.Signature(members | standalone.store.members())


def area(standalone: Standalone, fabric: Fabric, bus_bits: int) -> Area:
    """Return what it adds to a core, less the core's registers that only a host would read."""
    held = standalone.format
    luts = 110 + 2 * bus_bits + 2 * held.samples.bit_length() + held.value_bits
    rams = [Ram(256 * held.tables, held.code_bits, held.code_bits)]
    if held.classes:
        bits = standalone.digit_bits
        luts += 70 + 3 * (1 + bits) * (held.value_bits + bits) + 5 * held.classes.bit_length()
        rams.append(Ram(held.classes * score_digits(held.value_bits, bits), 2 * bits, 2 * bits))
    if depth := _queue_depth(standalone, bus_bits):
        luts += 30 + 2 * bus_bits + 5 * depth.bit_length()
        rams.append(Ram(depth, bus_bits, bus_bits))
    logic = Area(round(luts * fabric.logic_share))
    return with_rams(logic, fabric, rams) + standalone.store.area(fabric, standalone.image_bytes)


def _queue_depth(standalone: Standalone, bus_bits: int) -> int:
    return max(4, ceil_div(standalone.queue_bits, bus_bits)) if standalone.queue_bits else 0


def with_rams(logic: Area, fabric: Fabric, rams: Iterable[Ram]) -> Area:
    return sum((ram_area(fabric, ram) for ram in rams), logic)


class StandaloneModule(wiring.Component):
    """Loads `image` after reset, and then answers frames of samples."""

    def __init__(self, design: Design, standalone: Standalone, image: bytes) -> None:
        self._design, self._standalone, self._image = design, standalone, image
        super().__init__(signature(design, standalone))

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design, held, pace = self._design, self._standalone.format, self._standalone.pace
        m.submodules.core = core = top.instantiated_core(design)
        m.submodules.control = control = Controller(design.bus_bits)
        m.submodules.framer = framer = Framer(held.samples, pace.patience, pace.startup)
        m.submodules.quantizer = quantizer = Quantizer(held.tables, held.code_bits)
        depth = _queue_depth(self._standalone, design.bus_bits)
        packer = Packer(design.bus_bits, held.code_bits, eager=bool(depth))
        beats: Packer | Queue = packer
        m.submodules.packer = ResetInserter(control.clear)(packer)
        if depth:
            beats = Queue(design.bus_bits, depth)
            m.submodules.queue = ResetInserter(control.clear)(beats)
            wiring.connect(m, packer.o, beats.i)
        m.submodules.unpacker = unpacker = Unpacker(design.bus_bits, held.outputs, held.value_bits)
        wiring.connect(m, control.bus, core.s_axi)
        wiring.connect(m, framer.o, quantizer.i)
        wiring.connect(m, quantizer.o, packer.codes)
        m.d.comb += [
            framer.i.payload.data.eq(self.s_axis.tdata),
            framer.i.payload.first.eq(self.s_axis.tuser),
            framer.i.valid.eq(self.s_axis.tvalid),
            self.s_axis.tready.eq(framer.i.ready),
            control.beats.payload.eq(beats.o.payload),
            control.beats.valid.eq(beats.o.valid),
            core.s_axis.tdata.eq(beats.o.payload),
            core.s_axis.tvalid.eq(beats.o.valid & control.feeding),
            beats.o.ready.eq(control.beats.ready | core.s_axis.tready & control.feeding),
            unpacker.i.payload.eq(core.m_axis.tdata),
            unpacker.i.valid.eq(core.m_axis.tvalid),
            core.m_axis.tready.eq(unpacker.i.ready),
        ]
        m.d.comb += [
            control.interrupt.eq(core.interrupt),
            control.restart.eq(framer.restart),
            framer.running.eq(control.running),
            framer.clear.eq(control.clear),
            quantizer.clear.eq(control.clear),
            framer.abandon.eq(self.abandon),
            framer.drained.eq(~beats.o.valid),
            framer.answer_began.eq(unpacker.began),
            framer.answering.eq(unpacker.busy),
            unpacker.owed.eq(framer.owed),
            self.loaded.eq(control.loaded),
            self.dropped.eq(framer.dropped),
            self.idle.eq(framer.idle),
        ]
        if design.has_axi_master:
            wiring.connect(m, core.m_axi, wiring.flipped(self.m_axi))
            m.d.comb += control.memory_base.eq(self.memory_base)
        m.d.comb += control.memory_ready.eq(self.memory_ready if design.has_axi_master else 1)
        tables = [quantizer.fill, *self._answer(m, unpacker.o)]
        verifier = self._load(m, [*tables, packer.octets])
        m.d.comb += control.verified.eq(verifier.done)
        m.d.sync += self.error.eq(verifier.failed | control.failed)
        return m

    def _answer(self, m: Module, values: Any) -> list[Any]:
        """Return the port of any table that the model must fill."""
        held, out, tables = self._standalone.format, self.m_axis, []
        if held.classes:
            m.submodules.ranker = ranker = Ranker(
                held.classes, held.value_bits, self._standalone.digit_bits
            )
            wiring.connect(m, values, ranker.i)
            m.d.comb += out.tuser.eq(ranker.best)
            values, tables = ranker.o, [ranker.fill]
        m.d.comb += [out.tdata.eq(values.payload.value), out.tlast.eq(values.payload.last)]
        m.d.comb += [out.tvalid.eq(values.valid), values.ready.eq(out.tready)]
        return tables

    def _load(self, m: Module, sinks: list[Any]) -> Verifier:
        """Send each byte of the model to the first of the sinks that has room."""
        standalone = self._standalone
        m.submodules.verifier = verifier = Verifier(seed(self._design, standalone.format))
        reader = standalone.store.reader(self._image, standalone.clock_mhz)
        m.submodules.store = ResetInserter(verifier.rewind)(reader)
        wiring.connect(m, reader.o, verifier.i)
        for name in standalone.store.members():
            wiring.connect(m, getattr(reader, name), wiring.flipped(getattr(self, name)))
        # A register keeps the sinks' readiness out of the checksum's paths.
        octet, held = Signal(8, reset_less=True), Signal()
        m.d.comb += verifier.body.ready.eq(~held)
        unclaimed = held
        for sink in sinks:
            m.d.comb += [sink.payload.eq(octet), sink.valid.eq(unclaimed)]
            unclaimed &= ~sink.ready
        m.d.sync += held.eq(unclaimed)
        with m.If(~held):
            m.d.sync += [octet.eq(verifier.body.payload), held.eq(verifier.body.valid)]
        return verifier
