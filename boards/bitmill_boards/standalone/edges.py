"""A model's float edges as the integer tables that hardware can apply."""

import math
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from bitmill.batches import Layout, pixel_values
from bitmill.errors import BitmillError
from bitmill.model import INPUT, Conv, Layer, Model, Output, Weights
from bitmill.prediction import class_count
from bitmill.support.record import Record
from bitmill_boards.standalone.gateware.outputs import score_digits
from bitmill_hw.compiler.lowering import flat_input
from bitmill_hw.compiler.packing import signed_bits
from bitmill_hw.integer_edges import PixelCodes, stream_order


class Format(Record):
    """What goes into a stand-alone design and what comes out. Other weights leave it the same."""

    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    """A frame's height, width and channels."""
    tables: PositiveInt
    """The quantizer's, which a frame's samples take in turn."""
    code_bits: PositiveInt
    outputs: tuple[tuple[PositiveInt, PositiveInt], ...]
    """For each distinct output, its values, and the bits of one as the core sends it."""
    value_bits: PositiveInt
    """Enough for any of them."""
    classes: NonNegativeInt
    """How many of the first values are ranked."""

    @property
    def samples(self) -> int:
        return math.prod(self.shape)

    @property
    def values(self) -> int:
        return sum(count for count, _ in self.outputs)

    def takes(self, other: Self) -> bool:
        """Return whether a design with this format can hold a model that has the other."""
        roomy = other.value_bits <= self.value_bits and other.tables <= self.tables
        spare = {"value_bits", "tables"}
        return roomy and self.model_dump(exclude=spare) == other.model_dump(exclude=spare)


class Edges:
    """A model as seen from a raster of uint8 samples."""

    def __init__(self, model: Model) -> None:
        if model.preprocessing is None:
            raise BitmillError(
                "a stand-alone design takes uint8 samples, and the model does not say how those "
                "become its input. Run `bitmill import` with the --pixel-scale, --mean and --std "
                "that it was trained with, or pass preprocessing= to bitmill.convert."
            )
        self.model, self._layout = model, Layout.of(model.input)
        self.layers = list(dict.fromkeys(output.layer for output in model.outputs))
        """Those whose values make an answer, in order."""

    @cached_property
    def core_model(self) -> Model:
        """One with the same integers, which a core takes in raster order, a sample at a time."""
        model, order = self.model, stream_order(self.model)
        layers = model.layers
        if not np.array_equal(order, np.arange(len(order))):
            if not flat_input(model):
                raise BitmillError(
                    f"the model reshapes its input from {model.input.source_shape} to "
                    f"{model.input.shape}, so it cannot take pixels in raster order. Move the "
                    "reshaping out of the network."
                )
            layers = tuple(_reordered(x, order) if x.source == INPUT else x for x in layers)
        # The compiler makes batches only for a model with one output. A repeated one is sent once.
        return model.replace(layers=layers, outputs=(*model.outputs, model.outputs[0]))

    @cached_property
    def codes(self) -> NDArray[np.uint8]:
        """The codes as ``[table, sample]``: a table for each colour if that will do, or else for
        each place.
        """
        pixels, colours = PixelCodes.of(self.model), self._layout.shape[2]
        on_stream = np.argsort(stream_order(self.model))
        tables = pixels.codes.astype(np.uint8)[pixels.tables[on_stream % len(pixels.tables)]]
        alike = (tables.reshape(-1, colours, 256) == tables[:colours]).all()
        return tables[:colours] if alike else tables

    @cached_property
    def format(self) -> Format:
        model = self.model
        kinds = [model.types[layer] for layer in self.layers]
        widths = [signed_bits(kind.low, kind.high) for kind in kinds]
        in_order = model.outputs[0].channels_last or kinds[0].channels in (1, kinds[0].size)
        return Format(
            shape=self._layout.shape,
            tables=len(self.codes),
            code_bits=1 << (model.input.encoding.bits - 1).bit_length(),
            outputs=tuple(
                (x.size, 16 if y <= 16 else 32) for x, y in zip(kinds, widths, strict=True)
            ),
            value_bits=max(widths),
            classes=(class_count(model) or 0) if in_order and not model.detector else 0,
        )

    @property
    def weight_bytes(self) -> int:
        """A first guess at the size of the model's image."""
        convolutions = (x.gather for x in self.model.layers if isinstance(x.gather, Conv))
        return sum(x.weights.planes.size for x in convolutions)

    def tables(self, held: Format, digit_bits: int) -> bytes:
        """Return what fills the quantizer and then the ranker of a design that has this format."""
        codes = np.tile(self.codes, (held.tables // len(self.codes), 1))
        return codes.tobytes() + factors(self.model.outputs[0], held, digit_bits)

    def pixels(self, batch: NDArray[np.float32]) -> NDArray[np.uint8]:
        """Return the NHWC pixels of which the model's preprocessing makes this batch."""
        height, width, colours = self._layout.shape
        if self._layout.channels_first:
            batch = np.moveaxis(batch.reshape(-1, colours, height, width), 1, -1)
        batch = batch.reshape(-1, height, width, colours)
        pixels = np.empty(batch.shape, np.uint8)
        for colour, values in enumerate(pixel_values(self.model).T):
            middles = (values[1:] + values[:-1]) / 2
            pixels[..., colour] = np.searchsorted(middles, batch[..., colour])
            error = np.abs(values[pixels[..., colour]] - batch[..., colour]).max()
            if error > 0.01 * (values[1] - values[0]):
                raise BitmillError(
                    "a stand-alone design takes uint8 samples, and these floats are not what the "
                    "model makes of any. Give images, or a uint8 array."
                )
        return pixels


def _reordered(layer: Layer, order: NDArray[np.int64]) -> Layer:
    """Return a dense layer that finds at place ``order[k]`` what it used to find at place k."""
    assert isinstance(layer.gather, Conv)
    weights = layer.gather.weights
    rows = np.moveaxis(weights.values(), 1, -1)
    rows = rows.reshape(len(rows), -1)[:, np.argsort(order)].reshape(rows.shape)
    moved = Weights.pack(np.moveaxis(rows, -1, 1), weights.encoding)
    return Layer(**dict(layer) | {"gather": Conv(**dict(layer.gather) | {"weights": moved})})


def factors(output: Output, held: Format, digit_bits: int) -> bytes:
    """Return each class's scale and bias in the finest fixed point in which no score
    can overflow.
    """
    if not held.classes:
        return b""
    scale, bias = (np.resize(x, held.classes).astype(float) for x in (output.scale, output.bias))
    bits = digit_bits * score_digits(held.value_bits, digit_bits)
    reach = (np.abs(scale) * 2.0 ** (held.value_bits - 1) + np.abs(bias)).max()
    # The margin is for the rounding of the scales.
    unit = 2.0 ** (bits - 1 - math.frexp(1.001 * reach)[1])
    shifts, mask = range(0, bits, digit_bits), (1 << digit_bits) - 1
    pairs = (
        (round(x * unit), round(y * unit) + (1 << bits - 1))
        for x, y in zip(scale.tolist(), bias.tolist(), strict=True)
    )
    return bytes(x >> k & mask | (y >> k & mask) << digit_bits for x, y in pairs for k in shifts)
