"""Designs that have only the units and widths that one random network needs."""

import pytest

from bitmill_hw import Array, Budget, size_design
from bitmill_hw.driver import Device
from support import designs, random_models


@pytest.mark.parametrize(
    ("make", "seed", "array", "budget"),
    [
        (random_models.graph, 1, "1x3x4", Budget("ice40", bus_bits=32)),
        (random_models.mixed_graph, 2, "2x2x6", Budget("gowin")),
    ],
)
def test_a_network_and_each_of_its_layers_are_exact(make, seed, array, budget):
    model, x = make(seed, 12, 6)
    design = size_design([model], Array.parse(array), budget)
    with designs.running(design, stalls=0.2) as simulator:
        device = Device(design, simulator)
        for layer in None, *(layer.name for layer in model.layers):
            designs.assert_every_layer(device, model, x, layer)
