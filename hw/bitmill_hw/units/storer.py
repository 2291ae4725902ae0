"""The outward half of a transfer engine: it reads a tensor, and packs it into beats."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, fifo, stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units import reader
from bitmill_hw.units.core import Storage
from bitmill_hw.units.pipeline import any_of, choose, delay, delay_strobe, gate, wire
from bitmill_hw.units.transfer import Format, Raster
from bitmill_hw.units.vector import VALUE_BITS

_CREDITS = 32
"""The chunks that may be on their way at once."""


class Source(NamedTuple):
    """A tensor memory, and the cycles by which a read of it must be claimed."""

    storage: Storage
    notice: int


def source_port(frame: Frame, storage: Storage) -> wiring.Signature:
    """Return the signature of a store's port.

    `claim` keeps the memory's core from its next step. It must wait while `reserved` is high.
    """
    word = frame.channels * storage.bits * storage.slots
    return wiring.Signature(
        {
            "reserved": In(1),
            "claim": Out(1),
            "probe": Out(frame.address_bits(storage.memory)),
            "probing": Out(1),
            "words": In(data.ArrayLayout(word, frame.rows)),
        }
    )


def is_paced(frame: Frame, backed: Any) -> Any:
    """Return whether chunks must go one at a time.

    A frugal design has no queue, and only its own backing store is sure to take each beat at once.
    """
    never_stalls = frame.backing is not None and frame.backing.kind == "internal"
    return frame.frugal and (backed == 0 if never_stalls else True)


def store_latency(frame: Frame, notice: int) -> int:
    """Return the cycles from deciding on a claim to its beat leaving."""
    return 1 + notice + reader.probe_latency(frame) + (1 if frame.frugal else 5)


class Storer:
    """Reads a chunk in each cycle that it has claimed, and sets `advance` when it does.

    `sink` is a stream of beats, and `last` is high with the transfer's last.
    """

    def __init__(
        self, m: Module, frame: Frame, formats: Sequence[Format], sources: dict[Memory, Source],
        ports: dict[Memory, Any], order: Any, raster: Raster, paired: Value,
    ) -> None:  # fmt: skip
        self.sink = stream.Signature(data.StructLayout({"data": frame.bus_bits, "last": 1})).create(
            path=("sink",)
        )
        storing, owed = (
            wire(m, raster.running & order.outward, name="storing"),
            Signal(range(_CREDITS + 1)),
        )
        paced = is_paced(frame, order.backed if frame.backing else 0)
        spent = owed[0] & paced if frame.frugal else owed[-1]
        claims, arrivals = [], []
        for memory, port in ports.items():
            ours = delay(m, order.memory == memory, name=f"from_{memory.key}")
            claims.append(port.claim)
            m.d.comb += port.claim.eq(storing & ours & ~port.reserved & ~spent)
            m.d.comb += port.probing.eq(delay_strobe(m, port.claim, sources[memory].notice + 1))
            slot = raster.address + (paired & raster.part[0] if memory == Memory.VALUES else 0)
            m.d.comb += port.probe.eq(slot >> (sources[memory].storage.slots - 1).bit_length())
            arrivals.append(port.probing)
        arrives = any_of(arrivals)
        self.advance = wire(m, arrives & storing, name="read")

        wait, settle = reader.probe_latency(frame), int(not frame.frugal)
        bank, address = (delay(m, x, wait) for x in (raster.bank, raster.address))
        part = delay(m, raster.part, wait + settle)
        chunks = {}
        for memory, port in ports.items():
            storage = sources[memory].storage
            size = frame.channels * storage.bits
            slots = [word.word_select(k, size) for word in port.words for k in range(storage.slots)]
            slot = choose(Cat(address[: (storage.slots - 1).bit_length()], bank), slots)
            elements = reader.elements_of(frame, storage, delay(m, slot, settle, name="slot"))
            for kind in formats:
                if kind.memory == memory.key:
                    chunks[formats.index(kind)] = delay(
                        m, _chunk(kind, elements, part), settle, name="chunk"
                    )
        late = wait + 2 * settle
        valid, flushes, last = (
            delay_strobe(m, x, late) for x in (self.advance, raster.flushes, raster.last)
        )
        returned = self._pack(
            m,
            frame,
            {
                formats[k]: (x, delay(m, order.format == k, name="chosen"))
                for k, x in chunks.items()
            },
            valid,
            flushes,
            last,
        )
        m.d.sync += owed.eq(
            owed + any_of(claims) - returned - delay_strobe(m, arrives & ~storing, name="unused")
        )
        self.busy = owed != 0

    def _pack(
        self, m: Module, frame: Frame, chunks: dict[Format, tuple[Value, Value]], valid: Value,
        flushes: Value, last: Value,
    ) -> Value:  # fmt: skip
        """Return the credits that came free."""
        sizes = {kind: len(chunk) for kind, (chunk, _) in chunks.items()}
        grain, shift = min(sizes.values()), (frame.bus_bits - 1).bit_length()
        position = Signal(shift)
        after = position + any_of(Mux(on, sizes[kind], 0) for kind, (_, on) in chunks.items())
        full = wire(m, after[shift] | flushes, name="full")
        beat = Signal(frame.bus_bits, reset_less=True)
        ended = Signal(reset_less=True)
        with m.If(valid):
            m.d.sync += [position.eq(Mux(flushes, 0, after)), ended.eq(last)]
            for start in range(0, frame.bus_bits, grain):
                ours = any_of(
                    on & (position[(len(chunk) - 1).bit_length() :] == start // len(chunk))
                    for chunk, on in chunks.values()
                )
                value = any_of(
                    gate(chunk[start % len(chunk) :][:grain], on) for chunk, on in chunks.values()
                )
                with m.If(ours | (position == 0)):
                    m.d.sync += beat[start : start + grain].eq(Mux(ours, value, 0))
        sink = self.sink
        if frame.frugal:
            m.d.sync += sink.valid.eq(valid & full | sink.valid & ~sink.ready)
            m.d.comb += sink.payload.eq(Cat(beat, ended))
        else:
            m.submodules.queue = queue = fifo.SyncFIFOBuffered(
                width=frame.bus_bits + 1, depth=_CREDITS + 1
            )
            m.d.comb += [
                queue.w_data.eq(Cat(beat, ended)),
                queue.w_en.eq(delay_strobe(m, valid & full, name="whole")),
            ]
            m.d.comb += [
                sink.payload.eq(queue.r_data),
                sink.valid.eq(queue.r_rdy),
                queue.r_en.eq(sink.ready),
            ]
        return delay_strobe(m, (valid & ~full) + (sink.valid & sink.ready), name="returned")


def _chunk(kind: Format, elements: list[Value], part: Value) -> Value:
    """Return a slot's `part`-th chunk. A 32-bit element is two, which lie in neighbouring words."""
    if kind.bits > VALUE_BITS:
        return choose(part[1:], elements)
    cut = [Cat(x[: kind.bits], *[0] * (kind.bits - len(x))) for x in elements]
    return choose(part, [Cat(cut[k : k + kind.count]) for k in range(0, len(cut), kind.count)])
