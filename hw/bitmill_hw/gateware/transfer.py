"""LOAD and STORE: the engines that move tiles in and out, beside the array's work."""

from typing import Any

from amaranth import Array, Cat, Const, Module, Mux, Signal
from amaranth.lib import data, fifo, stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa, timing
from bitmill_hw.design import Design, ceil_div
from bitmill_hw.gateware.activations import read_port, write_port
from bitmill_hw.gateware.backing import backing_port
from bitmill_hw.gateware.memory import fill_layout
from bitmill_hw.gateware.pipeline import delay, delay_strobe, wire
from bitmill_hw.gateware.sequencer import order_port

_FILLED = tuple(memory for memory in isa.Memory if memory != isa.Memory.ACTIVATIONS)


def _address_backing(m: Module, engine: Any, design: Design) -> Any:
    """Pass an engine's order on to the backing store; returns whether it is meant for it."""
    if not design.backing:
        return Const(0)
    instruction = engine.order.instruction
    m.d.comb += [
        engine.backing.start.eq(engine.order.start & instruction.backed),
        engine.backing.beats.eq(instruction.beats),
    ]
    return instruction.backed


def _report_done(m: Module, order: Any, busy: Any) -> None:
    busy = delay_strobe(m, busy | order.start)
    m.d.comb += order.done.eq(delay_strobe(m, busy) & ~busy)


