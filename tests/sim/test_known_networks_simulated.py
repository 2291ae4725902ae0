"""Narrow versions of torchvision's classifiers and of the papers' networks, in the hardware."""

import pytest

import bitmill_sim
from support import designs
from support.known_networks import NETWORKS, narrow_model

DESIGN = designs.altered(designs.ROOMY, affine={"multiplies": True})


@pytest.mark.parametrize("name", NETWORKS)
def test_every_layer_is_exact(name):
    model, x = narrow_model(name)
    assert bitmill_sim.simulate(model, DESIGN, x, samples=1).mismatch is None
