"""Convolution by table look-ups, for processors whose byte shuffle is faster than their popcount.

Four channels of activations choose a 16-byte table: their sum of products with every pattern of
four weight bits. One shuffle looks up the patterns of a register of filters, one in each byte.

A table is chosen by two nibbles. They are two planes of one pixel or, if activations have one bit,
two pixels, each with its own half of every byte. With ``|a|`` for the ones in a nibble, a half
holds ``ceil(|a| / 2) + floor(|w| / 2) - |a & w|``. That is at most 2, so seven fit in a nibble.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer, Offset, Pointer
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.codegen.types import I32, Type
from bitmill.cpu.kernels import planes
from bitmill.cpu.kernels.convolution import Convolution, Cost
from bitmill.cpu.kernels.epilogue import blocked
from bitmill.cpu.kernels.layout import Bits, Pixel, exponents
from bitmill.cpu.kernels.sweep import Preparation
from bitmill.cpu.kernels.table_choices import TableChoices, tables
from bitmill.model import Conv, TensorType

_WEIGHT_REGISTERS = 12
_LOOK_UPS_IN_A_NIBBLE = 7
_UNITS_AT_ONCE = 32
"""The partial sums of so many units stay in the first-level cache."""
_NOTHING = 0x80
"""A pattern whose look-up gives 0."""


@dataclass(frozen=True)
class _Schedule:
    """A step holds `depth` nibbles of weights in registers, and sweeps them along a row."""

    pixels: int
    """The number of pixels in one look-up. Together they are called a unit."""
    registers: int
    run: int
    """The nibbles of a window that lie side by side."""
    runs: int
    """The number of such runs in a row of the window."""
    depth: int

    @classmethod
    def of(cls, op: Conv, x: TensorType, isa: InstructionSet) -> Self:
        filters, channels, _, columns = op.weights.shape
        needed = -(-filters // (4 * isa.lanes))
        registers = 1 if needed in (1, 3, 5) else 2
        runs = columns if op.dilation[1] > 1 else 1
        run = -(-channels // 4) * columns // runs
        pixels = 2 if x.encoding.bits == 1 else 1
        most = min(run, _WEIGHT_REGISTERS // registers, _LOOK_UPS_IN_A_NIBBLE * (3 - pixels))
        depth = min(range(1, most + 1), key=lambda depth: -(-run // depth) * (depth + 1))
        return cls(pixels, registers, run, runs, depth)

    @property
    def starts(self) -> NDArray[np.int64]:
        """Each step's first nibble. The last step moves back to end with its run."""
        return np.arange(0, self.run, self.depth).clip(max=self.run - self.depth)


