"""From a graph of quantizers and float steps to the integer model, in NumPy.

A front end describes its network to a `Builder`, and `fold` makes the resulting `Graph` integer.
"""

from bitmill.fold.builder import Builder, View, build
from bitmill.fold.folder import Folded, fold
from bitmill.fold.graph import Graph, blame

__all__ = ["Builder", "Folded", "Graph", "View", "blame", "build", "fold"]
