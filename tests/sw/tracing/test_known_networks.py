"""Narrow versions of torchvision's classifiers and of the papers' networks."""

import numpy as np
import pytest

from bitmill import cpu, golden
from bitmill.model import BIPOLAR, Conv
from support.known_networks import NETWORKS, narrow_model

BINARY_LAYERS = {"reactnet_a": 21, "quicknet": 4, "meliusnet22": 10, "real_to_binary": 4}


@pytest.mark.parametrize("name", NETWORKS)
def test_it_converts_and_the_cpu_is_exact(name):
    model, x = narrow_model(name)
    wanted, got = (engine(model).trace(x[:2]) for engine in (golden.Engine, cpu.Engine))
    assert [layer for layer in wanted if not np.array_equal(wanted[layer], got[layer])] == []
    assert len(np.unique(wanted[model.outputs[0].layer])) > 4
    binary = [
        layer
        for layer in model.layers
        if isinstance(layer.gather, Conv)
        and layer.gather.weights.encoding == model.types[layer.source].encoding == BIPOLAR
    ]
    assert len(binary) == BINARY_LAYERS.get(name, 0)
