"""The accelerator's units. Each has its parameters, instruction fields, latency, area and gateware."""

from importlib import resources

CELLS = resources.files(__name__).joinpath("cells.v")
