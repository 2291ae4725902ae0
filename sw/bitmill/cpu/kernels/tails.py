"""The last bytes of each row of a window, gathered so that they fill whole words together.

A row of a 7×7 window on three colours is 21 bytes: five words, and one byte that would cost a
sixth step. Gathered, the seven odd bytes cost two steps and not seven.
"""

from bitmill.cpu.codegen.ir import Function
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import ALIGNMENT, Buffer, Offset, Pointer
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.codegen.shared_loops import shared_loop
from bitmill.cpu.codegen.types import Type
from bitmill.cpu.kernels.layout import Pixel, Plain
from bitmill.cpu.kernels.windows import origin
from bitmill.model import Conv

_WIDEST_STRIDE = 16
_CYCLES_A_GATHER = 6


def tail_bytes(op: Conv, tensor: Plain, isa: InstructionSet) -> int:
    """Return how many bytes to take from the end of each row: none, unless that pays."""
    filters, channels, rows, columns = op.weights.shape
    stride = op.stride[1] * tensor.pixel_bytes
    tight = channels == tensor.pixel_bytes and op.dilation[1] == 1
    if isa.multiply_bytes or tensor.bits > 8 or not tight or stride > _WIDEST_STRIDE:
        return 0
    whole, rest = divmod(columns * channels, 4)
    saved = (rows - -(-rows * rest // 4)) * -(-filters // isa.lanes) * isa.byte_cycles
    pays = saved * min(isa.lanes, op.result(tensor.type).shape[2]) > rows * rest * _CYCLES_A_GATHER
    return rest if whole and pays else 0


class Tails:
    """The last bytes of a window's rows, as ``[sample][output y][word][output x]``."""

    def __init__(self, op: Conv, tensor: Plain, isa: InstructionSet, size: int) -> None:
        self._op, self._tensor = op, tensor
        _, self._height, self._width = op.result(tensor.type).shape
        self._lanes = min(isa.lanes, 1 << self._width.bit_length() - 1)
        rows, end = op.kernel[0], op.kernel[1] * tensor.pixel_bytes
        row_bytes = op.dilation[0] * tensor.pitch * tensor.pixel_bytes
        self._offsets = [y * row_bytes + k for y in range(rows) for k in range(end - size, end)]
        self.words = -(-len(self._offsets) // 4)
        self._buffer = Buffer(
            4 * tensor.samples * self._height * self.words * self._width + ALIGNMENT
        )

    def at(self, pixel: Pixel, word: Offset) -> Pointer:
        row = (pixel.sample * self._height + pixel.y) * self.words + word
        return self._buffer.at((row * self._width + pixel.x) * 4)

    def write(self, code: Function) -> None:
        tensor, lanes = self._tensor, self._lanes
        stride = self._op.stride[1] * tensor.pixel_bytes
        span = Type(8, 1 << ((lanes - 1) * stride).bit_length())
        tensor.allow_overrun(span.lanes)
        offsets = OffsetTable(code, [*self._offsets, 0, 0, 0])
        for sample in code.loop(0, tensor.samples):
            for y in shared_loop(code, self._height):
                for word in code.loop(0, self.words, unroll=3):
                    for x in code.tiles(self._width, lanes):
                        window = tensor.at(0, origin(self._op, Pixel(sample, y, x)))
                        quads = code.literal(Type(32, lanes), 0)
                        for k in range(4):
                            if isinstance(word, int) and word * 4 + k >= len(self._offsets):
                                break
                            run = code.load(span, window + offsets[word * 4 + k])
                            picked = run.shuffle([at // 4 * stride for at in range(4 * lanes)])
                            quads |= picked.view(32) & 255 << 8 * k
                        code.store(quads, self.at(Pixel(sample, y, x), word))
