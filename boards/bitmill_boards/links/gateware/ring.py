"""A circular buffer whose owner keeps the pointers."""

from typing import Any

from amaranth import Module, Signal
from amaranth.lib import memory, stream, wiring
from amaranth.lib.wiring import In, Out


class Ring(wiring.Component):
    """Streams out the beats from `tail` up to `stop`. Pointers count to twice the depth.

    Members
    -------
    write : In
        Store `data` at `head`.
    seek : In
        Move `tail` to `target`. Only while it is `drained`.
    tail : Out
        The next beat to fetch. The two before it may still be on their way to `o`.
    drained : Out
        No beat is on its way.
    """

    def __init__(self, bits: int, depth: int) -> None:
        self._depth = depth
        pointer = range(2 * depth)
        super().__init__(
            {
                "write": In(1), "data": In(bits), "head": In(pointer),
                "seek": In(1), "target": In(pointer), "stop": In(pointer),
                "tail": Out(pointer), "drained": Out(1), "o": Out(stream.Signature(bits)),
            }
        )  # fmt: skip

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.ram = ram = memory.Memory(
            shape=len(self.data), depth=self._depth, init=[], attrs={"no_rw_check": 1}
        )
        writer, reader = ram.write_port(), ram.read_port()
        fetched, pending = Signal(), self.tail != self.stop
        m.d.comb += [
            writer.en.eq(self.write),
            writer.addr.eq(self.head),
            writer.data.eq(self.data),
            reader.en.eq(~self.o.valid | self.o.ready),
            reader.addr.eq(self.tail),
            self.drained.eq(~fetched & ~self.o.valid),
        ]
        # A block RAM's output is slow, so it goes straight into a register.
        with m.If(reader.en):
            m.d.sync += [fetched.eq(pending), self.o.valid.eq(fetched)]
            m.d.sync += self.o.payload.eq(reader.data)
            with m.If(pending):
                m.d.sync += self.tail.eq(self.tail + 1)
        with m.If(self.seek):
            m.d.sync += self.tail.eq(self.target)
        return m
