"""Low-bit convolutional networks, from PyTorch to an FPGA."""

from typing import TYPE_CHECKING

from bitmill import lazy
from bitmill.errors import BitmillError, MismatchError

if TYPE_CHECKING:
    from bitmill.model import Model, Preprocessing, load

__all__ = ["BitmillError", "MismatchError", "Model", "Preprocessing", "load"]

__getattr__ = lazy.attributes(
    __name__, {"Model": ".model", "Preprocessing": ".model", "load": ".model"}
)
