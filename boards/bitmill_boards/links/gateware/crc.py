"""The CRC-32 of Ethernet and zlib."""

from typing import Any

from amaranth import Const, Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bitmill_boards.links.packets import CRC_RESIDUE

_POLYNOMIAL = 0xEDB88320


class Crc(wiring.Component):
    """Takes a beat in each cycle in which `enable` is high, least significant bit first.

    It works on whole words, which simulates many times faster than `amaranth.lib.crc`'s bits.

    Members
    -------
    clear : In
        Start again from `seed`, as `zlib.crc32` takes it.
    emit : In
        Instead of taking `data`, move on to the next beat of the `trailer`.
    trailer : Out
        The first beat of the checksum to send.
    intact : Out
        The beats so far end in their own checksum.
    """

    def __init__(self, bits: int, seed: int = 0) -> None:
        self._seed = seed
        controls = dict.fromkeys(("enable", "clear", "emit"), In(1))
        super().__init__({"data": In(bits), **controls, "trailer": Out(bits), "intact": Out(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bits = len(self.data)
        state, feedback = Signal(32, init=self._seed ^ 0xFFFFFFFF, reset_less=True), Signal(bits)
        terms = [Mux(feedback[k], Const(_shifted(1 << k, bits), 32), 0) for k in range(bits)]
        m.d.comb += [
            feedback.eq(Mux(self.emit, 0, state[:bits] ^ self.data)),
            self.trailer.eq(~state),
            self.intact.eq(state == CRC_RESIDUE ^ 0xFFFFFFFF),
        ]
        with m.If(self.clear):
            m.d.sync += state.eq(state.init)
        with m.Elif(self.enable):
            m.d.sync += state.eq(_parity([*terms, state >> bits]))
        return m


def _shifted(state: int, bits: int) -> int:
    for _ in range(bits):
        state = state >> 1 ^ (_POLYNOMIAL if state & 1 else 0)
    return state


def _parity(terms: list[Value]) -> Value:
    half = len(terms) // 2
    return _parity(terms[:half]) ^ _parity(terms[half:]) if half else terms[0]
