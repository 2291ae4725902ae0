"""The integer model: encodings, ops, ranges and the file format."""

from bitmill.model.edges import Input, Output, Preprocessing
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
from bitmill.model.ops import Add, Affine, Conv, Flatten, MaxPool, SumPool, Ternarize, Threshold
from bitmill.model.weights import Weights

__all__ = [
    "ACCUMULATOR", "BIPOLAR", "INPUT", "TERNARY", "WIDE", "Add", "Affine", "Conv", "Encoding",
    "Flatten", "Input", "Layer", "MaxPool", "Model", "Op", "Output", "Preprocessing", "SumPool",
    "TensorType", "Ternarize", "Threshold", "Weights", "load", "odd", "signed", "unsigned",
]  # fmt: skip
