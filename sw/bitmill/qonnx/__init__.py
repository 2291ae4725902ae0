"""QONNX files in and out: the format of Brevitas, QKeras, FINN and hls4ml."""

from bitmill.qonnx.exporter import export
from bitmill.qonnx.importer import Report, load, load_with_report

__all__ = ["Report", "export", "load", "load_with_report"]
