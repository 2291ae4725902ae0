"""Giving a float network quantized layers. Users call this as `bitmill.nn.quantize`."""

from bitmill.quantization.replacing import quantize

__all__ = ["quantize"]
