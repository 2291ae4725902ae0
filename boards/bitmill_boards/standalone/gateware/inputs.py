"""From samples to the beats that the core takes."""

from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal
from amaranth.lib import fifo, memory, stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_boards.standalone.gateware.frames import ending


class Quantizer(wiring.Component):
    """Looks each sample's code up in one of `tables` tables, which take turns.

    Members
    -------
    fill : In
        After reset it takes a byte for each of a table's 256 entries, table by table.
    clear : In
        Forget the frame that is under way.
    """

    def __init__(self, tables: int, code_bits: int) -> None:
        self._tables = tables
        streams = {"fill": In(stream.Signature(8)), "i": In(ending(8)), "o": Out(ending(code_bits))}
        super().__init__(streams | {"clear": In(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        out, depth = self.o, 256 * self._tables
        m.submodules.codes = codes = memory.Memory(
            shape=len(out.payload.data), depth=depth, init=[], attrs={"no_rw_check": 1}
        )
        write, read = codes.write_port(), codes.read_port()
        filled, table = Signal(range(depth + 1)), Signal(range(self._tables))
        m.d.comb += [
            self.fill.ready.eq(filled[8:] != self._tables),
            write.addr.eq(filled),
            write.data.eq(self.fill.payload),
            write.en.eq(self.fill.valid & self.fill.ready),
            read.addr.eq(Cat(self.i.payload.data, table)),
            read.en.eq(out.ready),
            self.i.ready.eq(out.ready),
            out.payload.data.eq(read.data),
        ]
        m.d.sync += filled.eq(filled + write.en)
        with m.If(out.ready):
            m.d.sync += [out.valid.eq(self.i.valid), out.payload.last.eq(self.i.payload.last)]
            with m.If(self.i.valid):
                m.d.sync += table.eq(Mux(table == self._tables - 1, 0, table + 1))
        with m.If(self.clear):
            m.d.sync += [out.valid.eq(0), table.eq(0)]
        return m


class Packer(wiring.Component):
    """Joins the model's bytes, and later each frame's codes, into beats. A frame ends a beat.

    If it is `eager`, it takes the next code as a beat leaves, which suits a sink whose readiness
    comes from a register. Otherwise it rests for a cycle.
    """

    def __init__(self, bus_bits: int, code_bits: int, eager: bool) -> None:
        self._eager = eager
        inputs = {"octets": In(stream.Signature(8)), "codes": In(ending(code_bits))}
        super().__init__(inputs | {"o": Out(stream.Signature(bus_bits))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        octets, codes, out = self.octets, self.codes, self.o
        bits = len(codes.payload.data)
        beat = Signal.like(out.payload, reset_less=True)
        count, ended = Signal(range(len(beat) // bits + 1)), Signal()
        full, used = count[-1], count[:-1]
        room, padding = ~full | out.ready & self._eager, ended & ~full
        m.d.comb += [out.payload.eq(beat), out.valid.eq(full)]
        m.d.comb += [octets.ready.eq(room), codes.ready.eq(room & ~padding)]
        with m.If(full & out.ready):
            m.d.sync += [count.eq(0), ended.eq(0)]
        with m.If(room & octets.valid):
            m.d.sync += [beat.eq(Cat(beat[8:], octets.payload)), count.eq(used + 8 // bits)]
        with m.Elif(room & (codes.valid | padding)):
            code = Mux(padding, Const(0, bits), codes.payload.data)
            m.d.sync += [beat.eq(Cat(beat[bits:], code)), count.eq(used + 1)]
            m.d.sync += ended.eq(padding | codes.payload.last)
        return m


class Queue(wiring.Component):
    """Gathers the next frame's beats while the core works, so that it can take them at full speed.

    It holds at least `depth` of them. No handshake passes through it without a register.
    """

    def __init__(self, bus_bits: int, depth: int) -> None:
        self._depth, beats = depth, stream.Signature(bus_bits)
        super().__init__({"i": In(beats), "o": Out(beats)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bits = len(self.i.payload)
        m.submodules.ram = ram = fifo.SyncFIFOBuffered(width=bits, depth=self._depth)
        # A block RAM's output is too slow to feed the core's own logic.
        m.submodules.pair = pair = fifo.SyncFIFO(width=bits, depth=2)
        m.d.sync += self.i.ready.eq(ram.level < self._depth - 1)
        m.d.comb += [ram.w_data.eq(self.i.payload), ram.w_en.eq(self.i.valid & self.i.ready)]
        wiring.connect(m, ram.r_stream, pair.w_stream)
        wiring.connect(m, pair.r_stream, wiring.flipped(self.o))
        return m
