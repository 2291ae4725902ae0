"""Small versions of the papers' networks, with every layer in the hardware."""

from functools import cache

import numpy as np
import pytest
import torch

import bitmill
import bitmill_hw
import bitmill_sim
from bitmill_hw.performance import latency

CASES = {
    "resnet20-bireal": ("resnet20", {"method": "bireal"}),
    "resnet20-tbn": ("resnet20", {"method": "tbn", "delta": "sample"}),
    "resnet20-dorefa": ("resnet20", {"method": "dorefa"}),
    "simplenet-tbn": ("simplenet", {"method": "tbn"}),
    "mlp-xnor": ("mlp", {"method": "xnor"}),
}
X = torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@cache
def calibrated(case):
    name, settings = CASES[case]
    torch.manual_seed(0)
    network = bitmill.zoo.build(name, shape=tuple(X.shape[1:]), **settings)
    torch.optim.swa_utils.update_bn([X], network)
    return bitmill.convert(network.eval(), X)


@cache
def design():
    """One for them all, with too little memory to hold their weights."""
    budget = bitmill_hw.Budget(memory_kib=100, backing=bitmill_hw.budget.external_memory())
    models = list(map(calibrated, CASES))
    return bitmill_hw.size_design(models, bitmill_hw.Array.parse("1x16x64"), budget)


@pytest.mark.parametrize("case", CASES)
def test_every_layer_is_exact_and_takes_its_modelled_cycles(case):
    report = bitmill_sim.simulate(calibrated(case), design(), X.numpy(), samples=2)
    assert report.mismatch is None
    for layer in report.layers:
        assert layer.modelled_cycles == pytest.approx(layer.cycles, rel=0.05), layer.name
    assert report.latency_cycles == pytest.approx(latency(report.program), rel=0.05)


def test_the_pretrained_lenet5_is_exact_on_200_test_digits(reference_data):
    images = np.load(reference_data / "mnist.npz")["x_test"][:200]
    report = bitmill_sim.simulate(bitmill.load("pretrained:lenet5-tbn"), inputs=images)
    assert (report.samples, report.mismatch) == (200, None)
