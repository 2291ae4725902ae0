"""Readers of a stored model. From reset, each gives the model's bytes in order, without end."""

import math
from typing import Any

import numpy as np
from amaranth import Cat, Const, Module, Mux, Signal
from amaranth.lib import memory, stream, wiring
from amaranth.lib.wiring import In, Out

SPI = wiring.Signature({"cs_n": Out(1, init=1), "clk": Out(1), "copi": Out(1), "cipo": In(1)})

_RELEASE_POWER_DOWN, _READ = 0xAB, 0x03
_FASTEST_SPI_MHZ = 25
"""Half of what a plain read allows, which leaves time for the way through a configuration pin."""
_WAKE_MICROSECONDS = 40
"""Winbond's parts need 3, and Micron's 30."""


class FlashReader(wiring.Component):
    """Wakes an SPI flash, which an iCE40 leaves in deep power-down, and reads from `address`.

    The clock runs before the first command, as a Xilinx part swallows its first three pulses.
    """

    def __init__(self, address: int, clock_mhz: float) -> None:
        self._address = address
        self._half_period = math.ceil(clock_mhz / (2 * _FASTEST_SPI_MHZ))
        wake_bits = math.ceil(_WAKE_MICROSECONDS * clock_mhz / (2 * self._half_period))
        self._step_bits = (wake_bits + 64).bit_length()
        super().__init__({"flash": Out(SPI), "o": Out(stream.Signature(8))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        pins, out = self.flash, self.o
        timer = Signal(range(self._half_period))
        m.d.sync += timer.eq(Mux(timer == 0, self._half_period - 1, timer - 1))
        with m.If(out.ready):
            m.d.sync += out.valid.eq(0)

        # Each step is one bit. The first command is the second byte, and the read is the last four.
        step, asked, reading = Signal(self._step_bits), Signal(), Signal()
        waking, asking = step[3:] == 1, step[5:].all()
        wake, read = Const(_RELEASE_POWER_DOWN, 8), Const(_READ << 24 | self._address, 32)
        bit = Mux(step[-1], read.bit_select(~step[:5], 1), wake.bit_select(~step[:3], 1))
        with m.If((timer == 0) & ~pins.clk):
            m.d.sync += pins.clk.eq(~out.valid | out.ready)
        with m.Elif(timer == 0):
            # Sampling as the clock falls gives the flash's last bit a whole period to arrive.
            m.d.sync += [
                pins.clk.eq(0),
                pins.cs_n.eq(~(waking | asking | asked)),
                pins.copi.eq(bit),
                step.eq(step + 1),
                asked.eq(asked | step.all()),
                reading.eq(asked),
                out.payload.eq(Cat(pins.cipo, out.payload)),
                out.valid.eq(reading & (step[:3] == 0)),
            ]
        return m


class RomReader(wiring.Component):
    """Reads `contents` from a memory that the bitstream fills."""

    def __init__(self, contents: bytes) -> None:
        self._words = np.frombuffer(contents + bytes(-len(contents) % 4), "<u4").tolist()
        super().__init__({"o": Out(stream.Signature(8))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.rom = rom = memory.Memory(shape=32, depth=len(self._words), init=self._words)
        port, out = rom.read_port(), self.o
        place = Signal(len(port.addr) + 2)
        word, settled = Signal(32, reset_less=True), Signal(2)
        m.d.comb += port.addr.eq(place[2:])
        m.d.sync += [word.eq(port.data), out.payload.eq(word.word_select(place[:2], 8))]
        m.d.sync += Cat(settled, out.valid).eq(Cat(1, settled))
        with m.If(out.valid & out.ready):
            m.d.sync += [place.eq(place + 1), settled.eq(0), out.valid.eq(0)]
        return m
