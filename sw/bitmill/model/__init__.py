"""The integer model: encodings, ops, ranges and the file format."""

from bitmill.model.edges import Input, Output, Preprocessing, Rounding
from bitmill.model.encoding import (
    ACCUMULATOR,
    BIPOLAR,
    TERNARY,
    WIDE,
    Encoding,
    TensorType,
    odd,
    signed,
    unsigned,
)
from bitmill.model.file import load
from bitmill.model.graph import INPUT, Model
from bitmill.model.layer import Layer, Op
from bitmill.model.moves import FILL, DepthToSpace, Flatten, Resample, Select, SpaceToDepth
from bitmill.model.ops import (
    Add,
    Affine,
    Conv,
    Lookup,
    MaxPool,
    Multiply,
    SumPool,
    Ternarize,
    Threshold,
)
from bitmill.model.weights import Weights

__all__ = [
    "ACCUMULATOR", "BIPOLAR", "FILL", "INPUT", "TERNARY", "WIDE", "Add", "Affine", "Conv",
    "DepthToSpace", "Encoding", "Flatten", "Input", "Layer", "Lookup", "MaxPool", "Model",
    "Multiply", "Op", "Output", "Preprocessing", "Resample", "Rounding", "Select", "SpaceToDepth",
    "SumPool", "TensorType", "Ternarize", "Threshold", "Weights", "load", "odd", "signed",
    "unsigned",
]  # fmt: skip
