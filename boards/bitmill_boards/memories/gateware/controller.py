"""A controller for single-data-rate SDRAM and long transfers. One row is open at a time."""

import enum
import math
from typing import Any, NamedTuple

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

CAS_LATENCY = 3
CHUNK_BITS = 4
"""A chunk lies within an aligned run of 16 words, and so within a row."""

# The slowest figures among the chips on the built-in boards, in nanoseconds.
_PRECHARGE, _ACTIVATE, _WRITE_RECOVERY, _ROW_OPEN, _REFRESH = 20, 20, 20, 45, 70
_REFRESH_INTERVAL = 7_600
_POWER_UP = 200_000
_FIRST_REFRESHES = 8
_ALL_BANKS = 1 << 10


class Command(enum.IntEnum):
    """The levels of RAS, CAS and WE."""

    MODE = 0b000
    REFRESH = 0b001
    PRECHARGE = 0b010
    ACTIVATE = 0b011
    WRITE = 0b100
    READ = 0b101
    NOTHING = 0b111


class Geometry(NamedTuple):
    word_bits: int
    column_bits: int
    data_bits: int
    bank_bits: int
    row_bits: int

    @property
    def burst(self) -> int:
        """The cycles that a word takes at the pins."""
        return self.word_bits // self.data_bits

    @property
    def address(self) -> data.StructLayout:
        """The layout of a word's address."""
        word = self.column_bits - (self.burst.bit_length() - 1)
        return data.StructLayout({"word": word, "bank": self.bank_bits, "row": self.row_bits})

    @property
    def address_bits(self) -> int:
        return int(self.address.size)

    @property
    def chunk(self) -> data.StructLayout:
        """The layout of some words, from `address` on. `last` says that they end an AXI4 burst."""
        return data.StructLayout({"address": self.address, "more": CHUNK_BITS, "last": 1})


def native_port(geometry: Geometry) -> wiring.Signature:
    """Return the signature of chunks that move without a stall: a write has all its words at hand,
    and a read has room.

    Members
    -------
    reads, writes : Out
        Once `valid`, a chunk stays until it is taken. It has been there for a cycle already.
    take : In
        `write_word` is used in this cycle. `written` follows the last of a burst.
    read_word : In
        With whether it is the last of a burst.
    """
    chunks, word = stream.Signature(geometry.chunk), geometry.word_bits
    read = stream.Signature(data.StructLayout({"data": word, "last": 1}), always_ready=True)
    return wiring.Signature(
        {
            "reads": Out(chunks), "read_word": In(read),
            "writes": Out(chunks), "write_word": Out(word), "take": In(1), "written": In(1),
        }
    )  # fmt: skip


