"""The sequencer: fetches instructions in order, and hands each to its engine."""

from enum import Enum
from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import registers
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.memory import fill_layout, table_ram
from bitmill_hw.units.pipeline import delay, delay_strobe, gate, wire

_NEARBY_PROGRAM_BITS = 2 * 16384


class Engine(Enum):
    """They work side by side, each on one instruction at a time. A frame may lack the last two."""

    END = 0
    """Not an engine: it ends a sequence that comes from the input stream."""
    COMPUTE = 1
    TRANSFER = 2
    BYTES = 3
    """The byte array's own."""
    STORE = 4
    """For outward transfers, where external memory can be read and written at once."""

    __hash__ = object.__hash__  # As for `Memory`.


class When(Enum):
    """A run of N batches goes through its program N + 1 times."""

    ALWAYS = 0
    AHEAD = 1
    """In all but the last time: this is the next batch's work, begun early."""
    BEHIND = 2
    """In all but the first time."""

    __hash__ = object.__hash__


HEADER = data.StructLayout({"engine": Engine, "when": When, "wait": len(Engine) - 1})
"""An instruction's first beat. It waits for its own engine to be idle, and for those in `wait`."""


def program_lag(frame: Frame) -> int:
    """Extra cycles to fetch from a program memory whose many blocks may lie far apart."""
    large = frame.depth(Memory.PROGRAM) * frame.bus_bits > _NEARBY_PROGRAM_BITS
    return 2 if large and not frame.frugal else 0


def job_port(frame: Frame) -> wiring.Signature:
    """Return the signature of the port from the registers to the sequencer.

    `run` executes the program from `entry` up to `stop`, for `batches` batches. `obey` executes
    instructions from the input stream, up to an END. `failed` ends a run early. `position` is just
    past the header of the latest instruction to be issued.
    """
    address = range(frame.program_limit + 1)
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


def order_port(instruction: data.StructLayout) -> wiring.Signature:
    """Return the signature of an engine's port.

    `instruction` is steady from the `start` pulse to the `done` pulse.
    """
    return wiring.Signature({"instruction": Out(instruction), "start": Out(1), "done": In(1)})


def _after(cycles: int, state: str) -> str:
    return f"{state} in {cycles}" if cycles else state


def _wait_for(m: Module, cycles: int, state: str) -> None:
    """Add the states that `_after` names."""
    for left in range(cycles, 0, -1):
        with m.State(_after(left, state)):
            m.next = _after(left - 1, state)


