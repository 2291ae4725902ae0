"""Bit planes regrouped into the pairs of words that the paired cell multiplies."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value, Variable
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import ALIGNMENT, Buffer, Offset, Pointer
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.codegen.shared_loops import shared_loop
from bitmill.cpu.codegen.types import I32, Type
from bitmill.cpu.kernels.layout import Bits, exponents
from bitmill.cpu.kernels.planes import Terms
from bitmill.model import TERNARY, Conv, Encoding


@dataclass(frozen=True)
class Pairing:
    """A pair holds 64 channels of one tap or, if there are few, all those of several in a row."""

    channels: int
    columns: int
    exponents: list[int]
    """The power of two that each plane of pairs is worth."""
    twins: bool
    """Whether a pair is instead both ternary planes of 32 channels, which meet one weight word."""

    @classmethod
    def of(cls, op: Conv, x: Encoding, isa: InstructionSet) -> Self:
        twins = x == TERNARY and isa.twin_cell is not None
        return cls(op.weights.shape[1], op.kernel[1], [0] if twins else exponents(x), twins)

    @property
    def words(self) -> int:
        """The number of weight words in one pair."""
        return 1 if self.twins else 2

    @property
    def taps(self) -> int:
        """The number of a window's taps in one pair."""
        return min(self.columns, max(1, self.words * (32 // self.channels)))

    @property
    def pairs(self) -> int:
        """The number of pairs that it takes to cover the channels."""
        return -(-self.channels // (32 * self.words))

    @property
    def first_columns(self) -> NDArray[np.int64]:
        """The first tap of each pair in a row of the window.

        The last pair moves back to end with the window, and has zero weights for the taps that it
        repeats. So a window's row in the margin is all zeros, and may be skipped.
        """
        return np.arange(0, self.columns, self.taps).clip(max=self.columns - self.taps)

    def split(self, words: NDArray[np.uint32]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Split weights ``[..., x, word]`` into the two halves of ``[..., column step, pair]``."""
        firsts = self.first_columns.tolist()
        halves = np.zeros((*words.shape[:-2], len(firsts), self.words * self.pairs), np.uint32)
        for column in range(self.columns):
            step = column // self.taps
            field, half = divmod(column - firsts[step], self.words)
            place = halves[..., step, half : half + words.shape[-1]]
            place |= words[..., column, :] << field * self.channels
        return halves[..., :: self.words], halves[..., self.words - 1 :: self.words]


class PairedActivations:
    """The input as ``[group][plane][pair][position](a0, a0 ^ a1)``, and each window's term."""

    def __init__(self, op: Conv, tensor: Bits, isa: InstructionSet, odd: int) -> None:
        self._op, self._tensor, self._isa = op, tensor, isa
        self._pairing = pairing = Pairing.of(op, tensor.type.encoding, isa)
        columns = [pairing.first_columns, range(pairing.columns)][: min(2, pairing.taps)]
        self.terms = Terms(op, tensor, isa, columns, odd)
        self._type = self.terms.type
        self._copies = 1 if isa.broadcasts else isa.lanes
        self.pixel_bytes = 8 * self._copies
        self.slab_bytes = self.terms.positions * self.pixel_bytes
        self._group_bytes = len(pairing.exponents) * pairing.pairs * self.slab_bytes
        self._buffer = Buffer(op.groups * self._group_bytes, private=self.terms.private)
        self._straddles = op.groups > 1 and pairing.channels % 32 > 0
        beyond = self._straddles * tensor.slab_bytes + 4 * pairing.taps * op.dilation[1]
        tensor.allow_overrun(beyond + ALIGNMENT)

    def load(self, code: Function, pointer: Pointer) -> list[Value]:
        """Load a pair's two words, each into every lane."""
        lanes = self._isa.lanes
        if self._isa.broadcasts:
            return [code.load(I32, pointer + at, settled=True).splat(lanes) for at in (0, 4)]
        return [code.load(Type(32, lanes), pointer + at, settled=True) for at in (0, 4 * lanes)]

    def at(self, group: Offset, position: Offset) -> Pointer:
        return self._buffer.at(group * self._group_bytes + position * self.pixel_bytes)

    def write(self, code: Function) -> None:
        weight = self._op.weights.encoding
        for group in code.loop(0, self._op.groups):
            for position in shared_loop(code, self.terms.positions, self._type.lanes):
                both, ones = self._pair_up(code, group, position)
                both, ones = both * (weight.step * (weight.count - 1)), ones * weight.low
                for k, term in enumerate(
                    [both + ones] if self._pairing.taps == 1 else [both, ones]
                ):
                    code.store(term, self.terms.map_at(group, k, position))

    def _pair_up(self, code: Function, group: Offset, position: Offset) -> tuple[Value, Value]:
        """Store some positions' pairs. Returns their sums of a0·a1, and of their own codes."""
        tensor, pairing, lanes = self._tensor, self._pairing, self._type.lanes
        both, ones = (Variable(code.literal(self._type, 0)) for _ in range(2))
        order = [k + half for k in range(lanes) for half in (0, lanes) for _ in range(self._copies)]
        whole, rest = divmod(pairing.channels, 32 * pairing.words)
        first_channel = code.scalar(group * pairing.channels)
        skipped = first_channel.resize(32).splat(lanes)
        for plane in code.loop(0, len(pairing.exponents), unroll=2):
            shift = code.scalar(OffsetTable(code, pairing.exponents)[plane]).resize(32).splat(lanes)
            for start, stop, channels in (
                (0, whole, 32 * pairing.words),
                (whole, pairing.pairs, rest),
            ):
                for pair in code.loop(start, stop):
                    slab = (
                        code.index(first_channel >> 5)
                        + plane * tensor.plane_slabs
                        + pair * pairing.words
                    )
                    source = tensor.start + (slab * tensor.slab_bytes + position * 4)
                    (first, second), own = self._halves(source, skipped, channels)
                    both.value += (first & second).intrinsic("ctpop") << shift
                    for word in own:
                        ones.value += word.intrinsic("ctpop") << shift
                    at = (plane * pairing.pairs + pair) * self.slab_bytes
                    pointer = self.at(group, position) + at
                    code.store(first.shuffle(order, first ^ second), pointer)
        return both.value, ones.value

    def _halves(
        self, source: Pointer, skipped: Value, channels: int
    ) -> tuple[list[Value], list[Value]]:
        """Return a pair's two words, and the words that hold its first tap alone."""
        code, pairing, slab_bytes = skipped.code, self._pairing, self._tensor.slab_bytes

        def word(slab: int, tap: int, bits: int) -> Value:
            pointer = source + slab * slab_bytes + 4 * tap * self._op.dilation[1]
            value = code.load(self._type, pointer)
            if self._straddles:
                value = code.load(self._type, pointer + slab_bytes).intrinsic(
                    "fshr", value, skipped
                )
            return value & (1 << bits) - 1

        if channels > 32:
            words = [word(0, 0, 32), word(1, 0, channels - 32)]
            return words, words
        halves, own = [code.literal(self._type, 0)] * 2, []
        for plane in range(2 if pairing.twins else 1):
            taps = [
                word(plane * self._tensor.plane_slabs, k, channels) for k in range(pairing.taps)
            ]
            own.append(taps[0])
            for k, tap in enumerate(taps):
                halves[plane + k % pairing.words] |= tap << k // pairing.words * channels
        return halves, own
