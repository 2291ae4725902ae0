"""Lane packing: a first layer's few channels, gathered from many taps into each word."""

from typing import Any

from amaranth import Array, Cat, Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa
from bitmill_hw.design import Design, index_bits
from bitmill_hw.gateware.memory import Ram
from bitmill_hw.gateware.pipeline import delay, gate


class WindowPacker(wiring.Component):
    """Two window buffers, written a pixel at a time and read a bit plane at a time.

    The caller sees to it that one is written only while the other is read.

    Members
    -------
    pixel : In
        A word of the packed input, which pixel of it to take, and whether that ends a window.
    read : In
        Words count down to 0. `ends` moves on to the other buffer.
    lanes : Out
        One cycle after `read`.
    """

    def __init__(self, design: Design) -> None:
        assert design.packer is not None
        self._design, self._packer = design, design.packer
        array, words = design.array, index_bits(design.packer.words)
        pixel = {
            "valid": 1,
            "outside": 1,
            "ends": 1,
            "index": design.pixel_shift,
            "word": data.ArrayLayout(array.word_lanes, array.rows),
        }
        read = {"word": words, "plane": index_bits(design.packer.bits), "ends": 1}
        super().__init__(
            {
                "start": In(1),
                "instruction": In(isa.compute(design)),
                "pixel": In(data.StructLayout(pixel)),
                "read": In(data.StructLayout(read)),
                "lanes": Out(data.ArrayLayout(array.lanes, array.rows)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        packer, pixel = self._packer, self.pixel
        tap = Signal(packer.taps, reset_less=True)
        word = Signal((packer.words - 1).bit_length(), reset_less=True)
        writing, reading = Signal(reset_less=True), Signal(reset_less=True)

        with m.If(self.start | pixel.valid & pixel.ends):
            m.d.sync += [tap.eq(1), word.eq(self.instruction.counts.term)]
        with m.Elif(pixel.valid):
            m.d.sync += [tap.eq(tap.rotate_left(1)), word.eq(word - tap[-1])]
        m.d.sync += [
            writing.eq(~self.start & (writing ^ pixel.valid & pixel.ends)),
            reading.eq(~self.start & (reading ^ self.read.ends)),
        ]

        plane = delay(m, self.read.plane)
        used = packer.taps * packer.channels
        for row, source in enumerate(pixel.word):
            ram = Ram(m, f"windows{row}", 2 * packer.words, packer.taps, packer.pixel_bits)
            value = source.word_select(pixel.index, packer.pixel_bits)
            planes = Array(ram.read_data[bit :: packer.bits] for bit in range(packer.bits))
            m.d.comb += [
                ram.write_address.eq(Cat(writing, word)),
                ram.write_data.eq(
                    Mux(pixel.outside, self.instruction.pad_pixel, value).replicate(packer.taps)
                ),
                ram.write_enable.eq(gate(tap, pixel.valid)),
                ram.read_address.eq(Cat(reading, self.read.word)),
                self.lanes[row][:used].eq(planes[plane]),
            ]
        return m
