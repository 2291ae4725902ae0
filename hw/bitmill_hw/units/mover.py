"""A transfer engine, which moves tables and tensors beside the cores' work."""

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.backing import backing_port
from bitmill_hw.units.loader import Loader
from bitmill_hw.units.pipeline import any_of, delay, delay_strobe, kept
from bitmill_hw.units.sequencer import order_port
from bitmill_hw.units.storer import Source, Storer, source_port
from bitmill_hw.units.transfer import Format, Raster
from bitmill_hw.units.vector import VALUE_BITS


class Mover(wiring.Component):
    """Loads, stores, or does both in turn, according to the ports that it is given.

    Members
    -------
    i, o : In, Out
        The core's streams.
    reading, writing : Out
        The backing store's ports.
    last_batch : In
        Lets a store that `ends` mark its last beat.
    """

    def __init__(
        self,
        frame: Frame,
        order: data.StructLayout,
        *,
        loads: Sequence[Format] = (),
        fills: dict[Memory, data.StructLayout] | None = None,
        insert: data.StructLayout | None = None,
        stores: Sequence[Format] = (),
        sources: dict[Memory, Source] | None = None,
    ) -> None:
        self._frame, self._loads, self._stores = frame, loads, stores
        self._fills, self._sources = fills or {}, sources or {}
        ports: dict[str, Any] = {
            "order": In(order_port(order)),
            "writing": Out(backing_port(frame, Out)),
        }
        if insert:
            ports |= {
                "i": In(stream.Signature(frame.bus_bits)),
                "reading": Out(backing_port(frame, In)),
                "insert": Out(stream.Signature(insert)),
                **{f"fill_{memory.key}": Out(layout) for memory, layout in self._fills.items()},
            }
        if stores:
            ports |= {
                "o": Out(stream.Signature(data.StructLayout({"data": frame.bus_bits, "last": 1}))),
                "last_batch": In(1),
                **{x.key: Out(source_port(frame, y.storage)) for x, y in self._sources.items()},
            }
        super().__init__(ports)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        frame, order, start = self._frame, self.order.instruction, self.order.start
        moves = Signal()
        halves = [k for k, x in enumerate(self._stores) if x.bits > VALUE_BITS]
        paired = delay(
            m, order.outward & Cat(order.format == k for k in halves).any(), name="paired"
        )
        raster = Raster(m, frame, order, start, moves, paired)
        backed = order.backed if frame.backing else Const(0)
        halves_at_work: list[Loader | Storer] = []
        early, late = start, Const(0)
        if self._fills:
            halves_at_work.append(loader := self._load(m, raster, backed))
            late = loader.advance
        if self._stores:
            halves_at_work.append(storer := self._store(m, raster, backed, paired))
            early = kept(m, start | storer.advance, "early")
        m.d.comb += moves.eq(early | late)
        if frame.backing:
            writes = order.outward | (order.memory == Memory.BACKING)
            m.d.comb += [
                self.writing.start.eq(start & backed & writes),
                self.writing.beats.eq(order.beats),
            ]
            if self._fills:
                m.d.comb += [
                    self.reading.start.eq(start & backed & ~writes),
                    self.reading.beats.eq(order.beats),
                ]
            waits = self.writing.busy & backed & writes
        else:
            waits = Const(0)
        busy = start | raster.running | waits | any_of(half.busy for half in halves_at_work)
        busy = delay_strobe(m, busy, name="busy")
        m.d.comb += self.order.done.eq(delay_strobe(m, busy, name="was_busy") & ~busy)
        return m

    def _load(self, m: Module, raster: Raster, backed: Any) -> Loader:
        frame, order = self._frame, self.order.instruction
        source, stored = (
            stream.Signature(frame.bus_bits).create(path=("source",)),
            self.reading.data,
        )
        from_store = (
            delay(m, backed & (order.memory != Memory.BACKING), name="from_store")
            if frame.backing
            else backed
        )
        m.d.comb += [
            source.payload.eq(Mux(from_store, stored.payload, self.i.payload)),
            source.valid.eq(Mux(from_store, stored.valid, self.i.valid)),
            # The store offers only the beats that a load has asked it for.
            stored.ready.eq(source.ready),
            self.i.ready.eq(source.ready & ~from_store),
        ]
        fills = {memory: getattr(self, f"fill_{memory.key}") for memory in self._fills}
        forward = self.writing.data if frame.backing else None
        return Loader(
            m,
            frame,
            self._loads,
            order,
            self.order.start,
            raster,
            source,
            fills,
            self.insert,
            forward,
        )

    def _store(self, m: Module, raster: Raster, backed: Any, paired: Any) -> Storer:
        order, stored = self.order.instruction, self.writing.data
        ports = {memory: getattr(self, memory.key) for memory in self._sources}
        storer = Storer(m, self._frame, self._stores, self._sources, ports, order, raster, paired)
        sink, marked = storer.sink, Signal(reset_less=True)
        with m.If(self.order.start):
            m.d.sync += marked.eq(order.ends & self.last_batch)
        m.d.comb += [
            self.o.payload.data.eq(sink.payload.data),
            self.o.payload.last.eq(sink.payload.last & marked),
            self.o.valid.eq(sink.valid & ~backed),
            sink.ready.eq(Mux(backed, stored.ready, self.o.ready)),
        ]
        if self._frame.backing:
            with m.If(order.outward | (not self._fills)):
                m.d.comb += [
                    stored.payload.eq(sink.payload.data),
                    stored.valid.eq(sink.valid & backed),
                ]
        return storer
