"""The top module."""

from typing import Any

from amaranth import Cat, ClockDomain, ClockSignal, DomainRenamer, Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa
from bitmill_hw.design import Design
from bitmill_hw.frame import Memory
from bitmill_hw.units import CELLS, reader
from bitmill_hw.units.backing import AxiBacking, InternalBacking, axi_master
from bitmill_hw.units.control import AXI_LITE, Control
from bitmill_hw.units.core import Core
from bitmill_hw.units.finisher import FinisherPipeline, insert_layout
from bitmill_hw.units.memory import fill_layout
from bitmill_hw.units.mover import Mover
from bitmill_hw.units.pipeline import any_of, delay
from bitmill_hw.units.sequencer import Engine, Sequencer
from bitmill_hw.units.slots import SlotArbiter
from bitmill_hw.units.storer import Source
from bitmill_hw.units.walker import Walker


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
        m.submodules.control = control = Control(design, design.hash)
        inside = _Inside(m, isa.machine(design))
        m.domains.inside = domain = ClockDomain()
        m.d.comb += [domain.clk.eq(ClockSignal()), domain.rst.eq(control.abort)]
        for name, part in inside.parts.items():
            m.submodules[name] = DomainRenamer("inside")(part)
        wiring.connect(m, wiring.flipped(self.s_axi), control.bus)
        wiring.connect(m, control.job, inside.sequencer.job)
        if isinstance(backing := inside.parts.get("backing"), AxiBacking):
            wiring.connect(m, backing.bus, wiring.flipped(self.m_axi))
            m.d.comb += backing.base.eq(control.memory_base)
            m.d.comb += [control.bus_error.eq(backing.error), control.active.eq(backing.active)]

        source, sink, results = self.s_axis, self.m_axis, inside.storer.o
        consumers = inside.sequencer.i, inside.loader.i
        for consumer in consumers:
            m.d.comb += [consumer.payload.eq(source.tdata), consumer.valid.eq(source.tvalid)]
        m.d.comb += [
            source.tready.eq(any_of(consumer.ready for consumer in consumers)),
            sink.tdata.eq(results.payload.data),
            sink.tlast.eq(results.payload.last),
            sink.tvalid.eq(results.valid),
            results.ready.eq(sink.tready),
            self.interrupt.eq(control.interrupt),
            control.took_input.eq(source.tvalid & source.tready),
            control.gave_last.eq(sink.tvalid & sink.tready & sink.tlast),
        ]
        return m


