"""Every kernel gives golden's integers on every instruction set, and stays within its buffers."""

import itertools
from functools import cache

import pytest

from bitmill.cpu.codegen.isa import INSTRUCTION_SETS
from bitmill.cpu.kernels import choice, sweep
from bitmill.cpu.kernels.bit_convolution import BitConvolution
from bitmill.cpu.kernels.depthwise import Depthwise
from bitmill.cpu.kernels.table_convolution import TableConvolution
from bitmill.cpu.kernels.winograd_convolution import WinogradConvolution
from bitmill.model import BIPOLAR
from support import fenced, kernel_cases
from support.fenced import Trial

every_instruction_set = pytest.mark.parametrize("name", INSTRUCTION_SETS)


def can_compute(kernel, model, isa):
    layer = model.layers[-1]
    return kernel in choice.cycles(layer.gather, model.types[layer.source], isa)


ORDINARY = kernel_cases.chain((32, 9, 9), BIPOLAR, (64, (3, 3), BIPOLAR, None, {})).model()
KERNELS = [
    (kernel, name)
    for name, isa in INSTRUCTION_SETS.items()
    for kernel in choice.KERNELS
    if kernel is Depthwise or can_compute(kernel, ORDINARY, isa)
]
# These compute a whole row before its tiles: in groups of up to six units, or in runs of 32.
LONG_ROWS = {WinogradConvolution: [9, 14, 19, 24, 29], TableConvolution: [7, 33, 64, 65, 131]}


@cache
def special_case(name):
    return kernel_cases.case(name)


@every_instruction_set
def test_random_models(name, tmp_path):
    first = 20 * list(INSTRUCTION_SETS).index(name)
    trials = [Trial(*kernel_cases.random_model(seed), seed) for seed in range(first, first + 20)]
    trials += [Trial(*kernel_cases.at_the_limits(seed), seed) for seed in range(first, first + 2)]
    assert fenced.failures(trials, name, tmp_path) == []


@every_instruction_set
def test_special_paths(name, tmp_path):
    first = 100 * list(INSTRUCTION_SETS).index(name)
    trials = [Trial(*special_case(case), k) for k, case in enumerate(kernel_cases.CASES, first)]
    trials.append(Trial(*special_case("spare-taps"), first + 99, BitConvolution))
    assert fenced.failures(trials, name, tmp_path) == []


@pytest.mark.parametrize("kernel, name", KERNELS)
def test_every_size_of_tile(kernel, name, tmp_path, monkeypatch):
    isa, finish, sizes, largest = INSTRUCTION_SETS[name], sweep._finish_tile, set(), set()

    def record(code, source, block, pixels, *rest):
        if type(source) is kernel:
            sizes.add(len(pixels))
            largest.add(source.tile)
        finish(code, source, block, pixels, *rest)

    def trials(widths):
        """For each width, the next random layer that the kernel can compute."""
        for width in widths:
            for seed in itertools.islice(seeds, 30):
                filters = 2 * isa.block + 3
                model, x = kernel_cases.convolution(seed, width, filters, True, kernel is Depthwise)
                if can_compute(kernel, model, isa):
                    yield Trial(model, x, seed, kernel)
                    break

    seeds = itertools.count()
    monkeypatch.setattr(sweep, "_finish_tile", record)
    assert fenced.failures(list(trials([1, 1, 1, 2])), name, tmp_path) == []
    widths = [*range(3, max(largest) + 2), *LONG_ROWS.get(kernel, [])]
    assert fenced.failures(list(trials(widths)), name, tmp_path) == []
    narrowest = 2 if kernel is WinogradConvolution else 1
    assert sizes == set(range(narrowest, max(largest) + 1))


def test_no_kernel_is_left_out():
    assert {kernel for kernel, _ in KERNELS} == set(choice.KERNELS)
