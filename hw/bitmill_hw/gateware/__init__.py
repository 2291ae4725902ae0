"""The accelerator in Amaranth."""

from pathlib import Path

CELLS = Path(__file__).with_name("cells.v")
"""The modules that are plain Verilog. Amaranth would spell out every bit of a memory, and make a
module of each counter, which takes minutes to write and to synthesize."""