class _Inside:
    """The parts that a reset command clears, wired to one another."""

    def __init__(self, m: Module, machine: isa.Machine) -> None:
        self._m, self._machine, self._design = m, machine, machine.design
        design, plan = machine.design, machine.finisher
        self.parts: dict[str, Any] = {}
        self.sequencer = self._add("sequencer", Sequencer(design, machine.instructions))
        loaded = {Memory[x.memory.upper()]: x.bits for x in sorted(design.transfers.loads)}
        insert = insert_layout(
            plan, {x: min(y, machine.storages[x].bits) for x, y in loaded.items()}
        )
        self._finisher = finisher = self._add("finisher", FinisherPipeline(plan, insert))
        self._transfers(insert)
        lag = machine.nests[Engine.COMPUTE].latency + isa.TAG_LAG - 1
        self._arbiter = self._add("slots", SlotArbiter(plan.places, plan.drain, plan.engines, lag))
        m.d.comb += finisher.tag.eq(self._arbiter.tag)
        for memory in plan.tables:
            m.d.comb += getattr(finisher, f"fill_{memory.key}").eq(self._fill(memory))
        m.d.comb += self.sequencer.fill.eq(self._fill(Memory.PROGRAM))
        for index, engine in enumerate(machine.cores):
            self._engine(index, engine)
        if not design.vector_core:
            self._reader(Memory.VALUES, None, None, None)

    def _add(self, name: str, part: Any) -> Any:
        self.parts[name] = part
        return part

    def _fill(self, memory: Memory) -> Any:
        return getattr(self.loader, f"fill_{memory.key}")

    def _transfers(self, insert: data.StructLayout) -> None:
        m, machine, design = self._m, self._machine, self._design
        fills = {x: fill_layout(design, x, sections) for x, sections in machine.tables.items()}
        stored = {Memory[x.memory.upper()] for x in design.transfers.stores}
        sources = {
            x: Source(y, machine.notice(x)) for x, y in machine.storages.items() if x in stored
        }
        inward: dict[str, Any] = {"loads": design.transfers.loads, "fills": fills, "insert": insert}
        outward: dict[str, Any] = {"stores": design.transfers.stores, "sources": sources}
        layout = machine.instructions[Engine.TRANSFER]
        if machine.store_engine == Engine.TRANSFER:
            self.loader = self.storer = self._add(
                "transfer", Mover(design, layout, **inward, **outward)
            )
        else:
            self.loader = self._add("transfer", Mover(design, layout, **inward))
            self.storer = self._add("store", Mover(design, layout, **outward))
            wiring.connect(m, self.sequencer.store, self.storer.order)
        wiring.connect(m, self.sequencer.transfer, self.loader.order)
        wiring.connect(m, self.loader.insert, self._finisher.insert)
        m.d.comb += self.storer.last_batch.eq(self.sequencer.last_batch)
        if not design.backing:
            return
        backing = self._add(
            "backing", (AxiBacking if design.has_axi_master else InternalBacking)(design)
        )
        wiring.connect(m, self.loader.reading, backing.read)
        if self.loader is self.storer:
            wiring.connect(m, self.storer.writing, backing.write)
            return
        # The loader writes to the backing store only while a model loads, when nothing else does.
        ports, forwards = (self.storer.writing, self.loader.writing), Signal(reset_less=True)
        starts = Cat(port.start for port in ports)
        with m.If(starts.any()):
            m.d.sync += forwards.eq(starts[1])
            m.d.sync += backing.write.beats.eq(Mux(starts[1], ports[1].beats, ports[0].beats))
        m.d.comb += [
            backing.write.start.eq(delay(m, starts.any(), name="write_start")),
            backing.write.data.payload.eq(
                Mux(forwards, ports[1].data.payload, ports[0].data.payload)
            ),
            backing.write.data.valid.eq(ports[0].data.valid | ports[1].data.valid),
            *(port.data.ready.eq(backing.write.data.ready) for port in ports),
            *(port.busy.eq(backing.write.busy) for port in ports),
        ]

    def _engine(self, index: int, engine: Engine) -> None:
        m, machine, arbiter, finisher = self._m, self._machine, self._arbiter, self._finisher
        nest, order = machine.nests[engine], getattr(self.sequencer, engine.name.lower())
        walker = self._add(f"{engine.name.lower()}_walker", Walker(nest))
        pauses = []
        for core in machine.cores[engine]:
            number = self._design.cores.index(core)
            runs = delay(m, order.instruction.finish.core == number, name=f"runs_core{number}")
            pauses.append(self._core(core, number, order.instruction, walker, nest) & runs)
        # Whatever needs a core's memory says so a cycle ahead.
        m.d.comb += [
            walker.pause.eq(any_of(pauses)),
            walker.instruction.eq(order.instruction.walk),
            walker.start.eq(delay(m, order.start, name="begins")),
            walker.granted.eq(arbiter.granted[index]),
            walker.fill.eq(self._fill(nest.taps)),
            arbiter.wants[index].eq(walker.wants),
            arbiter.last_tile[index].eq(walker.last_tile),
            arbiter.drain[index].eq(order.instruction.finish.drain),
            arbiter.place[index].eq(walker.place),
            arbiter.placed[index].eq(walker.placed),
            finisher.orders[index].eq(order.instruction.finish),
            finisher.starts[index].eq(walker.start),
            order.done.eq(finisher.done[index]),
        ]

    def _core(self, core: Core, number: int, instruction: Any, walker: Walker, nest: Any) -> Any:
        """Add a core, and return whether it must not step in the next cycle."""
        m, design = self._m, self._design
        storage, late = core.storage(design), self._machine.padding(core)
        source, wanted = self._reader(storage.memory, nest.source, nest.window, nest.tap, late)
        array = self._add(f"{storage.memory.key}_array", core.array(design))
        wait = reader.read_latency(design, storage) + late
        planes = walker.planes
        m.d.comb += [
            source.source.eq(instruction.walk.source),
            source.window.eq(walker.window),
            source.taps.eq(walker.taps.as_value()),
            source.choice.eq(planes.activation if core is design.bit_core else planes.weight),
            array.operands.eq(source.operands),
            array.control.eq(delay(m, walker.control, wait)),
            array.slot.eq(getattr(self._finisher, f"slot{number}")),
            getattr(self._finisher, f"sums{number}").eq(array.sums),
        ]
        if core.tables(design):
            m.d.comb += array.weight_address.eq(
                delay(
                    m,
                    walker.weight_address[: len(array.weight_address)],
                    wait,
                    name="weight_address",
                )
            )
            m.d.comb += array.fill.eq(self._fill(core.weights))
        if core is design.vector_core:
            m.d.comb += [
                array.combine.eq(instruction.combine),
                array.inside.eq(source.inside),
                array.part.eq(delay(m, walker.taps[0].part, wait * core.picks, name="part")),
            ]
        return wanted

    def _reader(self, memory: Memory, *layouts: Any) -> tuple[reader.Reader, Any]:
        """Return a tensor memory, and whether the finisher or a store has just asked to read it."""
        m, finisher = self._m, self._finisher
        part = self._add(
            memory.key, reader.Reader(self._design, self._machine.storages[memory], *layouts)
        )
        m.d.comb += part.write.eq(getattr(finisher, f"write_{memory.key}"))
        probers, wanted = [], Signal(name=f"{memory.key}_wanted")
        if store := getattr(self.storer, memory.key, None):
            probers.append(store)
            m.d.comb += wanted.eq(store.claim)
        if store and memory == Memory.VALUES and self._machine.finisher.other_time is not None:
            probers.append(finisher)
            m.d.comb += [
                store.reserved.eq(finisher.announce),
                wanted.eq(store.claim | finisher.announce),
            ]
        for prober in probers:
            m.d.comb += prober.words.eq(part.words)
            with m.If(prober.probing | (prober is probers[0])):
                m.d.comb += part.probe.eq(prober.probe)
        m.d.comb += part.probing.eq(Cat(prober.probing for prober in probers).any())
        return part, wanted
