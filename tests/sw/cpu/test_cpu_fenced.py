"""Every kernel gives golden's integers on every instruction set, and stays within its buffers."""

from functools import cache

import pytest

from bitmill.cpu.codegen.isa import INSTRUCTION_SETS
from bitmill.cpu.kernels import choice, sweep
from bitmill.cpu.kernels.bit_convolution import BitConvolution
from bitmill.cpu.kernels.depthwise import Depthwise
from support import fenced, kernel_cases
from support.fenced import Trial

every_instruction_set = pytest.mark.parametrize("name", INSTRUCTION_SETS)


LOW_BIT, _ = kernel_cases.convolution(0, 9, 64, low_bit=True)
KERNELS = [
    (kernel, name)
    for name, isa in INSTRUCTION_SETS.items()
    for kernel in [Depthwise, *choice.cycles(LOW_BIT.layers[-1].gather, LOW_BIT.input.type, isa)]
]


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

    def trial(width, seed):
        filters = 2 * isa.block + 3
        model, x = kernel_cases.convolution(seed, width, filters, True, kernel is Depthwise)
        return Trial(model, x, seed, kernel)

    monkeypatch.setattr(sweep, "_finish_tile", record)
    assert fenced.failures([trial(1 + k // 3, k) for k in range(4)], name, tmp_path) == []
    widths = range(2, max(largest) + 2)
    assert fenced.failures([trial(k, k) for k in widths], name, tmp_path) == []
    assert sizes == set(range(1, max(largest) + 1))


def test_no_kernel_is_left_out():
    assert {kernel for kernel, _ in KERNELS} == set(choice.KERNELS)
