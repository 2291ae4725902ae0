"""The accelerator in a LiteX SoC. Only this package needs LiteX: ``pip install bitmill[litex]``."""

from bitmill_hw.litex.soc import add_accelerator

__all__ = ["add_accelerator"]
