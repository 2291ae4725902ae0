"""How tensors lie in memory: blocks of channels, each a stack of images with zeroed margins."""

import copy
from abc import ABC, abstractmethod
from typing import NamedTuple, Self

from bitmill.cpu.codegen.ir import Function, Value
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import ALIGNMENT, Buffer, Offset, Pointer
from bitmill.cpu.codegen.shared_loops import shared_loop
from bitmill.cpu.codegen.types import Type
from bitmill.model import TERNARY, Encoding, TensorType
from bitmill.model.ops import Padding

NO_MARGINS = (0, 0, 0, 0)
WORD_CHANNELS = 32


class Pixel(NamedTuple):
    sample: Offset
    y: Offset
    x: Offset


def exponents(encoding: Encoding) -> list[int]:
    """Return each bit plane's power of two in the code.

    Ternary's planes, t ≥ 0 and t > 0, are equals.
    """
    return [0, 0] if encoding == TERNARY else list(range(encoding.bits))


def planes_of(code: Value, encoding: Encoding) -> list[Value]:
    """Return one mask for each bit plane."""
    if encoding == TERNARY:
        return [code.compare("gt", level) for level in (0, 1)]
    return [(code & 1 << bit).compare("ne", 0) for bit in range(encoding.bits)]


def code_of(value: Value, encoding: Encoding) -> Value:
    return value - encoding.low >> encoding.step - 1


class Layout(ABC):
    """Says where a tensor's elements lie.

    The order is ``[plane][slab][sample][y][x]``, and a slab has `block` channels, in `pixel_bytes`
    a pixel.
    """

    def __init__(
        self, type_: TensorType, samples: int, margins: Padding, block: int, bits: int, planes: int
    ) -> None:
        self.type, self.samples, self.margins = type_, samples, margins
        self.block, self.pixel_bytes, self._planes = block, block * bits // 8, planes
        top, left, bottom, right = margins
        self.pitch = left + type_.shape[2] + right
        self.area = (top + type_.shape[1] + bottom) * self.pitch
        self.slab_bytes = samples * self.area * self.pixel_bytes
        self.plane_slabs = self.slabs
        """The number of slabs from one plane to the next."""
        self._bytes = planes * self.slabs * self.slab_bytes
        # A whole vector may be loaded from the last position.
        self.start = Buffer(self._bytes + ALIGNMENT).at()

    @property
    def slabs(self) -> int:
        return -(-self.type.channels // self.block)

    def part(self, first: int, type_: TensorType) -> Self:
        """Return the tensor that lies here from channel `first` on, which must start a slab."""
        view = copy.copy(self)
        view.type, view.start = type_, self.start + first // self.block * self.slab_bytes
        return view

    def allow_overrun(self, size: int) -> None:
        """Let a reader load, and ignore, so many bytes past the end."""
        self.start.buffer.size = max(self.start.buffer.size, self._bytes + size)

    def position(self, pixel: Pixel) -> Offset:
        row = (pixel.y + self.margins[0]) * self.pitch
        return pixel.sample * self.area + row + pixel.x + self.margins[1]

    def at(self, slab: Offset, pixel: Pixel) -> Pointer:
        return self.start + (slab * self.slab_bytes + self.position(pixel) * self.pixel_bytes)

    def clear_margins(self, code: Function) -> None:
        """Write the padding around the tensor, as other tensors have used the same memory."""
        if self.margins == NO_MARGINS:
            return
        _, height, width = self.type.shape
        before = self.margins[0] * self.pitch + self.margins[1]
        after = self.margins[2] * self.pitch + self.margins[3]
        for plane in code.loop(0, self._planes):
            for own in shared_loop(code, self.slabs * self.samples):
                image = own + plane * (self.plane_slabs * self.samples)
                self._zero(code, image * self.area, before)
                for y in code.loop(0, height - 1, unroll=8):
                    self._zero(code, self.position(Pixel(image, y, width)), self.pitch - width)
                self._zero(code, (image + 1) * self.area - after, after)

    def _zero(self, code: Function, position: Offset, count: int) -> None:
        size = count * self.pixel_bytes
        if size:
            chunk = min(ALIGNMENT, 1 << size.bit_length() - 1)
            for start in code.tiles(size, chunk):
                pointer = self.start + (position * self.pixel_bytes + start)
                code.store(code.literal(Type(8, chunk), 0), pointer)

    @abstractmethod
    def store(self, block: Offset, pixel: Pixel, values: "Values") -> None:
        """Write one block of one pixel's channels."""


class Values:
    """One block of channels, in registers."""

    def __init__(self, vector: Value) -> None:
        self._vector = vector

    @property
    def vector(self) -> Value:
        """The integers, in lanes of 16 or 32 bits."""
        return self._vector

    def planes(self, encoding: Encoding, isa: InstructionSet) -> list[Value]:
        """Return each bit plane, as an integer with a bit for each channel."""
        return [pack(mask, isa) for mask in planes_of(code_of(self.vector, encoding), encoding)]


def pack(mask: Value, isa: InstructionSet) -> Value:
    lanes = mask.type.lanes
    if isa.packs_masks:
        return mask.cast("bitcast", Type(lanes))
    powers = mask.code.constant(lanes, [1 << lane for lane in range(lanes)])
    return mask.select(powers, 0).reduce("add")


class Plain(Layout):
    """An element for each value, which is ``step * element + zero``. A slab is a block."""

    least_bits = 8

    def __init__(
        self, type_: TensorType, samples: int, margins: Padding, isa: InstructionSet, block: int
    ) -> None:
        encoding = type_.encoding
        self.bits = max(self.least_bits, encoding.bits)
        self.signed, self.step, self.zero = True, 1, 0
        if self.bits == 8:
            self.signed, self.step = not isa.unsigned_bytes, encoding.step
            self.zero = encoding.low + self.step * (encoding.count // 2 if self.signed else 0)
        super().__init__(type_, samples, margins, block, self.bits, 1)

    def decode(self, elements: Value) -> Value:
        return elements.resize(max(16, self.bits), self.signed) * self.step + self.zero

    def load(self, code: Function, block: Offset, pixel: Pixel, lanes: int) -> Value:
        return self.decode(code.load(Type(self.bits, lanes), self.at(block, pixel)))

    def encode(self, values: Value) -> Value:
        """Return the elements, in the values' own lanes."""
        return values - self.zero >> self.step - 1

    def store(self, block: Offset, pixel: Pixel, values: Values) -> None:
        elements = self.encode(values.vector).resize(self.bits)
        elements.code.store(elements, self.at(block, pixel))


class Shorts(Plain):
    """The values themselves in 16 bits, for processors that multiply those faster than bytes."""

    least_bits = 16


class Bits(Layout):
    """Bit planes of the codes. A slab is one plane's word of 32 channels."""

    def __init__(
        self, type_: TensorType, samples: int, margins: Padding, isa: InstructionSet
    ) -> None:
        self._isa = isa
        self.exponents = exponents(type_.encoding)
        super().__init__(type_, samples, margins, WORD_CHANNELS, 1, len(self.exponents))

    def store(self, block: Offset, pixel: Pixel, values: Values) -> None:
        for plane, bits in enumerate(values.planes(self.type.encoding, self._isa)):
            code, size = bits.code, bits.type.bits // 8
            pointer = self.at(block + plane * self.plane_slabs, pixel)
            if size < 4:
                first = code.scalar(block) * size
                pointer = self.at(code.index(first >> 2) + plane * self.plane_slabs, pixel)
                pointer += code.index(first & 3)
            code.store(bits, pointer)
