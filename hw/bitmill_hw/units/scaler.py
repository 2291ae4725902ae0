"""The parts that turn a core's sum into the model's: border constants, an offset and a shift."""

from typing import Any, ClassVar

from amaranth import Cat, Const, Mux, Value, signed
from amaranth.lib import data
from pydantic import Field

from bitmill_hw.fabric import Logic
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.memory import table_ram
from bitmill_hw.units.part import Lanes, Part, Surroundings, each
from bitmill_hw.units.pipeline import add_to, delay, register, register_or_zero
from bitmill_hw.units.vector import VALUE_BITS


class Borders(Part):
    """Adds what a core's padding leaves out of a sum.

    That depends only on the channel, and on which taps fall outside the image: the pixel's class.
    """

    title: ClassVar = "border constants"
    wants: ClassVar = {"bits": "{}-bit border constants", "classes": "{} border classes on an axis"}

    bits: int = Field(ge=1, le=36)
    classes: int = Field(ge=1, le=32)
    """Along each axis."""

    def fields(self, frame: Frame) -> dict[str, Any]:
        return {
            "bordered": 1,
            "borders": frame.address_bits(Memory.BORDERS),
            "classes": range(self.classes**2 + 1),
        }

    def tables(self, frame: Frame) -> dict[Memory, list[int]]:
        return {Memory.BORDERS: [self.bits * frame.channels]}

    def copies(self, frame: Frame) -> int:
        return frame.rows

    def latency(self, frame: Frame) -> int:
        return 1

    def logic(self, frame: Frame) -> Logic:
        address = frame.address_bits(Memory.BORDERS)
        return Logic(
            adders=frame.lanes * (self.bits + 8) + address * (frame.rows + 1),
            choices=6 * address,
            delays=frame.lanes * self.bits,
        )

    def build(self, around: Surroundings, time: int, lanes: Lanes) -> Lanes:
        m, frame, timeline = around.m, around.frame, around.timeline
        asked = time - frame.read_latency - 2
        first = timeline.pointer(
            asked, "borders", lambda _, tag: tag.slot_ends, lambda order: order.classes, pools=True
        )
        bordered, words = timeline.field(time - 1, "bordered"), []
        fill, sections = around.fills[Memory.BORDERS], self.tables(frame)[Memory.BORDERS]
        place = timeline.tag(asked).place
        for row, kind in enumerate(place.x_classes):
            address = register(m, len(first), first + place.y_class + kind, "border_address")
            word = table_ram(m, frame, f"borders{row}", Memory.BORDERS, fill, address, sections)
            words.append(register_or_zero(m, word, bordered, "borders"))

        def add(x: Value, row: int, channel: int) -> Value:
            border = words[row].word_select(channel, self.bits).as_signed()
            return register(m, x.shape(), add_to(border, x), "bordered_sum")

        return each(lanes, add)


class Scaler(Part):
    """``(the core's sum + offset) >> shift``, which may saturate to 16 bits.

    A bare sum of more than 16 bits takes two rounds, and gives its upper half in the second.
    """

    title: ClassVar = "finisher"
    wants: ClassVar = {
        "bits": "{}-bit sums in the finisher",
        "shift": "sums that shift by {} bits",
        "saturates": "sums that saturate",
        "halves": "32-bit outputs",
    }

    bits: int = Field(ge=2, le=40)
    shift: int = Field(ge=0, le=31)
    """The largest."""
    saturates: bool = False
    halves: bool = False

    def fields(self, frame: Frame) -> dict[str, Any]:
        return {
            "affines": frame.address_bits(Memory.AFFINES),
            "saturate": int(self.saturates),
            "halves": int(self.halves),
        }

    def entries(self, frame: Frame) -> dict[str, Any]:
        return {"scaler": data.StructLayout({"offset": self.bits, "shift": range(self.shift + 1)})}

    @property
    def _shifting(self) -> int:
        return 1 + (self.shift > 0)

    def latency(self, frame: Frame) -> int:
        return self._shifting + (self.saturates or self.halves)

    def logic(self, frame: Frame) -> Logic:
        options, address = self.shift.bit_length(), frame.address_bits(Memory.AFFINES)
        return Logic(
            adders=frame.lanes * self.bits + address,
            choices=frame.lanes * self.bits * 1.7 * options + 6 * address,
            gates=frame.lanes * (self.bits + 4) * (self.saturates or self.halves),
        )

    def build(self, around: Surroundings, time: int, lanes: Lanes) -> Lanes:
        m, timeline = around.m, around.timeline
        entries = around.parameters("scaler", time)
        shifts = [delay(m, entry.shift, name="shift") for entry in entries]

        def scale(x: Value, row: int, channel: int) -> Value:
            x = register(m, signed(self.bits), add_to(entries[channel].offset, x), "offset_sum")
            x = delay(m, x >> shifts[channel], self.shift > 0, name="shifted")
            return Cat(x, x[-1].replicate(max(0, VALUE_BITS - self.bits))).as_signed()

        lanes, time = each(lanes, scale), time + self._shifting
        if not (self.saturates or self.halves):
            return lanes
        saturate = timeline.field(time, "saturate").any()
        second = timeline.field(time - 1, "halves").any() & timeline.tag(time - 1).slot_ends
        second = delay(m, second, name="second_half")

        def narrow(x: Value, *_: int) -> Value:
            upper, sign = x[VALUE_BITS - 1 :], x[-1]
            limit = Cat((~sign).replicate(VALUE_BITS - 1), sign)
            beyond = saturate & upper.any() & ~upper.all() if self.saturates else Const(0)
            low = Mux(beyond, limit, x[:VALUE_BITS])
            if self.halves:
                low = Mux(second, Cat(x[VALUE_BITS:], sign.replicate(VALUE_BITS))[:VALUE_BITS], low)
            return register(m, x.shape(), Cat(low, x[VALUE_BITS:]), "scaled")

        return each(lanes, narrow)
