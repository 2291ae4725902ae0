"""The integer model: an acyclic graph of layers between two float edges."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import safetensors.numpy
from numpy.typing import NDArray
from pydantic import Field, model_validator

from bitmill.errors import BitmillError
from bitmill.model.detector import Detector
from bitmill.model.edges import Input, Output, Preprocessing
from bitmill.model.encoding import TensorType
from bitmill.model.layer import Layer
from bitmill.model.ops import Conv
from bitmill.support import files
from bitmill.support.arguments import checked
from bitmill.support.record import Record, require

FORMAT_VERSION = 2
"""Version 2 of the ``.bml`` file only adds ops and optional fields, so version 1 is read as is."""
INPUT = "input"
"""The name by which layers read the quantized input."""


class Model(Record):
    """A network in integers. One that exists has been checked whole."""

    input: Input
    layers: tuple[Layer, ...] = Field(min_length=1)
    """The layers, each after those that it reads."""
    outputs: tuple[Output, ...] = Field(min_length=1)
    preprocessing: Preprocessing | None = None
    """Without it, the model takes floats only."""
    classes: tuple[str, ...] | None = None
    detector: Detector | None = None
    """With it, the host can turn the outputs into boxes."""
    split: Literal["given", "held-out"] | None = None
    """Whether the training data had a test split, or gave up the samples that a hash chose."""
    regression: Literal[True] | None = None
    """Set if the first output is a vector of quantities, and not of class scores."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        types = self.types
        for output in self.outputs:
            stored = output.layer != INPUT and output.layer in types
            require(stored, f"no layer is named '{output.layer}'")
            output.check(types[output.layer])
        if self.detector:
            shapes = [output.source_shape for output in self.outputs]
            planes = all(len(shape) == 3 for shape in (self.input.source_shape, *shapes))
            require(planes and self.classes, "a detector needs class names and 3-D edges")
            require(self.input.source_shape == self.input.shape, "a detector takes channels first")
            require(not (self.preprocessing and self.preprocessing.crop), "a detector cannot crop")
            self.detector.check(shapes, len(self.classes or ()))
        return self

    @cached_property
    def types(self) -> dict[str, TensorType]:
        """The type of the input and of each layer, by name."""
        types = {INPUT: self.input.type}
        for layer in self.layers:
            try:
                require(layer.name not in types, "its name is taken")
                types[layer.name] = layer.stage_types(types)[-1]
            except ValueError as error:
                raise ValueError(f"layer '{layer.name}': {error}") from None
        return types

    def layer(self, name: str) -> Layer:
        for layer in self.layers:
            if layer.name == name:
                return layer
        names = ", ".join(layer.name for layer in self.layers)
        raise BitmillError(f"the model has no layer '{name}'. Its layers are: {names}.")

    def products(self, layer: Layer) -> int:
        """Return the multiplications in one sample's convolution, counting those with padding."""
        if not isinstance(layer.gather, Conv):
            return 0
        return layer.stage_types(self.types)[1].size * layer.gather.weights.terms

    def serialize(self) -> tuple[str, dict[str, NDArray[Any]]]:
        """Return the graph as JSON, and the tensors that it names."""
        tensors: dict[str, NDArray[Any]] = {}
        return self.model_dump_json(context=tensors, exclude_none=True), tensors

    @cached_property
    def digest(self) -> str:
        """SHA-256 of everything in the model, in hex."""
        graph, tensors = self.serialize()
        state = hashlib.sha256(graph.encode())
        for tensor in tensors.values():
            state.update(repr(tensor.shape).encode())
            state.update(tensor.data)
        return state.hexdigest()

    def replace(self, **fields: Any) -> Self:
        """Return a checked copy with some fields changed."""
        return type(self)(**{name: getattr(self, name) for name in Model.model_fields} | fields)

    @checked
    def save(self, path: str | Path) -> None:
        """Write a ``.bml`` file, atomically."""
        graph, tensors = self.serialize()
        # One key, because safetensors writes several in a random order.
        header = {"version": FORMAT_VERSION, "sha256": self.digest, "graph": json.loads(graph)}
        files.write(path, safetensors.numpy.save(tensors, {"bitmill": json.dumps(header)}))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)
