"""Choosing a design: the fastest that runs the given models within a budget."""

from bitmill_hw.sizing.choice import Alternative, Progress, size_design

__all__ = ["Alternative", "Progress", "size_design"]
