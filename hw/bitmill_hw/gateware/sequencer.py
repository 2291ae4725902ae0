"""The sequencer: fetches instructions in order, and hands each to its engine."""

from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa, registers, timing
from bitmill_hw.design import Design
from bitmill_hw.gateware.memory import fill_layout, filled_ram
from bitmill_hw.gateware.pipeline import delay, delay_strobe, gate, wire
from bitmill_hw.isa import Opcode


def job_port(design: Design) -> wiring.Signature:
    """From the registers to the sequencer.

    `run` executes the program from `entry` up to `stop`, `batches` times. `obey` executes
    instructions from the input stream, up to an END. `failed` ends a run early. `position` is just
    past the header of the latest instruction to be issued.
    """
    address = range(design.program_limit + 1)
    return wiring.Signature(
        {
            "run": Out(1),
            "obey": Out(1),
            "failed": Out(1),
            "entry": Out(address),
            "stop": Out(address),
            "batches": Out(registers.BATCH_BITS),
            "busy": In(1),
            "position": In(address),
        }
    )


def order_port(design: Design, opcode: Opcode) -> wiring.Signature:
    """`instruction` is steady from the `start` pulse to the `done` pulse."""
    return wiring.Signature(
        {"instruction": Out(isa.operands(design, opcode)), "start": Out(1), "done": In(1)}
    )


def _after(cycles: int, state: str) -> str:
    return f"{state} in {cycles}" if cycles else state


def _wait_for(m: Module, cycles: int, state: str) -> None:
    """The states that `_after` names."""
    for left in range(cycles, 0, -1):
        with m.State(_after(left, state)):
            m.next = _after(left - 1, state)


