"""A core's tensor RAM, and the logic that reads a tap for every row of the array at once.

Pixel x of a line lies in bank ``x // span % rows``. With the right `span`, the rows' taps always
lie in different banks, and a rotation brings each to its row.
"""

from functools import partial
from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw.fabric import Logic, Ram, index_bits
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.core import Storage, lane_layout
from bitmill_hw.units.memory import frame_ram
from bitmill_hw.units.pipeline import below, choose, delay, gate, register, register_or_zero


def slot_address_bits(frame: Frame, storage: Storage) -> int:
    """Return the width of a slot's address, which is its word's, and below that its place in the
    word.
    """
    return frame.address_bits(storage.memory) + (storage.slots - 1).bit_length()


def write_layout(frame: Frame, storage: Storage) -> data.StructLayout:
    return data.StructLayout(
        {
            "rows": frame.rows,
            "address": slot_address_bits(frame, storage),
            "data": lane_layout(frame, storage.bits),
        }
    )


def tap_layout(frame: Frame, address_bits: int, parts: int) -> data.StructLayout:
    """Return the layout that says where a tap lies, from its window's corner.

    `part` counts the slots that its word uses.
    """
    banked = frame.rows > 1
    return data.StructLayout(
        {
            "offset": address_bits,
            "y": frame.extent_bits,
            "x": frame.extent_bits,
            "phase": frame.span_bits * banked,
            "bank": range(frame.rows),
            "part": range(parts + 1),
        }
    )


def source_layout(frame: Frame, address_bits: int, pads: bool) -> data.StructLayout:
    """Return the layout of what an instruction says of the tensor that it reads."""
    banked = frame.rows > 1
    return data.StructLayout(
        {
            "height": frame.extent_bits,
            "width": frame.extent_bits,
            "span": frame.span_bits * banked,
            "block": address_bits * banked,
            "wrap": frame.extent_bits * frame.rings,
            "ring": address_bits * frame.rings,
            "pad": 8 * pads,
        }
    )


def window_layout(frame: Frame, address_bits: int) -> data.StructLayout:
    """Return the layout that says where the rows' windows lie."""
    return data.StructLayout(
        {
            "address": address_bits,
            "phase": frame.span_bits * (frame.rows > 1),
            "y": frame.extent_bits,
            "x": data.ArrayLayout(frame.extent_bits, frame.rows),
        }
    )


def address_latency(frame: Frame) -> int:
    """Return the cycles from a tap to the cycle in which its read competes with a `probe`."""
    return 3 + frame.rings if frame.rows > 1 else 1 + 2 * frame.rings


def probe_latency(frame: Frame) -> int:
    return 1 + frame.read_latency


def read_latency(frame: Frame, storage: Storage) -> int:
    """Return the cycles from a tap to the operands."""
    cuts = len(storage.pieces) > 1 and frame.rows > 1
    return address_latency(frame) + probe_latency(frame) + cuts + 1


def rams(frame: Frame, storage: Storage) -> list[Ram]:
    part, memory = frame.channels * storage.bits, storage.memory
    ram = Ram(frame.depth(memory), part * storage.slots, part, memory.key in frame.in_luts)
    return [ram] * (frame.rows * storage.groups)


def logic(frame: Frame, storage: Storage) -> Logic:
    rows, address, extent = frame.rows, frame.address_bits(storage.memory), frame.extent_bits
    taken, banked = rows * storage.piece_bits, rows > 1
    pieces = len(storage.pieces) * (len(storage.pieces) > 1)
    return Logic(
        adders=storage.groups
        * (
            address * (1 + 2 * banked + frame.rings)
            + extent * (2 * rows + 2 + frame.rings)
            + 2 * frame.span_bits * banked
        ),
        choices=storage.groups * (taken * (pieces + rows * banked) + 2 * rows * address * banked)
        + 2 * rows * address,
        delays=storage.groups * (taken + address * 2 + 6 * rows),
    )