class Sequencer(wiring.Component):
    """With a backing store, the program lives there, and is paged in by a transfer."""

    def __init__(self, frame: Frame, engines: dict[Engine, data.StructLayout]) -> None:
        self._frame, self._engines = frame, engines
        super().__init__(
            {
                "job": In(job_port(frame)),
                "fill": In(fill_layout(frame, Memory.PROGRAM, [frame.bus_bits])),
                "i": In(stream.Signature(frame.bus_bits)),
                "last_batch": Out(1),
                **{engine.name.lower(): Out(order_port(x)) for engine, x in engines.items()},
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        frame, job = self._frame, self.job
        engines, page = list(self._engines), frame.depth(Memory.PROGRAM)
        orders = [getattr(self, engine.name.lower()) for engine in engines]
        beats = [frame.beats(layout.size) for layout in self._engines.values()]
        transfer = engines.index(Engine.TRANSFER)
        working = Signal(len(orders))
        starts = Signal(len(orders))
        loading = working[transfer]
        m.d.sync += working.eq(starts | working & ~Cat(order.done for order in orders))
        m.d.sync += Cat(order.start for order in orders).eq(starts)

        obeying = Signal()
        first_batch = Signal()
        batches = Signal.like(job.batches)
        m.d.sync += self.last_batch.eq(obeying | (batches == 0))

        # `counter` is the next word's place in the program, and `index` its place in the memory.
        wanted = Signal()
        rewind = Signal()
        paging = Signal()
        stale = Signal()
        fetched = wire(m, wanted & (~obeying | self.i.valid), name="fetched")
        counter = Signal.like(job.entry, reset_less=True)
        following = wire(
            m, Mux(rewind, job.entry, Mux(wanted, counter + 1, counter)), name="following"
        )
        m.d.sync += counter.eq(following)
        present, lag = counter, program_lag(frame)
        at_stop = delay(m, counter == job.stop, name="at_stop")
        if frame.backing:
            index = Signal(range(page + 1), reset_less=True)
            following = wire(
                m, Mux(paging, 0, Mux(wanted, index + 1, index)), name="following_index"
            )
            last_header = page - 1 - max(beats)
            m.d.sync += index.eq(following)
            present = index
            m.d.sync += stale.eq(~paging & (stale | rewind | (index > last_header)))
        address, sections = present if lag else following, [frame.bus_bits]
        stored = table_ram(
            m, frame, "program", Memory.PROGRAM, self.fill, address, sections, 0, bool(lag)
        )
        word = Signal(frame.bus_bits, reset_less=True)
        m.d.sync += word.eq(Mux(obeying, delay(m, self.i.payload, lag), stored))
        m.d.comb += self.i.ready.eq(wanted & obeying)

        header = Signal(HEADER)
        engine = Signal(len(orders))
        beat = Signal(max(beats))
        held = [Signal.like(order.instruction, reset_less=True, name="order") for order in orders]
        for order, operands, chosen in zip(orders, held, engine, strict=True):
            m.d.comb += order.instruction.eq(operands)
            register = operands.as_value()
            arrived = delay_strobe(m, gate(beat, fetched & chosen), 1 + lag)
            for number, start in enumerate(range(0, len(register), frame.bus_bits)):
                with m.If(arrived[number]):
                    m.d.sync += register[start : start + frame.bus_bits].eq(word)
        last_operand = (engine & Cat(beat[count - 1] for count in beats)).any()

        load = held[transfer]
        streams = ~load.outward & (
            ~load.backed | (load.memory == Memory.BACKING) if frame.backing else 1
        )
        awaited = Cat(header.wait[engine.value - 1] for engine in engines)

        with m.FSM():
            with m.State("idle"):
                m.d.sync += [obeying.eq(job.obey), batches.eq(job.batches), first_batch.eq(1)]
                m.d.comb += rewind.eq(1)
                with m.If(job.run | job.obey):
                    m.d.sync += job.busy.eq(1)
                    m.next = "next"
            with m.State("next"):
                with m.If(obeying):
                    # A load's data comes down the same stream, and must pass first.
                    with m.If(~(loading & streams)):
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
                if frame.backing:
                    with m.If(~loading):
                        self._load_page(m, load, counter)
                        m.d.comb += starts.eq(1 << transfer)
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
                named = HEADER(word[: HEADER.size]).engine
                m.d.sync += [header.eq(word), engine.eq(Cat(named == each for each in engines))]
                m.next = "wait"
            with m.State("wait"):
                with m.If(engine == 0):
                    m.next = "finish"
                with m.Elif((working & (engine | awaited)) == 0):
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
                skipped = (header.when == When.BEHIND) & first_batch
                skipped |= (header.when == When.AHEAD) & self.last_batch
                m.d.comb += starts.eq(gate(engine, ~skipped))
                m.next = "next"
            with m.State("finish"):
                with m.If(working == 0):
                    m.d.sync += job.busy.eq(0)
                    m.next = "idle"
        return m

    def _load_page(self, m: Module, load: Any, counter: Signal) -> None:
        last = Const(self._frame.depth(Memory.PROGRAM) - 1)
        m.d.sync += [
            load.eq(0),
            load.memory.eq(Memory.PROGRAM),
            load.counts.chunk.eq(last),
            load.backed.eq(1),
            load.beats.first.eq(counter),
            load.beats.last.eq(counter + last),
        ]
