"""The header's path from pixels to a class: against golden, and with no floating point."""

import subprocess

import numpy as np
import pytest

import bitmill_hw
from bitmill import golden
from bitmill.model import BIPOLAR, INPUT, Input, Preprocessing, signed, unsigned
from bitmill_hw import driver
from bitmill_hw.header import c_header
from support import designs
from support.classifiers import channel_sums
from support.devices import tool
from support.random_models import Builder
from support.soc import output_stream

COUNT = 5
FREESTANDING = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-ffreestanding", "-c"
INTEGERS = """
#include "model.h"
const int shift = BITMILL_SCORE_SHIFT;
void classify(const uint8_t *pixels, bitmill_word *input, const bitmill_bus *bus,
              bitmill_word *output, int64_t *results) {
  bitmill_pack_pixels(pixels, 5, input);
  if (bus) bitmill_run(bus, input, output, bitmill_batches(5));
  for (size_t sample = 0; sample < 5; sample++) {
    for (size_t k = 0, area = bitmill_outputs->area; k < BITMILL_OUTPUT_SIZE; k++)
      *results++ = bitmill_score(output, 0, sample, k / area, k % area);
    *results++ = (int64_t)bitmill_best(output, sample);
  }
}
"""
# Reads pixels and an output stream; writes the input stream, the results and the shift.
MAIN = """
#include <stdio.h>
#include "integers.c"
enum { BATCHES = (5 + BITMILL_BATCH - 1) / BITMILL_BATCH };
static uint8_t pixels[5][BITMILL_HEIGHT][BITMILL_WIDTH][BITMILL_COLOURS];
static bitmill_word input[BATCHES * BITMILL_INPUT_WORDS], output[BATCHES * BITMILL_OUTPUT_WORDS];
static int64_t results[5 * (BITMILL_OUTPUT_SIZE + 1)];
int main(void) {
  if (!fread(pixels, sizeof pixels, 1, stdin) || !fread(output, sizeof output, 1, stdin)) return 1;
  memset(input, 0xa5, sizeof input);
  classify((const uint8_t *)pixels, input, NULL, output, results);
  fwrite(input, sizeof input, 1, stdout);
  fwrite(results, sizeof results, 1, stdout);
  printf("%d", shift);
}
"""
RGB = Preprocessing(mean=(0.49, 0.48, 0.45), std=(0.25, 0.24, 0.26))
GREY = Preprocessing(mean=0.13, std=0.31)
# The source's shape, whether its channels come last, the model's shape, and the pixels' shape.
EDGES = {
    "rgb": ((3, 4, 5), False, (3, 4, 5), (4, 5, 3)),
    "channels_last": ((4, 5, 3), True, (3, 4, 5), (4, 5, 3)),
    "flattened_planes": ((3, 4, 5), False, (60, 1, 1), (4, 5, 3)),
    "flattened_pixels": ((4, 5, 3), False, (60, 1, 1), (4, 5, 3)),
    "grey": ((1, 5, 7), False, (1, 5, 7), (5, 7, 1)),
    "vector": ((36,), False, (36, 1, 1), (6, 6, 1)),
}


def classifier(seed, kind):
    """Each input channel has a quantizer of its own, and each class a scale and a bias."""
    source, last, shape, image = EDGES[kind]
    encoding = [signed(8), BIPOLAR, unsigned(3), signed(4)][seed % 4]
    builder = Builder(seed, shape, encoding)
    builder.layer(builder.conv(6, (shape[1], max(1, shape[2] - 1)), signed(8)))
    model, rng = builder.model(), builder.rng
    if seed % 3 == 0 and encoding.step == 1:
        quantizer = {"multiplier": rng.uniform(0.3, 0.6, shape[0]) * encoding.high}
    else:
        quantizer = {"levels": np.sort(rng.uniform(-0.4, 2, (shape[0], encoding.count - 1)))}
    edge = Input(
        source_shape=source, channels_last=last, shape=shape, encoding=encoding, **quantizer
    )
    scale, bias = rng.normal(size=(2, 6)) * 10.0 ** rng.integers(-2, 2, (2, 6))
    output = model.outputs[0].model_copy(
        update={"scale": np.float32(scale), "bias": np.float32(bias)}
    )
    model = model.replace(input=edge, outputs=[output], preprocessing=RGB if image[2] > 1 else GREY)
    return model, rng.integers(256, size=(COUNT, *image), dtype=np.uint8)


