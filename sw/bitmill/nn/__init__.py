"""Quantized layers for PyTorch networks, and the quantizers of each method."""

from bitmill.nn.gradient_quantizer import DoReFaGradient
from bitmill.nn.input_quantizers import (
    BiRealInput,
    DoReFaInput,
    InputQuantizer,
    SignInput,
    TernaryInput,
)
from bitmill.nn.layers import QuantConv1d, QuantConv2d, QuantLayer, QuantLinear
from bitmill.nn.lsq import LsqInput, LsqWeights
from bitmill.nn.methods import Method
from bitmill.nn.weight_quantizers import (
    BinaryWeights,
    DoReFaWeights,
    TernaryWeights,
    WeightQuantizer,
)
from bitmill.support import lazy

__all__ = [
    "BiRealInput", "BinaryWeights", "DoReFaGradient", "DoReFaInput", "DoReFaWeights",
    "InputQuantizer", "LsqInput", "LsqWeights", "Method", "QuantConv1d", "QuantConv2d",
    "QuantLayer", "QuantLinear", "SignInput", "TernaryInput", "TernaryWeights", "WeightQuantizer",
    "quantize",
]  # fmt: skip

# It tries a conversion, which builds on this package, so it lives above both.
__getattr__ = lazy.attributes(__name__, {"quantize": "bitmill.quantization"})
