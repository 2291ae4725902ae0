"""Faults put into what a device is loaded with, so that none needs a simulator of its own."""

from dataclasses import replace

from bitmill_hw import isa
from bitmill_hw.compiler.instructions import Compute
from bitmill_hw.compiler.lowering import Lowering


def flip_weight_bit(monkeypatch, layer, column):
    """Flip the sign of the middle weight of a filter, in a layer of bipolar weights."""
    add = Lowering.add

    def corrupted(lowering, added):
        add(lowering, added)
        for step in lowering.steps:
            if added.name == step.layer == layer and step.filters:
                values = step.filters.values().copy()
                values[column].flat[values[column].size // 2] *= -1
                step.filters = replace(step.filters, values=lambda values=values: values)

    monkeypatch.setattr(Lowering, "add", corrupted)


def hang(monkeypatch, layer):
    """Make a layer's loops run on for as long as their counters allow."""
    fields = Compute.fields

    def endless(instruction, design):
        values = fields(instruction, design)
        if instruction.layer == layer:
            counts = isa.operands(design, instruction.engine)["walk"].shape["counts"].shape
            loops = "term", "x", "y", "tile"
            values["walk"]["counts"] |= {x: (1 << counts[x].width) - 1 for x in loops}
        return values

    monkeypatch.setattr(Compute, "fields", endless)
