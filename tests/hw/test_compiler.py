"""What the compiler refuses, how it lays tensors out, and the Verilog that a design gives."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bitmill.model import BIPOLAR, INPUT, TERNARY, WIDE, SumPool, signed, unsigned
from bitmill_hw import performance
from bitmill_hw.compiler import collisions
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.design import Backing
from bitmill_hw.units.transfer import Transfers
from bitmill_hw.verilog import accelerator_verilog
from support import designs
from support.designs import altered, chain
from support.random_models import ENCODINGS, Builder

BITS_ONLY = altered(designs.ROOMY, byte_core=None)
WINDOW = {"kernel": (2, 2), "stride": (1, 1)}


@pytest.mark.parametrize(
    ("lack", "message"),
    [
        ({"bit_core": {"accumulator_bits": 6}}, r"'layer0' needs \d+-bit accumulators, .* 6-bit"),
        ({"bit_core": {"activation_bits": 2}}, "'layer0' needs 4-bit activations, .* has 2-bit"),
        ({"bit_core": {"weight_bits": 1}}, "'layer0' needs 3-bit weights, .* has 1-bit"),
        ({"thresholds": None}, "'layer0' needs the threshold unit, .* has none"),
        ({"thresholds": {"code_bits": 1}}, "'layer0' needs thresholds that give 2 bits"),
        ({"thresholds": {"pool_bits": 0}}, "'layer0' needs max pools .* has none"),
        ({"thresholds": {"levels": 4}}, "'layer2' needs 6 thresholds a channel, .* has 4"),
        ({"borders": None}, "'layer1' needs the border constants"),
        ({"extent_bits": 3}, "'layer0' needs 4-bit image coordinates"),
        ({"transfers": Transfers()}, "'input' needs transfers of 4-bit codes"),
        ({"depths": {"bit_weights": 16}}, "'layer0' needs .* of weight memory.* has 128 bytes"),
        ({"depths": {"thresholds": 8}}, "'layer1' needs .* of threshold memory, with the layers"),
        ({"depths": {"codes": 4}}, "'input' needs .* of code memory"),
        ({"depths": {"taps": 8}}, "'layer0' needs .* of tap memory"),
        ({"depths": {"program": 64}, "bus_bits": 32}, r"'layer\d' needs .* of program memory"),
        ({"backing": Backing(kind="axi", words=64)}, r"'layer\d' needs .* of backing store"),
    ],
)
def test_a_refusal_names_the_layer_the_lack_and_the_way_out(lack, message):
    with pytest.raises(DoesNotFit, match=f"{message}.*\n.*bitmill generate --for"):
        compile_model(chain()[0], altered(BITS_ONLY, **lack))


@pytest.mark.parametrize(
    ("lack", "stages", "message"),
    [
        ({"delta": None}, {"affine": WIDE, "quantize": "sample"}, "input-dependent Δ"),
        ({"affine": None}, {"affine": signed(8)}, "affine unit"),
        ({"shortcut": None}, {"add": INPUT}, "shortcut adder"),
        ({"lookups": None}, {"lookup": unsigned(4)}, "look-up table"),
        ({"vector_core": None}, {"quantize": TERNARY}, "vector unit"),
        ({"vector_core": {"sums": False}}, {"gather": SumPool(**WINDOW), "affine": WIDE}, "adds"),
        ({"vector_core": {"maximum": False}}, {"pool": WINDOW}, "maxima"),
    ],
)
def test_a_design_without_a_unit_says_so(lack, stages, message):
    builder = Builder(0, (2, 3, 3), signed(4))
    builder.layer(**stages)
    with pytest.raises(DoesNotFit, match=f"'layer0' needs .*{message}.*, .* has none"):
        compile_model(builder.model(), altered(BITS_ONLY, **lack))


def test_a_refusal_blames_no_layer_that_another_core_could_run():
    builder = Builder(0, (3, 4, 4), signed(8))
    builder.layer(builder.conv(4, (3, 3), signed(8)), affine=WIDE)
    builder.layer(quantize="sample")
    with pytest.raises(DoesNotFit, match=r"'layer1' needs .*Δ"):
        compile_model(builder.model(), altered(designs.ADDERS, delta=None))


@pytest.mark.parametrize("name", designs.GENERAL)
def test_an_input_is_its_codes_in_raster_order_whatever_the_design(name):
    design = designs.GENERAL[name]
    for seed, encoding in enumerate(ENCODINGS):
        builder = Builder(seed, (1 + seed % 6, 2, 3), encoding)
        builder.layer(builder.conv(2, (1, 1), BIPOLAR))
        form, values = compile_model(builder.model(), design).inputs[INPUT], builder.tensors[INPUT]
        bits = next(size for size in (1, 2, 4, 8) if size >= encoding.bits)
        codes = ((values[0] - encoding.low) // encoding.step).transpose(1, 2, 0).ravel().tolist()
        number = sum(code << bits * place for place, code in enumerate(codes))
        size = -(-len(codes) * bits // design.bus_bits) * design.bus_bits // 8
        assert form.pack(values)[0].tobytes() == number.to_bytes(size, "little")
        np.testing.assert_array_equal(form.unpack(form.pack(values), 2), values)


def test_the_memory_map_follows_a_tensor_from_layer_to_layer():
    memories = {x.name: x for x in performance.memory_map(compile_model(chain()[0], BITS_ONLY))}
    codes, weights = memories["code memory"], memories["weight memory"]
    assert codes.writes["layer2"] == codes.reads["layer3"] != []
    spans = [span for spans in weights.reads.values() for span in spans]
    assert sorted(word for span in spans for word in span) == list(range(weights.used))


def test_the_verilog_is_the_same_everywhere_and_names_no_folder(tmp_path):
    program = (
        "import sys; from bitmill_hw import design, verilog; "
        "parameters = design.Design.model_validate_json(sys.argv[1]); "
        "sys.stdout.buffer.write(verilog.accelerator_verilog(parameters))"
    )
    environment = os.environ | {"BITMILL_CACHE": str(tmp_path / "mon câche"), "PYTHONHASHSEED": "7"}
    command = [sys.executable, "-c", program, designs.INTERNAL.model_dump_json()]
    text = subprocess.check_output(command, env=environment, cwd=tmp_path)
    assert text == accelerator_verilog(designs.INTERNAL)
    for local in ".py", sys.prefix, Path(__file__).parents[2], tmp_path:
        assert f"{local}:".encode() not in text
        assert f"{local}/".encode() not in text


def test_an_engine_whose_tiles_are_far_longer_costs_the_other_little():
    quick, slow = collisions.Pace(period=1, slots=1), collisions.Pace(period=480, slots=5)
    assert collisions.speeds(quick, slow) == pytest.approx((475 / 480, 1), abs=0.02)


def test_a_short_backing_store_gives_up_the_overlap_of_loads_by_degrees():
    builder = Builder(0, (32, 6, 6), unsigned(4))
    builder.layer(builder.conv(32, (3, 3), signed(4), groups=32), quantize=unsigned(2))
    builder.layer(builder.conv(64, (1, 1), signed(8)), quantize=unsigned(2))
    depths = {"byte_weights": 128, "vector_weights": 128}
    design, cycles = altered(designs.INTERNAL, bit_core=None, depths=depths), []
    for _ in range(3):
        program = compile_model(builder.model(), design)
        cycles.append(program.frame_cycles)
        design = altered(design, backing={"words": program.addresses[-1] - 1})
    assert cycles[0] < cycles[1] < cycles[2]