class Sequencer(wiring.Component):
    """With a backing store, the program lives there, and is paged in through the LOAD engine."""

    def __init__(self, design: Design) -> None:
        self._design = design
        super().__init__(
            {
                "job": In(job_port(design)),
                "fill": In(fill_layout(design, isa.Memory.PROGRAM)),
                "i": In(stream.Signature(design.bus_bits)),
                "last_batch": Out(1),
                **{opcode.name.lower(): Out(order_port(design, opcode)) for opcode in isa.ENGINES},
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design, job = self._design, self.job
        orders = [getattr(self, opcode.name.lower()) for opcode in isa.ENGINES]
        working = Signal(len(orders))
        starts = Signal(len(orders))
        loading = working[isa.ENGINES.index(Opcode.LOAD)]
        m.d.sync += working.eq(starts | working & ~Cat(order.done for order in orders))
        m.d.sync += Cat(order.start for order in orders).eq(starts)

        obeying, first_batch, batches = Signal(), Signal(), Signal.like(job.batches)
        m.d.sync += self.last_batch.eq(obeying | (batches <= 1))

        # `counter` is the next word's place in the program, and `index` its place in the memory.
        wanted, rewind, paging, stale = Signal(), Signal(), Signal(), Signal()
        fetched = wire(m, wanted & (~obeying | self.i.valid), name="fetched")
        counter = Signal.like(job.entry, reset_less=True)
        following = wire(
            m, Mux(rewind, job.entry, Mux(wanted, counter + 1, counter)), name="following"
        )
        m.d.sync += counter.eq(following)
        present, lag = counter, timing.program_lag(design)
        at_stop = delay(m, counter == job.stop, name="at_stop")
        if design.backing:
            index = Signal(range(design.program_words + 1), reset_less=True)
            following = wire(
                m, Mux(paging, 0, Mux(wanted, index + 1, index)), name="following_index"
            )
            last_header = design.program_words - isa.instruction_words(design, Opcode.COMPUTE)
            m.d.sync += index.eq(following)
            present = index
            m.d.sync += stale.eq(~paging & (stale | rewind | (index > last_header)))
        memory, address = isa.Memory.PROGRAM, present if lag else following
        stored = filled_ram(m, design, "program", memory, self.fill, address, registered=bool(lag))
        word = Signal(design.bus_bits, reset_less=True)
        m.d.sync += word.eq(Mux(obeying, delay(m, self.i.payload, lag), stored))
        m.d.comb += self.i.ready.eq(wanted & obeying)

        header, engine = Signal(isa.HEADER), Signal(len(orders))
        beats = [isa.instruction_words(design, opcode) - 1 for opcode in isa.ENGINES]
        beat = Signal(max(beats))
        held = [Signal.like(order.instruction, reset_less=True) for order in orders]
        for order, operands, chosen in zip(orders, held, engine, strict=True):
            m.d.comb += order.instruction.eq(operands)
            register = operands.as_value()
            arrived = delay_strobe(m, gate(beat, fetched & chosen), 1 + lag)
            for number, start in enumerate(range(0, len(register), design.bus_bits)):
                with m.If(arrived[number]):
                    m.d.sync += register[start : start + design.bus_bits].eq(word)
        last_operand = (engine & Cat(beat[count - 1] for count in beats)).any()

        with m.FSM():
            with m.State("idle"):
                m.d.sync += [obeying.eq(job.obey), batches.eq(job.batches), first_batch.eq(1)]
                m.d.comb += rewind.eq(1)
                with m.If(job.run | job.obey):
                    m.d.sync += job.busy.eq(1)
                    m.next = "next"
            with m.State("next"):
                with m.If(obeying):
                    # A LOAD's data comes down the same stream, and must pass first.
                    with m.If(~loading):
                        m.next = "header"
                with m.Elif(job.failed | at_stop & self.last_batch):
                    m.next = "finish"
                with m.Elif(at_stop):
                    m.next = "repeat"
                with m.Elif(stale):
                    m.next = "page"
                with m.Else():
                    m.next = "header"
            with m.State("repeat"):
                m.d.comb += rewind.eq(1)
                m.d.sync += [batches.eq(batches - 1), first_batch.eq(0)]
                m.next = "rewound"
            with m.State("rewound"):
                m.next = "next"
            with m.State("page"):
                if design.backing:
                    with m.If(~loading):
                        self._load_page(m, held[isa.ENGINES.index(Opcode.LOAD)], counter)
                        m.d.comb += starts.eq(1 << isa.ENGINES.index(Opcode.LOAD))
                        m.next = "paging"
            with m.State("paging"):
                m.d.comb += paging.eq(1)
                with m.If(~loading):
                    m.next = "next"
            with m.State("header"):
                m.d.comb += wanted.eq(1)
                with m.If(fetched):
                    m.next = _after(lag, "decode")
            _wait_for(m, lag, "decode")
            with m.State("decode"):
                opcode = isa.HEADER(word[: isa.HEADER.size]).opcode
                m.d.sync += [header.eq(word), engine.eq(Cat(opcode == op for op in isa.ENGINES))]
                m.next = "wait"
            with m.State("wait"):
                with m.If(engine == 0):
                    m.next = "finish"
                with m.Elif((working & (engine | header.wait)) == 0):
                    m.d.sync += [beat.eq(1), job.position.eq(counter)]
                    m.next = "operands"
            with m.State("operands"):
                m.d.comb += wanted.eq(1)
                with m.If(fetched):
                    m.d.sync += beat.eq(Mux(last_operand, 0, beat << 1))
                    with m.If(last_operand):
                        m.next = _after(lag, "issue")
            _wait_for(m, lag, "issue")
            with m.State("issue"):
                skipped = (header.when == isa.When.FIRST) & ~first_batch
                skipped |= (header.when == isa.When.NOT_LAST) & self.last_batch
                m.d.comb += starts.eq(gate(engine, ~skipped))
                m.next = "next"
            with m.State("finish"):
                with m.If(working == 0):
                    m.d.sync += job.busy.eq(0)
                    m.next = "idle"
        return m

    def _load_page(self, m: Module, load: Any, counter: Signal) -> None:
        last = Const(self._design.program_words - 1)
        m.d.sync += [
            load.memory.eq(isa.Memory.PROGRAM),
            load.address.eq(0),
            load.last_word.eq(last),
            load.backed.eq(1),
            load.beats.first.eq(counter),
            load.beats.last.eq(counter + last),
        ]
