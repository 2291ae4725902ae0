"""Lane packing: a first layer's few channels, gathered from many taps into each word."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw.design import Design, index_bits
from bitmill_hw.gateware.pipeline import any_of, delay, gate


class WindowPacker(wiring.Component):
    """Shifts a window in a pixel at a time, and holds the previous one to be read by bit planes.

    The newest pixel has the lowest lanes of word 0.

    Members
    -------
    pixel : In
        A word of the packed input, and which pixel of it to take. One that `ends` a window
        replaces the held one.
    padding : In
        Stands in for a pixel that is `outside`.
    lanes : Out
        A plane of a word of the held window, a cycle after they are named. Zero unless `active`.
    """

    def __init__(self, design: Design) -> None:
        assert design.packer is not None
        self._packer = packer = design.packer
        array = design.array
        pixel = {
            "valid": 1,
            "outside": array.rows,
            "ends": 1,
            "index": design.pixel_shift,
            "word": data.ArrayLayout(array.word_lanes, array.rows),
        }
        super().__init__(
            {
                "pixel": In(data.StructLayout(pixel)),
                "padding": In(packer.pixel_bits),
                "active": In(1),
                "word": In((packer.words - 1).bit_length()),
                "plane": In(index_bits(packer.bits)),
                "lanes": Out(data.ArrayLayout(array.lanes, array.rows)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        packer, pixel = self._packer, self.pixel
        lanes = packer.taps * packer.channels
        chosen = {
            (word, plane): delay(m, self.active & (self.word == word) & (self.plane == plane))
            for word in range(packer.words)
            for plane in range(packer.bits)
        }
        for source, outside, output in zip(pixel.word, pixel.outside, self.lanes, strict=True):
            value = Mux(outside, self.padding, source.word_select(pixel.index, len(self.padding)))
            planes = []
            for plane in range(packer.bits):
                held = Signal(packer.words * lanes, reset_less=True, name="held")
                arriving = Signal(len(held) - packer.channels, reset_less=True, name="arriving")
                window = Cat(value[plane :: packer.bits], arriving)
                with m.If(pixel.valid):
                    m.d.sync += arriving.eq(window)
                with m.If(pixel.ends):
                    m.d.sync += held.eq(window)
                planes.append(held)
            m.d.comb += output.eq(
                any_of(
                    gate(planes[plane].word_select(word, lanes), flag)
                    for (word, plane), flag in chosen.items()
                )
            )
        return m