class Loader(wiring.Component):
    """Fills words of any memory from the input stream or the backing store, a beat a cycle."""

    def __init__(self, design: Design) -> None:
        self._design = design
        super().__init__(
            {
                "order": In(order_port(design, isa.Opcode.LOAD)),
                "i": In(stream.Signature(design.bus_bits)),
                "backing": Out(backing_port(design, In)),
                "write": Out(write_port(design)),
                **{memory.name.lower(): Out(fill_layout(design, memory)) for memory in _FILLED},
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design, instruction = self._design, self.order.instruction
        backed = _address_backing(m, self, design)
        loading, room = Signal(), Signal()
        taken = loading & room & Mux(backed, self.backing.data.valid, self.i.valid)
        taken = wire(m, taken, name="taken")
        payload = Mux(backed, self.backing.data.payload, self.i.payload)
        m.d.comb += self.i.ready.eq(loading & room & ~backed)
        m.d.comb += self.backing.data.ready.eq(loading & room & backed)

        beats = {memory: isa.word_beats(design, memory) for memory in isa.Memory}
        chosen = {memory: delay(m, instruction.memory == memory) for memory in isa.Memory}
        single = Cat(instruction.memory == x for x, count in beats.items() if count == 1).any()
        last_but_one = delay(m, Array(beats[x] - 2 for x in isa.Memory)[instruction.memory])
        beat, word_ends = (
            Signal(range(max(beats.values())), reset_less=True),
            Signal(reset_less=True),
        )
        address = Signal.like(instruction.address, reset_less=True)
        with m.If(self.order.start):
            m.d.sync += [loading.eq(1), address.eq(instruction.address)]
        with m.Elif(taken & word_ends):
            m.d.sync += [loading.eq(address != instruction.last_word), address.eq(address + 1)]
        with m.If(self.order.start | taken):
            with m.If(self.order.start | word_ends):
                m.d.sync += [beat.eq(0), word_ends.eq(single)]
            with m.Else():
                m.d.sync += [beat.eq(beat + 1), word_ends.eq(beat == last_but_one[: len(beat)])]

        # The newest beat is at the top, and the whole is an activation word once all have come.
        word = Signal(beats[isa.Memory.ACTIVATIONS] * design.bus_bits, reset_less=True)
        word_address, whole = Signal.like(address, reset_less=True), Signal()
        with m.If(room):
            m.d.sync += whole.eq(taken & word_ends & chosen[isa.Memory.ACTIVATIONS])
        with m.If(taken):
            m.d.sync += [word.eq(Cat(word[design.bus_bits :], payload)), word_address.eq(address)]
        taken_beat = delay(m, beat)
        for memory in _FILLED:
            fill = getattr(self, memory.name.lower())
            m.d.comb += [
                fill.address.eq(word_address),
                fill.data.eq(word[-design.bus_bits :]),
                fill.beat.eq(taken_beat),
                fill.valid.eq(delay_strobe(m, taken & chosen[memory])),
            ]

        write = self.write
        entry = Cat(word[: design.word_bits], word_address[: len(write.address)])
        m.d.comb += write.slices.eq(-1)
        if design.has_axi_master:
            # The array's writes come in bursts of a tile's planes, and cannot wait.
            depth = ceil_div(design.code_bits, beats[isa.Memory.ACTIVATIONS]) + 2
            m.submodules.queue = queue = fifo.SyncFIFO(width=len(entry), depth=depth)
            m.d.comb += [queue.w_data.eq(entry), queue.w_en.eq(whole), room.eq(queue.w_rdy)]
            m.d.comb += [write.valid.eq(queue.r_rdy), queue.r_en.eq(write.ready)]
            entry = queue.r_data
        else:
            m.d.comb += [write.valid.eq(whole), room.eq(~whole | write.ready)]
        m.d.comb += Cat(write.data, write.address).eq(entry)
        _report_done(m, self.order, loading | whole | write.valid)
        return m


class Storer(wiring.Component):
    """Sends activation words to the output stream or the backing store.

    Members
    -------
    claim : Out
        Makes the window generator skip a cycle, which frees the read port for one word.
    last_batch : In
        Lets a STORE that `ends` mark its last beat.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        super().__init__(
            {
                "order": In(order_port(design, isa.Opcode.STORE)),
                "last_batch": In(1),
                "claim": Out(1),
                "read": Out(read_port(design)),
                "backing": Out(backing_port(design, Out)),
                "o": Out(stream.Signature(data.StructLayout({"data": design.bus_bits, "last": 1}))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design, instruction = self._design, self.order.instruction
        backed = _address_backing(m, self, design)
        slots, beats = timing.store_slots(design), design.beats(design.word_bits)
        m.submodules.queue = queue = fifo.SyncFIFO(width=design.word_bits, depth=slots)

        storing, marked = Signal(), Signal(reset_less=True)
        address = Signal.like(self.read.address, reset_less=True)
        owed, beat = Signal(range(slots + 1)), Signal(range(beats))
        claims = wire(m, storing & (owed != slots), name="claims")
        with m.If(self.order.start):
            m.d.sync += [storing.eq(1), address.eq(instruction.address)]
            m.d.sync += marked.eq(instruction.ends & self.last_batch)
        with m.Elif(claims):
            m.d.sync += [storing.eq(address != instruction.last_word), address.eq(address + 1)]

        sent = queue.r_rdy & Mux(backed, self.backing.data.ready, self.o.ready)
        word_ends = beat == beats - 1
        with m.If(sent):
            m.d.sync += beat.eq(Mux(word_ends, 0, beat + 1))
        m.d.sync += [self.claim.eq(claims), owed.eq(owed + claims - queue.r_en)]
        part = queue.r_data.word_select(beat, design.bus_bits)
        with m.If(self.order.start):
            m.d.sync += self.read.address.eq(instruction.address)
        with m.Elif(self.read.valid):
            m.d.sync += self.read.address.eq(self.read.address + 1)
        m.d.comb += [
            self.read.valid.eq(delay_strobe(m, self.claim, timing.request(design))),
            queue.w_en.eq(delay_strobe(m, self.read.valid, timing.READ)),
            queue.w_data.eq(self.read.data),
            queue.r_en.eq(sent & word_ends),
            self.o.payload.data.eq(part),
            self.o.payload.last.eq(marked & ~storing & (owed == 1) & word_ends),
            self.o.valid.eq(queue.r_rdy & ~backed),
            self.backing.data.payload.eq(part),
            self.backing.data.valid.eq(queue.r_rdy & backed),
        ]
        _report_done(m, self.order, storing | (owed != 0) | self.backing.busy)
        return m
