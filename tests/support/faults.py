"""Faults put into what a device is loaded with, so that none needs a simulator of its own."""

from dataclasses import replace

from bitmill_hw import isa
from bitmill_hw.compiler import tables
from bitmill_hw.compiler.instructions import Compute


def flip_weight_bit(monkeypatch, layer, column):
    """Flip one stored bit of a filter in a layer's first tile."""
    weight_table = tables.weight_table

    def corrupted(step, tiles):
        table = weight_table(step, tiles)
        if step.layer != layer or tiles.start:
            return table
        contents = bytearray(table.contents())
        contents[column // 8] ^= 1 << column % 8
        return replace(table, contents=lambda: bytes(contents))

    monkeypatch.setattr(tables, "weight_table", corrupted)


def hang(monkeypatch, layer):
    """Make a layer's loops run on for as long as their counters allow."""
    fields = Compute.fields

    def endless(instruction):
        values = fields(instruction)
        if instruction.step.layer == layer:
            counts = isa.compute(instruction.step.design)["counts"].shape
            values["counts"] |= {x: (1 << counts[x].width) - 1 for x in ("group", "ox", "oy")}
        return values

    monkeypatch.setattr(Compute, "fields", endless)