class Reader(wiring.Component):
    """Gives `operands` ``read_latency + late`` cycles after a window and its taps.

    A tap outside the image reads zeros, or the byte that `source` gives as its padding.

    Members
    -------
    choice : In
        With the window: the plane or piece of each word that the core takes.
    probe, probing : In
        A word's address in all banks. It displaces the read of the tap that came
        ``address_latency + late`` cycles before, and `words` has it after `probe_latency`.
    inside : Out
        With the operands: the rows whose first tap lies in the image.
    """

    def __init__(
        self, frame: Frame, storage: Storage, source: Any, window: Any, tap: Any, late: int = 0
    ) -> None:
        self._frame, self._storage, self._late = frame, storage, late
        word = frame.channels * storage.bits * storage.slots
        ports = {
            "write": In(write_layout(frame, storage)),
            "probe": In(frame.address_bits(storage.memory)),
            "probing": In(1),
            "words": Out(data.ArrayLayout(word, frame.rows)),
        }
        self._reads = source is not None
        if self._reads:
            ports |= {
                "source": In(source),
                "window": In(window),
                "taps": In(data.ArrayLayout(tap, storage.groups)),
                "choice": In(range(len(storage.pieces))),
                "operands": Out(data.ArrayLayout(storage.groups * storage.piece_bits, frame.rows)),
                "inside": Out(frame.rows),
            }
        super().__init__(ports)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        frame, storage = self._frame, self._storage
        if not self._reads:
            m.d.comb += self.words.eq(Cat(self._banks(m, 0, [self.probe] * frame.rows, self.write)))
            return m
        arrival = address_latency(frame) + self._late + probe_latency(frame)
        total = read_latency(frame, storage) + self._late
        choice = delay(m, self.choice, arrival)
        for group, tap in enumerate(self.taps):
            addresses, rotation, inside = self._locate(m, tap)
            if group == 0:
                addresses = [Mux(self.probing, self.probe, address) for address in addresses]
            words = self._banks(m, group, addresses, self.write)
            if group == 0:
                m.d.comb += self.words.eq(Cat(words))
                m.d.comb += self.inside.eq(delay(m, inside, total - 2))
            pieces = [
                delay(m, self._cut(word, choice), total - arrival - 1, name="piece")
                for word in words
            ]
            rotation = delay(m, rotation, total - 1 - address_latency(frame), name="rotation")
            inside = delay(m, inside, total - 4)
            size = storage.piece_bits // storage.slots
            used = delay(
                m, Cat(tap.part > slot for slot in range(storage.slots)), total - 2, name="used"
            )
            pad = self.source.pad.replicate(size // 8) if storage.memory == Memory.BYTES else None
            for row, operands in enumerate(self.operands):
                piece = choose(rotation, pieces[row:] + pieces[:row])
                for slot in range(storage.slots):
                    live, part = (
                        delay(m, inside[row] & used[slot], name="live"),
                        piece.word_select(slot, size),
                    )
                    if pad is None:
                        taken = register_or_zero(m, part, live, "operand")
                    else:
                        taken = delay(m, Mux(live, part, pad), name="operand")
                    m.d.comb += operands.word_select(group * storage.slots + slot, size).eq(taken)
        return m

    def _cut(self, word: Value, choice: Value) -> Value:
        word = Cat(word, Const(0, self._storage.piece_bits))
        pieces = (Cat(word[bits.start : bits.stop] for bits in x) for x in self._storage.pieces)
        return choose(choice, list(pieces))

    def _locate(self, m: Module, tap: Any) -> tuple[list[Value], Value, Value]:
        """Return each bank's address, the rotation (both after `address_latency`, the first also
        `late`), and two cycles after the tap, the rows for which it lies in the image.
        """
        frame, window, source = self._frame, self.window, self.source
        bits, rows = len(self.probe), frame.rows
        address = register(m, bits, window.address + tap.offset, "address")
        y = register(m, frame.extent_bits, window.y + tap.y, "y")
        xs = [register(m, frame.extent_bits, x + tap.x, "x") for x in window.x]
        less = partial(below, frame.fabric)
        inside = gate(Cat(less(x, source.width) for x in xs), less(y, source.height))
        inside = delay(m, inside, name="inside")
        if rows == 1 and not frame.rings:
            return [delay(m, address, self._late)], Const(0, 0), inside
        address = delay(m, address)
        if frame.rings:
            wraps = delay(m, ~less(y, source.wrap), name="wraps")
            address = register(m, bits, address - gate(source.ring, wraps), "address")
        if rows == 1:
            return [delay(m, address, self._late)], Const(0, 0), inside
        phase = delay(m, window.phase + tap.phase, name="phase")
        carry = delay(m, phase >= source.span, 1 + frame.rings, name="carry")
        first = delay(
            m, delay(m, tap.bank, 2 + frame.rings, name="bank") + carry, name="first_bank"
        )
        address = register(m, bits, address - gate(source.block, carry), "address")
        rotation = Mux(first == rows, 0, first)[: index_bits(rows)]
        address, first = delay(m, address, self._late), delay(m, first, self._late)
        # The banks before the first row's hold the next block of pixels.
        beyond = (address + source.block)[:bits]
        return [Mux(first > bank, beyond, address) for bank in range(rows)], rotation, inside

    def _banks(self, m: Module, group: int, addresses: list[Value], write: Any) -> list[Signal]:
        frame, storage = self._frame, self._storage
        part, low = frame.channels * storage.bits, (storage.slots - 1).bit_length()
        words = []
        for bank, address in enumerate(addresses):
            name = f"{storage.memory.key}{group}_{bank}"
            ram = frame_ram(m, frame, name, storage.memory, part * storage.slots, part)
            slots = Cat(write.address[:low] == slot for slot in range(storage.slots))
            m.d.comb += [
                ram.read_address.eq(delay(m, address, name=f"{name}_address")),
                ram.write_address.eq(write.address[low:]),
                ram.write_data.eq(stored_form(storage, write.data[bank]).replicate(storage.slots)),
                ram.write_enable.eq(gate(slots, write.rows[bank])),
            ]
            words.append(ram.read_data)
        return words


def stored_form(storage: Storage, elements: Any) -> Value:
    """Return a slot's bits in a word. Codes lie plane by plane, and other elements one by one."""
    if storage.memory != Memory.CODES:
        return Cat(elements)
    return Cat(element[plane] for plane in range(storage.bits) for element in elements)


def elements_of(frame: Frame, storage: Storage, slot: Value) -> list[Value]:
    """Undo `stored_form`."""
    if storage.memory == Memory.CODES:
        return [slot[channel :: frame.channels] for channel in range(frame.channels)]
    return [slot.word_select(channel, storage.bits) for channel in range(frame.channels)]