class Controller(wiring.Component):
    """Starts the chip, refreshes it, and moves chunks. Its outputs come from registers.

    A change of direction closes the row, which also gives the data bus time to turn round.

    Parameters
    ----------
    read_latency
        The cycles from a READ in `command` to its first `read_data`.
    """

    def __init__(self, geometry: Geometry, mhz: float, read_latency: int) -> None:
        self._geometry, self._mhz, self._read_latency = geometry, mhz, read_latency
        super().__init__(
            {
                "native": In(native_port(geometry)), "starting": Out(1, init=1),
                "command": Out(3, init=Command.NOTHING.value),
                "address": Out(geometry.row_bits), "bank": Out(geometry.bank_bits),
                "write_data": Out(geometry.data_bits), "floating": Out(1, init=1),
                "read_data": In(geometry.data_bits),
            }
        )  # fmt: skip

    def _cycles(self, ns: float) -> int:
        return math.ceil(ns * self._mhz / 1000)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        geometry, native, burst = self._geometry, self.native, self._geometry.burst
        precharge, activate, refresh = map(self._cycles, (_PRECHARGE, _ACTIVATE, _REFRESH))
        recovery = max(
            1,
            self._cycles(_WRITE_RECOVERY) - 1,
            self._cycles(_ROW_OPEN) - activate - burst,
            CAS_LATENCY + 1 - precharge - activate,
        )
        # The chip is ready for the next command once all the ones have been shifted out.
        busy, refreshed = Signal(max(refresh, burst, recovery, 3) - 1), Signal()
        powered, owed = self._schedule_refreshes(m, refreshed)
        m.d.sync += [busy.eq(busy[1:]), self.command.eq(Command.NOTHING)]

        def issue(command: Command, cycles: int) -> None:
            m.d.sync += [self.command.eq(command), busy.eq((1 << cycles - 1) - 1)]

        chunk, writing, is_open = Signal(geometry.chunk, reset_less=True), Signal(), Signal()
        at, moving, ends = chunk.address, Signal(), chunk.more == 0
        read_hit, write_hit = Signal(), Signal()
        for hit, chunks, mine in (
            (read_hit, native.reads, ~writing),
            (write_hit, native.writes, writing),
        ):
            asked = chunks.payload.address
            m.d.sync += hit.eq(
                is_open & mine & (Cat(asked.bank, asked.row) == Cat(at.bank, at.row))
            )

        with m.FSM():
            with m.State("power up"), m.If(powered):
                m.next = "close"
            with m.State("choose"):
                # Each direction keeps the chip to the end of its row, and then gives way.
                write = native.writes.valid & (
                    ~native.reads.valid | Mux(writing, write_hit, ~read_hit)
                )
                with m.If(owed):
                    m.next = "recover"
                with m.Elif(native.reads.valid | native.writes.valid):
                    m.d.comb += [native.writes.ready.eq(write), native.reads.ready.eq(~write)]
                    m.d.sync += writing.eq(write)
                    m.d.sync += chunk.eq(Mux(write, native.writes.payload, native.reads.payload))
                    with m.If(Mux(write, write_hit, read_hit)):
                        m.next = "move"
                    with m.Elif(is_open):
                        m.next = "change rows"
                    with m.Else():
                        m.next = "open"
            for first, second, then in (
                ("recover", "close", "refresh"),
                ("change rows", "leave", "open"),
            ):
                with m.State(first), m.If(~busy[0]):
                    issue(Command.NOTHING, recovery)
                    m.next = second
                with m.State(second), m.If(~busy[0]):
                    issue(Command.PRECHARGE, precharge)
                    m.d.sync += [self.address.eq(_ALL_BANKS), is_open.eq(0)]
                    m.next = then
            with m.State("refresh"), m.If(~busy[0]):
                with m.If(owed):
                    issue(Command.REFRESH, max(refresh, 2))
                    m.d.comb += refreshed.eq(1)
                with m.Else():
                    with m.If(self.starting):
                        issue(Command.MODE, 3)
                        m.d.sync += self.address.eq(CAS_LATENCY << 4 | burst.bit_length() - 1)
                    m.d.sync += self.starting.eq(0)
                    m.next = "choose"
            with m.State("open"), m.If(~busy[0]):
                issue(Command.ACTIVATE, activate)
                m.d.sync += [self.address.eq(at.row), self.bank.eq(at.bank), is_open.eq(1)]
                m.next = "move"
            with m.State("move"), m.If(~busy[0]):
                issue(Command.READ, burst)
                with m.If(writing):
                    issue(Command.WRITE, burst)
                m.d.comb += moving.eq(1)
                m.d.sync += [
                    self.address.eq(at.word * burst),
                    at.word[:CHUNK_BITS].eq(at.word[:CHUNK_BITS] + 1),
                    chunk.more.eq(chunk.more - 1),
                ]
                with m.If(ends):
                    m.next = "choose"
        self._write(m, moving & writing, ends & chunk.last)
        self._read(m, moving & ~writing, ends & chunk.last)
        return m

    def _schedule_refreshes(self, m: Module, refreshed: Signal) -> tuple[Any, Any]:
        """Return whether the wait after power-up is over, and whether a refresh is owed."""
        interval = math.floor(_REFRESH_INTERVAL * self._mhz / 1000)
        timer, tick = Signal(range(interval)), Signal()
        waiting = Signal(range(64), init=math.ceil(_POWER_UP / _REFRESH_INTERVAL) + 1)
        owed, any_owed = Signal(4, init=_FIRST_REFRESHES), Signal()
        m.d.sync += [timer.eq(Mux(tick, 0, timer + 1)), tick.eq(timer == interval - 2)]
        with m.If(waiting != 0):
            m.d.sync += waiting.eq(waiting - tick)
        with m.Else():
            m.d.sync += owed.eq(owed + tick - refreshed)
        m.d.sync += any_owed.eq(owed != 0)
        return waiting == 0, any_owed

    def _write(self, m: Module, begins: Any, last: Any) -> None:
        word, burst = Signal(self._geometry.word_bits, reset_less=True), self._geometry.burst
        driving = Signal(burst)
        m.d.comb += [self.native.take.eq(begins), self.write_data.eq(word)]
        m.d.sync += [
            word.eq(Mux(begins, self.native.write_word, word[len(self.write_data) :])),
            driving.eq(Mux(begins, -1, driving[1:])),
            self.floating.eq(~(begins | driving[1:].any())),
            self.native.written.eq(begins & last),
        ]

    def _read(self, m: Module, begins: Any, last: Any) -> None:
        out, length = self.native.read_word, self._read_latency + self._geometry.burst
        coming, lasts = Signal(length), Signal(length, reset_less=True)
        m.d.sync += [
            Cat(coming, out.valid).eq(Cat(begins, coming)),
            Cat(lasts, out.payload.last).eq(Cat(last, lasts)),
            out.payload.data.eq(Cat(out.payload.data[len(self.read_data) :], self.read_data)),
        ]