def write_sources(model, design, folder):
    program = bitmill_hw.compile_model(model, design)
    for name, text in ("model.h", c_header(model, program)), ("integers.c", INTEGERS):
        (folder / name).write_text(text)
    return program


def through_c(model, pixels, design, folder):
    """C's scores, as floats, and its classes. Checks its packing."""
    program, engine = write_sources(model, design, folder), golden.Engine(model)
    subprocess.run([tool("cc"), "-xc", "-"], input=MAIN.encode(), cwd=folder, check=True)
    stream = output_stream(model, program, engine.trace(pixels))
    reply = subprocess.check_output([folder / "a.out"], input=pixels.tobytes() + stream)
    packed = driver._pack(program, {INPUT: engine.quantize(pixels)}, slice(None))[INPUT].tobytes()
    assert reply[: len(packed)] == packed
    size = COUNT * (model.types[model.outputs[0].layer].size + 1)
    results = np.frombuffer(reply, np.int64, size, len(packed)).reshape(COUNT, -1)
    return results[:, :-1] / 2.0 ** int(reply[len(packed) + 8 * size :]), results[:, -1]


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(EDGES)))
def test_pixels_give_goldens_scores_and_classes_exactly(tmp_path, seed, kind):
    model, pixels = classifier(seed, kind)
    design = designs.EXTERNAL if seed % 2 else designs.ROOMY
    scores, classes = through_c(model, pixels, design, tmp_path)
    expected = golden.Engine(model)(pixels).reshape(COUNT, -1)
    np.testing.assert_array_equal(scores, expected)
    np.testing.assert_array_equal(classes, expected.argmax(1))


def test_scores_that_tie_only_as_floats_give_the_first_class(tmp_path):
    model, pixels = channel_sums(), np.zeros((COUNT, 4, 6, 3), np.uint8)
    pixels[:, 0, 0, 2] = 0, 1, 4, 5, 12
    ending = {"bias": np.float32([0, 2**26, 2**26])}
    model = model.replace(outputs=[model.outputs[0].model_copy(update=ending)])
    scores, classes = through_c(model, pixels, designs.ROOMY, tmp_path)
    np.testing.assert_array_equal(scores, golden.Engine(model)(pixels))
    assert classes.tolist() == [1, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("compiler", "options"),
    [
        ("aarch64-linux-gnu-gcc", ["-mgeneral-regs-only"]),
        ("aarch64-linux-gnu-gcc", ["-mgeneral-regs-only", "-O2", "-DBITMILL_NO_FLOAT"]),
        ("riscv64-unknown-elf-gcc", ["-march=rv32im", "-mabi=ilp32", "-O2"]),
    ],
)
def test_that_path_needs_no_floating_point_and_no_library(tmp_path, compiler, options):
    write_sources(classifier(0, "flattened_planes")[0], designs.EXTERNAL, tmp_path)
    subprocess.run(
        [tool(compiler), *FREESTANDING, *options, "integers.c"], cwd=tmp_path, check=True
    )
    missing = subprocess.check_output(
        [compiler.replace("gcc", "nm"), "-u", tmp_path / "integers.o"]
    )
    assert missing == b""


def test_a_model_without_preprocessing_says_why_it_takes_no_pixels(tmp_path):
    write_sources(channel_sums(preprocessing=None), designs.ROOMY, tmp_path)
    check = subprocess.run([tool("cc"), "-c", "integers.c"], cwd=tmp_path, capture_output=True)
    assert check.returncode and b"takes_only_floats" in check.stderr
