"""The C header: against the Python driver's packing, and driving the Verilated core."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import bitmill_hw
from bitmill import BitmillError, golden
from bitmill.model import BIPOLAR, INPUT, Input, Rounding, signed, unsigned
from bitmill_hw import driver
from bitmill_hw.header import c_header
from bitmill_sim.executable import verilate
from support import boards, designs
from support.random_models import Builder, graph, threshold_network
from support.soc import lint, output_stream

EXAMPLE = Path(__file__).parents[2] / "examples" / "soc"
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

# Reads samples and an output stream; writes the input stream, the results, and the class names.
PROGRAM = """
#include <stdio.h>
#include "model.h"
enum { BATCHES = (COUNT + BITMILL_BATCH - 1) / BITMILL_BATCH };
static float samples[COUNT * BITMILL_INPUT_SIZE], results[COUNT * BITMILL_OUTPUT_SIZE];
static bitmill_word input[BATCHES * BITMILL_INPUT_WORDS], output[BATCHES * BITMILL_OUTPUT_WORDS];
int main(void) {
  if (!fread(samples, sizeof samples, 1, stdin)) return 1;
  if (!fread(output, sizeof output, 1, stdin)) return 1;
  bitmill_pack(samples, COUNT, input);
  bitmill_unpack(output, COUNT, results);
  fwrite(input, sizeof input, 1, stdout);
  fwrite(results, sizeof results, 1, stdout);
#if BITMILL_CLASSES
  for (unsigned k = 0; k < BITMILL_CLASSES; k++) fputs(bitmill_classes[k], stdout);
#endif
  return 0;
}
"""


def through_c(model, x, design, folder):
    """C's results for golden's integers, and what it prints after them. Checks its packing."""
    program, engine = bitmill_hw.compile_model(model, design), golden.Engine(model)
    (folder / "model.h").write_text(c_header(model, program))
    (folder / "main.c").write_text(PROGRAM)
    strict = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"
    subprocess.run(["cc", *strict, f"-DCOUNT={len(x)}", "main.c", "-lm"], cwd=folder, check=True)
    stream = output_stream(model, program, engine.trace(x))
    reply = subprocess.check_output([folder / "a.out"], input=x.tobytes() + stream)
    packed = driver._pack(program, {INPUT: engine.quantize(x)}, slice(None))[INPUT].tobytes()
    assert reply[: len(packed)] == packed
    expected = engine(x)
    flat = np.hstack(
        [y.reshape(len(x), -1) for y in (expected if model.outputs[1:] else [expected])]
    )
    results = np.frombuffer(reply, np.float32, flat.size, len(packed)).reshape(flat.shape)
    return results, flat, reply[len(packed) + flat.nbytes :]


@needs_cc
@pytest.mark.parametrize("seed", range(16))
def test_c_packs_and_scales_as_python_does(tmp_path, seed):
    model, x = (graph if seed % 2 else threshold_network)(seed, channels=20, size=6)
    x += np.random.default_rng(seed).choice([-0.5, 0, 0.3, 0.5, 900], x.shape).astype(np.float32)
    design = list(designs.GENERAL.values())[seed // 2 % len(designs.GENERAL)]
    results, expected, _ = through_c(model, x, design, tmp_path)
    np.testing.assert_array_equal(results, expected)


@needs_cc
@pytest.mark.parametrize("name", ["external", "adders"])
def test_a_dense_network_takes_a_sample_in_each_row(tmp_path, name):
    builder, design = Builder(0, (3, 3, 1), signed(3), samples=7), designs.GENERAL[name]
    builder.layer(builder.conv(6, (3, 1), BIPOLAR), quantize=unsigned(2))
    builder.layer(builder.conv(5, (1, 1), BIPOLAR))
    assert bitmill_hw.compile_model(builder.model(), design).batch == design.rows > 1
    results, expected, _ = through_c(builder.model(), builder.x, design, tmp_path)
    np.testing.assert_array_equal(results, expected)


@needs_cc
@pytest.mark.parametrize(
    ("ending", "tolerance"),
    [
        ({"activation": "relu"}, 0),
        ({"rounding": Rounding(step=0.3, low=-4, high=3)}, 0),
        ({"activation": "sigmoid"}, 1e-6),
        ({"activation": "softmax", "axis": 0}, 1e-6),
        ({"activation": "log_softmax", "axis": 1}, 1e-5),
        ({"activation": "softmax", "rounding": Rounding(step=1 / 16, low=0, high=15)}, 0),
    ],
)
def test_every_ending(tmp_path, ending, tolerance):
    builder = Builder(0, (2, 4, 6), unsigned(3))
    builder.layer(builder.conv(4, (2, 2), BIPOLAR))
    model, edge = builder.model(), {"scale": np.float32([0.11, -0.07, 0.05, -0.13])}
    model = model.replace(outputs=[model.outputs[0].model_copy(update=edge | ending)])
    results, expected, _ = through_c(model, builder.x, designs.ROOMY, tmp_path)
    assert len(np.unique(expected)) > 5
    np.testing.assert_allclose(results, expected, rtol=0, atol=tolerance)


@needs_cc
@pytest.mark.parametrize("activation", ["softmax", "log_softmax"])
def test_channels_last_a_softmax_and_awkward_class_names(tmp_path, activation):
    builder = Builder(0, (2, 4, 5), unsigned(3))
    builder.layer(builder.conv(3, (2, 2), unsigned(1)))
    model = builder.model()
    channels, height, width = model.outputs[0].source_shape
    last = {"channels_last": True, "source_shape": (height, width, channels)}
    levels = np.tile([-np.inf, 1, 2, 2, 4.5, 6, np.inf], (2, 1))
    classes = ('"}; */ \\', "café??/\n7", "@tables %s")
    model = model.replace(
        input=Input(
            source_shape=(4, 5, 2), channels_last=True, shape=(2, 4, 5), encoding=unsigned(3),
            levels=levels,
        ),
        outputs=[model.outputs[0].model_copy(update=last | {"activation": activation})],
        classes=classes,
    )  # fmt: skip
    x = np.ascontiguousarray(np.moveaxis(builder.x, 1, -1))
    results, expected, names = through_c(model, x, designs.ROOMY, tmp_path)
    np.testing.assert_allclose(results, expected, rtol=1e-4, atol=1e-5)
    assert names.decode() == "".join(classes)


def test_a_c_program_drives_the_verilated_core(tmp_path):
    model, x = boards.two_layers()
    folder = tmp_path
    bitmill_hw.generate(folder, [model], "2x2x16", bitmill_hw.Budget(bus_bits=32))
    bitmill_hw.compile_to(model, folder, folder)
    generated = folder / "bitmill_accelerator.v", folder / "bitmill_model.h"
    assert lint(generated[0], EXAMPLE / "peripheral.v") == ""
    example = (EXAMPLE / name for name in ("peripheral.v", "firmware.c", "processor.cpp"))
    soc = verilate("bitmill_peripheral", {p.name: p.read_bytes() for p in (*generated, *example)})
    results = subprocess.check_output([soc], input=x.tobytes(), timeout=60)
    assert results == golden.Engine(model)(x).tobytes()


@needs_cc
def test_the_example_does_not_compile_for_a_64_bit_core(tmp_path):
    model = boards.two_layers()[0]
    bitmill_hw.generate(tmp_path, [model], boards.ARRAY)
    bitmill_hw.compile_to(model, tmp_path, tmp_path)
    check = ["cc", "-fsyntax-only", f"-I{tmp_path}", EXAMPLE / "firmware.c"]
    assert b"32-bit streams" in subprocess.run(check, capture_output=True).stderr
    verilog = tmp_path / "bitmill_accelerator.v", EXAMPLE / "peripheral.v"
    with pytest.raises(BitmillError, match="this_core_has_64_bit_streams"):
        verilate("bitmill_peripheral", {path.name: path.read_bytes() for path in verilog})
