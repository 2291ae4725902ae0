"""Which layers share a loop, which kernel each convolution takes, and where each tensor lies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.kernels import choice
from bitmill.cpu.kernels.layout import NO_MARGINS, WORD_CHANNELS, Bits, Layout, Plain, Shorts
from bitmill.cpu.rewrites import picks_channels
from bitmill.model import INPUT, Conv, Flatten, Layer, Select, TensorType, Ternarize
from bitmill.model.ops import Padding

_Kind = type[Layout]


@dataclass
class _Tensor:
    type: TensorType
    kernel: int
    """The number of the layer in whose loop it is computed, or completed."""
    margins: dict[_Kind, Padding] = field(default_factory=dict)
    """The layouts that its readers want."""
    read_by_element: bool = False
    """Whether a reader needs its elements, in either size."""
    followers: list[Layer] = field(default_factory=list)
    slice_of: tuple[str, int] | None = None
    """The tensor in which it lies, and its first channel there."""
    part_of: list[tuple[str, int]] = field(default_factory=list)
    """The concatenations into which it is written, and its first channel in each."""
    joined: bool = False
    """Whether it is such a concatenation."""


class Storage:
    def __init__(
        self,
        source: TensorType,
        layers: Sequence[Layer],
        results: Sequence[str],
        isa: InstructionSet,
        samples: int,
    ) -> None:
        self._isa, self._samples = isa, samples
        self.types = {INPUT: source}
        self.heads: list[Layer] = []
        """The layers that have a loop of their own."""
        self.kernels: dict[str, Any] = {}
        """Each convolution's class, by its layer's name."""
        self._tensors = {INPUT: _Tensor(source, -1)}
        for layer in layers:
            self.types[layer.name] = layer.stage_types(self.types)[-1]
        self._followed = {layer.source for layer in layers if self._by_element(layer)}
        for layer in layers:
            self._tensors[layer.name] = self._addressed(layer) or self._computed(layer)
        for name in results:
            self._demand(name)
        self._layouts: dict[str, dict[_Kind, Layout]] = {}
        for name in self._tensors:
            self._layouts[name] = self._lay_out(name)

    def layout(self, name: str, kind: _Kind) -> Layout:
        return self._layouts[name][kind]

    def plain(self, name: str) -> Plain:
        layout = self._layouts[name].get(Plain) or self._layouts[name][Shorts]
        assert isinstance(layout, Plain)
        return layout

    def targets(self, name: str) -> list[Layout]:
        """Return everywhere that a tensor is stored."""
        return [*self._layouts[name].values()] + [
            layout.part(first, self.types[name])
            for whole, first in self._tensors[name].part_of
            for layout in self._layouts[whole].values()
        ]

    def followers(self, name: str) -> list[Layer]:
        """Return the layers that take a tensor's values while they are still in registers."""
        return self._tensors[name].followers

    def _demand(self, name: str, kind: _Kind | None = None, padding: Padding = NO_MARGINS) -> None:
        tensor = self._tensors[name]
        if tensor.slice_of:
            self._demand(tensor.slice_of[0], kind, padding)
        elif kind is None:
            tensor.read_by_element = True
        else:
            top, left, bottom, right = map(max, padding, tensor.margins.get(kind, NO_MARGINS))
            tensor.margins[kind] = top, left, bottom, right

    def _by_element(self, layer: Layer) -> bool:
        """Return whether each of a layer's elements needs only the same element of its source."""
        op, x = layer.gather, self.types[layer.source]
        one_pixel = x.size == x.channels
        return (
            (op is None or (isinstance(op, Flatten) and one_pixel))
            and not (layer.pool or isinstance(layer.quantize, Ternarize))
            and (layer.source != INPUT or one_pixel)
        )

    def _computed(self, layer: Layer) -> _Tensor:
        source, op = self._tensors[layer.source], layer.gather
        for name in layer.reads[1:]:
            self._demand(name)
        ready = all(self._tensors[name].kernel < source.kernel for name in layer.reads[1:])
        if self._by_element(layer) and ready:
            source.followers.append(layer)
            return _Tensor(self.types[layer.name], source.kernel)
        if isinstance(op, Conv):
            self.kernels[layer.name] = choice.choose(op, source.type, self._isa, self._samples)
            self._demand(layer.source, self.kernels[layer.name].reads, op.padding)
        else:
            self._demand(layer.source)
        self.heads.append(layer)
        return _Tensor(self.types[layer.name], len(self.heads) - 1)

    def _addressed(self, layer: Layer) -> _Tensor | None:
        """Make a slice or a concatenation of whole words of channels an address, with no loop.

        If a layer follows it element by element, that layer's loop can as well do the copying.
        """
        op, result = layer.gather, self.types[layer.name]
        if not picks_channels(layer) or layer.name in self._followed or INPUT in layer.reads:
            return None
        assert isinstance(op, Select)
        parts = [self._tensors[name] for name in layer.reads]
        sizes = [part.type.channels for part in parts]
        channels = np.arange(sum(sizes)) if op.channels is None else op.channels
        first, firsts = int(channels[0]), [0, *accumulate(sizes[:-1])]
        if (
            (np.diff(channels) != 1).any()
            or any(start % WORD_CHANNELS for start in (first, *firsts))
            or len({self._isa.block_for(size) for size in (*sizes, len(channels))}) > 1
        ):
            return None
        kernel = max(part.kernel for part in parts)
        if len(parts) == 1:
            return _Tensor(result, kernel, slice_of=(layer.source, first))
        if len(channels) < sum(sizes) or any(part.slice_of or part.joined for part in parts):
            return None
        for part, start in zip(parts, firsts, strict=True):
            part.part_of.append((layer.name, start))
        return _Tensor(result, kernel, joined=True)

    def _lay_out(self, name: str) -> dict[_Kind, Layout]:
        tensor, isa = self._tensors[name], self._isa
        if tensor.slice_of:
            whole, first = tensor.slice_of
            return {
                k: layout.part(first, tensor.type) for k, layout in self._layouts[whole].items()
            }
        if tensor.read_by_element and Shorts not in tensor.margins:
            self._demand(name, Plain)
        channels = tensor.type.channels
        # An image's few colours are packed tight, so that a word spans several taps.
        tight = name == INPUT and channels <= 4 and tensor.type.size > channels
        block = channels if tight else isa.block_for(channels)
        return {
            kind: kind(tensor.type, self._samples, margins, isa, block)
            if issubclass(kind, Plain)
            else Bits(tensor.type, self._samples, margins, isa)
            for kind, margins in tensor.margins.items()
        }
