"""The accelerator's units, each with its parameters, fields, latency, area and gateware."""

from importlib import resources

CELLS = resources.files(__name__).joinpath("cells.v")
