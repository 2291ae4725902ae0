"""Low-bit convolutional networks, from PyTorch to an FPGA."""

from typing import TYPE_CHECKING

from bitmill.errors import BitmillError, MismatchError
from bitmill.support import lazy

if TYPE_CHECKING:
    from bitmill.model import Model, Preprocessing, load
    from bitmill.tracing import convert

__all__ = ["BitmillError", "MismatchError", "Model", "Preprocessing", "convert", "load"]

__getattr__ = lazy.attributes(
    __name__,
    {"Model": ".model", "Preprocessing": ".model", "convert": ".tracing", "load": ".model"},
)
