"""Narrow versions of the networks that people bring, with every layer in the hardware."""

import pytest

from bitmill_hw.driver import Device
from bitmill_hw.performance import predict
from support import designs, known_networks


@pytest.fixture(scope="module")
def device():
    with designs.running(designs.ROOMY) as simulator:
        yield Device(designs.ROOMY, simulator)


@pytest.mark.parametrize("name", known_networks.NETWORKS)
def test_every_layer_is_exact_and_takes_its_modelled_cycles(device, name):
    model, x = known_networks.narrow_model(name)
    program = designs.assert_every_layer(device, model, x[:1])
    modelled = {cost.name: cost.cycles for cost in predict(model, program) if cost.cycles}
    assert modelled == pytest.approx(dict(device.time_layers(program)), rel=0.05)
