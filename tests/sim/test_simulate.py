"""`simulate` and the driver, on a lean design for threshold networks."""

import re
from itertools import product

import numpy as np
import pytest

import bitmill_sim
from bitmill import BitmillError, golden
from bitmill.errors import MismatchError
from bitmill.model import BIPOLAR, INPUT, TERNARY, odd, signed, unsigned
from bitmill_hw import registers
from bitmill_hw.compiler.excerpts import loading_any_tensor
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.driver import Device
from bitmill_hw.performance import latency
from bitmill_hw.registers import Register
from support import designs, faults
from support.designs import chain, extreme_sums, lean
from support.random_models import Builder


@pytest.fixture
def device():
    with designs.running(lean(), stalls=0.2) as simulator:
        yield Device(lean(), simulator)


def test_a_threshold_network_pays_for_no_vector_unit():
    assert not (lean().vector_core or lean().affine or lean().delta or lean().backing)


def test_the_report_has_every_layer_and_the_hardwares_counts():
    model, x = chain()
    steps = []
    report = bitmill_sim.simulate(model, lean(), x, 4, progress=lambda *step: steps.append(step))
    assert report.bit_exact
    assert [(layer.name, layer.shape, layer.bits) for layer in report.layers[:3]] == [
        ("layer0", (11, 3, 3), 2), ("layer1", (19, 3, 3), 1), ("layer2", (9, 2, 2), 2),
    ]  # fmt: skip
    for layer in report.layers:
        assert layer.modelled_cycles == pytest.approx(layer.cycles, rel=0.05)
        assert 0 < layer.utilization <= 1
    assert report.samples == 4
    assert report.latency_cycles == pytest.approx(latency(report.program), rel=0.05)
    assert 4 * report.cycles_per_frame == pytest.approx(report.program.cycles(4), rel=0.05)
    assert steps == sorted(steps)
    assert steps[-1][0] == pytest.approx(steps[-1][1], rel=0.1)


def test_stalls_cost_cycles_and_change_no_value():
    model, x = chain()
    free, stalled = (bitmill_sim.simulate(model, lean(), x, stalls=share) for share in (0, 0.9))
    assert stalled.bit_exact
    assert stalled.latency_cycles > free.latency_cycles + 20


def test_models_take_turns_and_repeat_with_no_reset(device, monkeypatch):
    commands, exchange = [], device.transport.exchange
    monkeypatch.setattr(
        device.transport, "exchange", lambda *job: commands.append(job[0]) or exchange(*job)
    )
    cases = [chain(), extreme_sums(*designs.FULLEST)]
    for model, x in 2 * cases:
        program = compile_model(model, lean())
        for samples in 1, 5, 2:
            designs.assert_outputs(device, program, model, x[-samples:])
    load, runs = 3 * [registers.command("obey")], 3 * [registers.command("run")]
    assert commands == 4 * (load + runs)


def test_a_retrained_model_runs_on_its_design(device):
    for seed in range(1, 6):
        model, x = chain(seed)
        designs.assert_outputs(device, compile_model(model, lean()), model, x)


@pytest.mark.parametrize("name", designs.GENERAL)
def test_extreme_sums_are_exact(name):
    design = designs.GENERAL[name]
    with designs.running(design) as simulator:
        device = Device(design, simulator)
        for kinds in product((unsigned(8), signed(8), odd(8), BIPOLAR, TERNARY), repeat=2):
            assert_extremes(device, *extreme_sums(*kinds, 37))


def test_extreme_sums_are_exact_in_a_design_with_no_bit_to_spare(device):
    model, x = extreme_sums(*designs.FULLEST)
    with pytest.raises(DoesNotFit, match="sums in the finisher"):
        compile_model(model, designs.altered(lean(), scaler={"bits": lean().scaler.bits - 1}))
    assert_extremes(device, model, x)


def assert_extremes(device, model, x):
    run = designs.assert_outputs(device, compile_model(model, device.design), model, x)
    sums, proven = run.tensors["layer0"], model.types["layer0"]
    assert (sums.min(), sums.max()) == (proven.low, proven.high)


def test_a_corrupted_weight_bit_fails_at_its_layer(monkeypatch):
    model, x = chain()[0], designs.chain_inputs(40)
    faults.flip_weight_bit(monkeypatch, "layer1", column=4)
    report = bitmill_sim.simulate(model, lean(), x)
    found = report.mismatch
    assert not report.bit_exact
    assert [layer.mismatch is None for layer in report.layers[:2]] == [True, False]
    channel, y, x_ = found.position
    assert (found.layer, channel) == ("layer1", 4)
    assert found.golden == golden.Engine(model).trace(x)["layer1"][found.sample, channel, y, x_]
    assert found.hardware == -found.golden
    assert np.flatnonzero(found.wrong.any(axis=(1, 2))).tolist() == [4]
    assert (
        f"layer 'layer1' differs at sample {found.sample}, channel 4, y {y}, x {x_}: "
        f"the hardware gave {found.hardware} and golden {found.golden}"
    ) in str(found)
    # From golden's input, the layers after it are right.
    assert bitmill_sim.simulate(model, designs.ROOMY, x, layer="layer2").bit_exact
    assert not bitmill_sim.simulate(model, designs.ROOMY, x, layer="layer1").bit_exact
    # The lean design cannot load that input, and has to work it out.
    assert bitmill_sim.simulate(model, lean(), x, layer="layer2").mismatch.layer == "layer1"


