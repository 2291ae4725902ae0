"""Native code for a model, generated for NEON, AVX-512, AVX2 or any other processor."""

from bitmill.cpu.engine import Engine
from bitmill.cpu.exporting import export
from bitmill.cpu.products import matmul
from bitmill.cpu.runtime.native import supported
from bitmill.cpu.targets import TARGETS
from bitmill.support import lazy

__all__ = ["TARGETS", "Engine", "export", "matmul", "supported"]

__getattr__ = lazy.attributes(__name__, {})
