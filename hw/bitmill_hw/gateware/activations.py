"""The activation memory, shared by the array and the transfers."""

from typing import Any

from amaranth import Module, Mux
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa
from bitmill_hw.design import Design, ceil_div
from bitmill_hw.gateware.memory import design_ram
from bitmill_hw.gateware.pipeline import delay, delay_strobe, gate


def read_port(design: Design) -> wiring.Signature:
    """`data` comes ``timing.READ`` cycles after a request. The two readers take turns."""
    return wiring.Signature(
        {
            "valid": Out(1),
            "address": Out(isa.address_bits(design, isa.Memory.ACTIVATIONS)),
            "data": In(design.word_bits),
        }
    )


def write_port(design: Design) -> wiring.Signature:
    """`slices` says which tiles of each row's word to write."""
    return wiring.Signature(
        {
            "valid": Out(1),
            "ready": In(1),
            "address": Out(isa.address_bits(design, isa.Memory.ACTIVATIONS)),
            "slices": Out(design.array.slices),
            "data": Out(design.word_bits),
        }
    )


class Activations(wiring.Component):
    """One word holds one bit plane of up to `lanes` channels, for every row."""

    def __init__(self, design: Design) -> None:
        self._design = design
        super().__init__(
            {
                "reads": In(read_port(design)).array(2),
                "writes": In(write_port(design)).array(2),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design = self._design
        columns = design.array.columns
        tiles = ceil_div(design.word_bits, columns)
        ram = design_ram(
            m, design, "words", isa.Memory.ACTIVATIONS, tiles, columns, registered=True
        )

        first, second = self.reads
        data = ram.read_data[: design.word_bits]
        m.d.comb += [
            ram.read_address.eq(delay(m, Mux(first.valid, first.address, second.address))),
            first.data.eq(data),
            second.data.eq(data),
        ]
        first, second = self.writes
        slices = Mux(first.valid, first.slices, gate(second.slices, second.valid))
        m.d.comb += [
            ram.write_address.eq(delay(m, Mux(first.valid, first.address, second.address))),
            ram.write_data.eq(delay(m, Mux(first.valid, first.data, second.data))),
            ram.write_enable.eq(delay_strobe(m, slices).replicate(ceil_div(tiles, len(slices)))),
            first.ready.eq(1),
            second.ready.eq(~first.valid),
        ]
        return m