class TableConvolution(Convolution):
    reads = Bits

    @staticmethod
    def cost(op: Conv, x: TensorType, isa: InstructionSet) -> Cost | None:
        filters, channels, rows, _ = op.weights.shape
        weight, width = op.weights.encoding, op.result(x).shape[2]
        largest = (op.weights.terms + 4 * rows * op.kernel[1]) * (weight.count - 1)
        fits = largest * (x.encoding.count - 1) < 1 << 16
        if not (isa.look_up and fits and op.groups == 1 and width > 1 and filters > isa.lanes):
            return None
        plan, digits = _Schedule.of(op, x, isa), -(-x.encoding.bits // 2)
        steps = digits * weight.bits * (rows * plan.runs * len(plan.starts) + 2)
        registers = -(-filters // (4 * isa.lanes * plan.registers)) * plan.registers
        units = -(-width // plan.pixels)
        cycles = steps * (plan.depth + 1) * 0.5 * registers * (units + 0.5) / width
        packing = digits * 8 * -(-channels // 32)
        return Cost((cycles + packing) / -(-filters // isa.lanes) + 1, 2 * weight.bits)

    def __init__(self, op: Conv, tensor: Bits, isa: InstructionSet) -> None:
        super().__init__(op, tensor, isa)
        self._plan = plan = _Schedule.of(op, tensor.type, isa)
        self._choices = TableChoices(op, tensor, isa)
        self.prepares_privately = self._choices.terms.private
        self._tables = Buffer.holding(tables(tensor.type.encoding))
        self._bytes, self._shorts = Type(8, 2 * self.lanes), Type(16, self.lanes)
        self.stripe, self.tile, self.unit = 2 * plan.registers, 2, tensor.type.encoding.step
        self._units = -(-self.shape[2] // plan.pixels)
        self._pixel_bytes = self.stripe * 2 * self.lanes
        self._sums = Buffer(self._units * plan.pixels * self._pixel_bytes, private=True)
        self._partials = Buffer(_UNITS_AT_ONCE * self._pixel_bytes, private=True)

        words, weight = planes.weight_words(op.weights), op.weights.encoding
        halves = words.view(np.uint8)[..., None] >> np.array([0, 4], np.uint8) & 15
        nibbles = halves.reshape(*words.shape[:4], -1)[..., : self._choices.nibbles]
        self._weights = Buffer.holding(self._pack(nibbles))
        self.constants = self.borders(planes.tap_sums(words, op.weights), tensor.type.encoding.low)
        if plan.pixels == 2:
            floors = planes.per_tap(np.bitwise_count(nibbles) >> 1, weight)
            self.constants += self.unit * weight.step * self.over_real_taps(floors, columns=False)

    def _pack(self, nibbles: NDArray[Any]) -> NDArray[np.uint8]:
        """Pack weights as ``[stripe][plane][step][nibble][filter]``, two blocks interleaved."""
        plan = self._plan
        runs = nibbles.reshape(*nibbles.shape[:2], -1, plan.run)
        steps = runs[..., plan.starts[:, None] + np.arange(plan.depth)]
        steps[..., -1, : -plan.run % plan.depth] = _NOTHING
        stripes = blocked(steps, self.stripe * self.lanes)
        return stripes.reshape(*stripes.shape[:-1], -1, 2, self.lanes).swapaxes(-1, -2)

    def preparations(self) -> list[Preparation]:
        return [("tables", self._choices.write), ("terms", self._choices.terms.write)]

    def begin(self, code: Function, stripe: Offset) -> None:
        self._clear(code, self._partials)

    def _clear(self, code: Function, buffer: Buffer) -> None:
        for at in code.loop(0, buffer.size, self._pixel_bytes):
            code.store(code.literal(Type(8, self._pixel_bytes), 0), buffer.at(at))

    def blocks(self, code: Function, stripe: Offset, row: Pixel) -> Iterator[Offset]:
        self._clear(code, self._sums)
        for first in code.loop(0, self._units, _UNITS_AT_ONCE):
            count = code.clamp(self._units - first, high=_UNITS_AT_ONCE)
            self._sum(code, stripe, row._replace(x=first * self._plan.pixels), count)
        self._first = stripe * self.stripe
        count = code.clamp(-(-self.shape[0] // self.lanes) - self._first, high=self.stripe)
        for block in code.loop(0, count):
            yield self._first + block

    def _sum(self, code: Function, stripe: Offset, pixel: Pixel, units: Offset) -> None:
        """Add up the windows of some units, from `pixel` on."""
        op, plan, choices = self.op, self._plan, self._choices
        rows = np.arange(op.kernel[0])[:, None] * op.dilation[0] * self.tensor.pitch
        runs = (rows + np.arange(plan.runs) * op.dilation[1]) * choices.pixel_bytes
        offsets = (runs[..., None] + 2 * plan.starts).ravel()
        per_row, step_bytes = len(offsets) // len(rows), plan.depth * self.stripe * self.lanes
        start, stop = (OffsetTable(code, bound * per_row)[pixel.y] for bound in self.taps[0].T)
        most = 255 // (2 * plan.depth) if plan.pixels == 2 else len(offsets)
        worth = exponents(op.weights.encoding)
        for digit in code.loop(0, choices.digits):
            window = choices.at(digit, self.position(pixel))
            for plane in code.loop(0, len(worth)):
                weights = self._weights.at(
                    (stripe * len(worth) + plane) * (len(offsets) * step_bytes)
                )
                for first in code.loop(start, stop, most):
                    for step in code.loop(first, code.clamp(first + most, high=stop)):
                        at = window + OffsetTable(code, offsets)[step]
                        self._step(code, at, weights + step * step_bytes, units)
                    exponent = digit * 2 + OffsetTable(code, worth)[plane]
                    self._drain(code, pixel.x, units, exponent)

    def _step(self, code: Function, window: Pointer, weights: Pointer, units: Offset) -> None:
        plan, isa, size = self._plan, self.isa, self._bytes.lanes
        assert isa.look_up
        patterns = [
            isa.pin(code.load(self._bytes, weights + k * size))
            for k in range(plan.depth * plan.registers)
        ]
        pitch = plan.pixels * self.op.stride[1] * self._choices.pixel_bytes
        for unit in code.loop(0, units):
            sums: list[Any] = [0] * plan.registers
            for k in range(plan.depth):
                choice = code.load(Type(16), window + unit * pitch + 2 * k).resize(32, signed=False)
                table = code.load(Type(8, 16), self._tables.at(code.index(choice)))
                for r, pattern in enumerate(patterns[k * plan.registers :][: plan.registers]):
                    sums[r] = isa.pin(isa.look_up(table, pattern) + sums[r])
            # Each lane holds two fields. The whole lanes are summed, and so are their upper
            # fields, from which `_drain` finds the lower ones.
            field = 8 // plan.pixels
            for r, total in enumerate(sums):
                for k, part in enumerate([total, total.view(16).shifted_down(field)]):
                    part = part.view(2 * field)
                    at = self._partials.at(unit * self._pixel_bytes + (2 * r + k) * size)
                    code.store(part + code.load(part.type, at), at)

    def _drain(self, code: Function, x: Offset, units: Offset, exponent: Offset) -> None:
        """Move the partial sums into each pixel's 16-bit sums."""
        size, pixels = self._bytes.lanes, self._plan.pixels
        shift = code.scalar(exponent).resize(16).splat(self.lanes)
        for unit in code.loop(0, units):
            for r in range(self._plan.registers):
                at = self._partials.at(unit * self._pixel_bytes + 2 * r * size)
                whole, upper = (code.load(self._shorts, at + k * size) for k in (0, 1))
                code.store(code.literal(Type(8, 2 * size), 0), at)
                fields = [whole - (upper << 8), upper]
                if pixels == 2:
                    # A 16-bit lane held four nibbles. `upper` shifted all of them down by one.
                    fourth = upper.shifted_down(8)
                    third = whole.shifted_down(8) - (fourth << 4) & 255
                    second = upper - (third << 4) & 255
                    fields = [whole - (second << 4) & 255, third, second, fourth]
                for k, field in enumerate(fields):
                    pixel = x + unit * pixels + k // 2
                    at = self._sums.at(pixel * self._pixel_bytes + (2 * r + k % 2) * size)
                    code.store((field << shift) + code.load(self._shorts, at), at)

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> Iterator[Value]:
        def total(pixel: Pixel) -> Value:
            at = pixel.x * self._pixel_bytes + (block - self._first) * self._bytes.lanes
            sums = code.load(self._shorts, self._sums.at(at)).resize(32, signed=False)
            sums *= self.op.weights.encoding.step
            term = code.load(I32, self._choices.terms.at(0, self.position(pixel))).splat(self.lanes)
            return term - sums if self._plan.pixels == 2 else term + sums

        return self.completed(code, block, pixels, ((total(pixel), 0) for pixel in pixels))
