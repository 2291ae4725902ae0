"""Native code for a model, generated for NEON, AVX-512, AVX2 or any other processor."""

from bitmill.cpu.engine import Engine
from bitmill.cpu.native import supported

__all__ = ["Engine", "supported"]
