"""What the compiler refuses, and what `generate` writes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bitmill.model import BIPOLAR, INPUT, WIDE, signed, unsigned
from bitmill_hw import performance
from bitmill_hw.area import estimate
from bitmill_hw.budget import Budget, OverBudget
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.design import Array, Backing
from bitmill_hw.sizing import size_design
from bitmill_hw.verilog import accelerator_verilog
from support import designs, random_models
from support.designs import chain


@pytest.mark.parametrize(
    ("lack", "message"),
    [
        ({"accumulator_bits": 6}, r"'layer0' needs \d+-bit accumulators, .* has 6-bit"),
        ({"code_bits": 1}, "'layer0' needs 2-bit outputs, .* has 1-bit"),
        ({"extent_bits": 3}, "'layer0' needs 4-bit image coordinates"),
        ({"pool_bits": 0}, "'layer0' needs pool windows of up to 2, .* has none"),
        ({"code_steps": 2}, "'layer2' needs 4-level thresholds, .* has 3-level"),
        ({"weight_words": 16}, r"'layer1' needs .* of weight memory.* has 256 bytes"),
        ({"parameter_words": 16}, "'layer1' needs .* of threshold memory"),
        ({"activation_words": 16}, "'layer0' needs .* of activation memory"),
        ({"step_words": 8}, "'layer0' needs .* of step-table memory"),
        ({"backing": Backing(kind="axi", words=64)}, "'layer3' needs .* of backing store"),
    ],
)
def test_a_refusal_names_the_layer_the_lack_and_the_way_out(lack, message):
    with pytest.raises(DoesNotFit, match=f"layer {message}.*\n.*bitmill generate --for"):
        compile_model(chain()[0], designs.lean().replace(**lack))


def test_a_design_without_the_delta_unit_says_so():
    builder = random_models.Builder(0, (2, 3, 3), BIPOLAR)
    builder.layer(affine=WIDE, quantize="sample")
    with pytest.raises(DoesNotFit, match=r"'layer0' needs .* input-dependent Δ, .* has none"):
        compile_model(builder.model(), designs.ROOMY.replace(delta_bits=0))


def test_a_design_holds_any_retraining_of_its_model():
    design = size_design([chain()[0]], designs.LEAN_ARRAY)
    assert len({compile_model(chain(seed)[0], design).tag for seed in range(20)}) == 20


@pytest.mark.parametrize("seed", range(12))
def test_a_design_sized_for_models_takes_them(seed):
    models = [
        make(seed, 20, 8)[0] for make in (random_models.graph, random_models.threshold_network)
    ]
    array = Array.parse(["1x1x2", "2x3x10", "1x7x30", "5x16x16"][seed % 4])
    design = size_design(models, array)
    for model in models:
        assert all(compile_model(model, design).streams.values())


def test_a_design_for_latency_can_join_its_strips():
    builder = random_models.Builder(0, (8, 24, 6), BIPOLAR)
    for _ in range(2):
        builder.layer(builder.conv(16, (3, 3), signed(4), padding=(1, 1, 1, 1)), affine=unsigned(3))
    builder.layer(builder.conv(2, (24, 6), BIPOLAR))
    model = builder.model()
    whole, split = (
        compile_model(model, size_design([model], Array.parse("4x8x16"), latency=latency))
        for latency in (False, True)
    )
    assert any(step.joins_strips for step in split.job.passes)
    assert split.cycles() < whole.cycles() / 2


def test_a_deep_memory_moves_into_luts_or_the_nearest_miss_is_named():
    model, array = chain(shape=(1, 40, 40))[0], Array.parse("1x8x16")
    plain = size_design([model], array, Budget("xc7"))
    for blocks in range(estimate(plain).blocks, 0, -1):
        try:
            lean = size_design([model], array, Budget("xc7", memory_kib=2 * blocks))
        except OverBudget as refusal:
            assert f"about {2 * blocks + 2} KiB" in refusal.reason
            break
    assert lean.in_luts
    assert b'"distributed"' in accelerator_verilog(lean)


@pytest.mark.parametrize("name", designs.GENERAL)
def test_tensors_come_back_as_they_were_packed(name):
    design = designs.GENERAL[name]
    for seed, encoding in enumerate(random_models.ENCODINGS):
        builder = random_models.Builder(seed, (1 + 2 * seed, 2, 3), encoding)
        builder.layer(pool={"kernel": (1, 1), "stride": (1, 1)})
        tensor, values = (
            compile_model(builder.model(), design).job.inputs[INPUT],
            builder.tensors[INPUT],
        )
        np.testing.assert_array_equal(tensor.unpack(tensor.pack(values))[: len(values)], values)


def test_the_memory_map_follows_a_tensor_from_layer_to_layer():
    memories = performance.memory_map(compile_model(chain()[0], designs.lean()))
    activations, weights = memories[:2]
    assert activations.writes["layer2"] == activations.reads["layer3"] != []
    spans = [span for spans in weights.reads.values() for span in spans]
    assert sorted(word for span in spans for word in span) == list(range(weights.used))


def test_the_verilog_is_the_same_everywhere_and_names_no_folder(tmp_path):
    program = (
        "import sys; from bitmill_hw import design, verilog; "
        "parameters = design.Design.model_validate_json(sys.argv[1]); "
        "sys.stdout.buffer.write(verilog.accelerator_verilog(parameters))"
    )
    environment = os.environ | {"BITMILL_CACHE": str(tmp_path / "mon câche"), "PYTHONHASHSEED": "7"}
    command = [sys.executable, "-c", program, designs.EXTERNAL.model_dump_json()]
    text = subprocess.check_output(command, env=environment, cwd=tmp_path)
    assert text == accelerator_verilog(designs.EXTERNAL)
    for local in ".py", sys.prefix, Path(__file__).parents[2], tmp_path:
        assert f"{local}:".encode() not in text
        assert f"{local}/".encode() not in text