@pytest.mark.parametrize("layer", ["layer0", "layer1", "layer2", "layer3"])
def test_a_hang_names_its_layer_and_the_device_recovers(device, monkeypatch, layer):
    model, x = chain()
    inputs = {INPUT: model.input.quantize(x[:2])}
    with monkeypatch.context() as patch:
        faults.hang(patch, layer)
        program = compile_model(model, lean())
        for attempt in device.run, lambda *job: list(device.step(*job)):
            with pytest.raises(MismatchError, match=f"timed out in layer .*'{layer}'"):
                attempt(program, inputs)
    designs.assert_outputs(device, compile_model(model, lean()), model, x)


def test_a_run_after_an_interrupted_one_is_right(device, monkeypatch):
    model, x = chain()
    program = compile_model(model, lean())
    device.load(program)

    def interrupted(command, *job):
        device.transport.write(Register.COMMAND, command)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(device.transport, "exchange", interrupted)
        device.run(program, {INPUT: model.input.quantize(x)})
    designs.assert_outputs(device, program, model, x[:1])


def test_the_driver_refuses_another_design(device):
    other = designs.altered(lean(), depths={"program": 4096})
    message = f"holds design {lean().hash:08x}.*{other.hash:08x}"
    with pytest.raises(BitmillError, match=message):
        device.load(compile_model(chain()[0], other))
    assert device.transport.read(Register.MODEL) == 0
    with pytest.raises(BitmillError, match=message):
        Device(other, device.transport)


@pytest.mark.parametrize("layer", ["layer0", "layer3"])
def test_one_layer_runs_alone(layer):
    model, x = chain()
    report = bitmill_sim.simulate(model, lean(), x, layer=layer)
    assert report.bit_exact
    assert [result.name for result in report.layers] == [layer]
    assert report.latency_cycles == report.layers[0].cycles
    assert bool(report.earlier_layers) == (layer != "layer0")


def test_a_design_with_every_load_runs_no_layer_but_the_one_asked_for():
    design = loading_any_tensor(lean())
    for layer in (model := chain()[0]).layers:
        assert list(compile_model(model, design, layer.name).by_layer) == [layer.name]


def test_one_layer_of_a_graph_gets_both_of_its_inputs():
    builder = Builder(0, (2, 4, 4), unsigned(8))
    builder.residual_block(9)
    model = builder.model()
    assert len(model.layers[-1].reads) == 2
    assert bitmill_sim.simulate(model, designs.EXTERNAL, builder.x, layer=builder.last).bit_exact


def test_waves_show_the_accelerators_own_signals(tmp_path):
    model, x = chain()
    path = tmp_path / "mes ondes" / "été.vcd"
    assert bitmill_sim.simulate(model, lean(), x, 1, layer="layer2", waves=path).bit_exact
    header, changes = path.read_text().split("$enddefinitions")
    assert "$scope module threshold_units" in header
    names = re.findall(r"\$var \w+ +\d+ \S+ (\S+)", header)
    assert len(names) > 500
    assert [name for name in names if not name[0].isalpha()] == []
    interrupt = re.search(r"\$var wire +1 (\S+) interrupt", header)[1]
    assert changes.splitlines().count(f"1{interrupt}") >= 3


def test_one_layers_waves_leave_out_the_layers_that_made_its_input(tmp_path):
    model, x = chain()
    steps = {}
    for layer in None, "layer3":
        report = bitmill_sim.simulate(model, lean(), x, 1, layer=layer, waves=tmp_path / "x.vcd")
        steps[layer] = (tmp_path / "x.vcd").read_text().count("\n#")
    whole = compile_model(model, lean()).cycles()
    assert 2 * report.latency_cycles < steps["layer3"] < whole < steps[None]


def test_waves_are_not_written_under_another_formats_name(tmp_path):
    with pytest.raises(BitmillError, match=r"VCD format.*x\.vcd"):
        bitmill_sim.simulate(chain()[0], lean(), waves=tmp_path / "x.fst")


@pytest.mark.parametrize("samples", [1, 3, 5])
def test_the_engine_shares_a_batch_among_processes(samples):
    model, x = chain()
    reference = golden.Engine(model)
    with bitmill_sim.Engine(model, lean(), processes=2) as engine:
        np.testing.assert_array_equal(engine(x[:samples]), reference(x[:samples]))
        np.testing.assert_equal(engine.trace(x[:samples]), reference.trace(x[:samples]))
