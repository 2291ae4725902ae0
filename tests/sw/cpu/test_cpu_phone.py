"""What an app needs of an export: a camera's pixels, threads, a check of the processor, JNI."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bitmill
from bitmill import batches, cpu, golden
from bitmill.model import BIPOLAR, WIDE, SumPool, signed
from support import devices
from support.random_models import Builder

EXAMPLE = Path(__file__).parents[3] / "examples" / "phone"
MODES = {
    "GREY": ("L", "L"),
    "RGB": ("RGB", "RGB"),
    "RGBA": ("RGBA", "RGBA"),
    "BGRA": ("RGBA", "BGRA"),
}

READER = """
#include <stdio.h>
#include <stdlib.h>
#include "net.h"

int main(void) {
    static float input[NET_INPUT_SIZE];
    int32_t n[6];
    while (fread(n, sizeof n, 1, stdin)) {
        unsigned char *pixels = (unsigned char *)malloc(n[5]);
        if (!fread(pixels, n[5], 1, stdin)) return 9;
        net_image image = {pixels, n[0], n[1], (size_t)n[2], (net_format)n[3], n[4]};
        int status = net_read_image(&image, input);
        free(pixels);
        if (status) return status;
        fwrite(input, sizeof input, 1, stdout);
    }
    return 0;
}
"""

# There is no JVM for Arm here, so this gives the library the two JNI functions that it calls.
JVM = """
#include <jni.h>
#include <stdio.h>
#include "net.h"

jint Java_example_bitmill_Classifier_run(
    JNIEnv *, jclass, jobject, jint, jint, jint, jint, jobject, jobject, jint);
static char rgba[4 * WIDTH * HEIGHT], workspace[NET_IMAGE_WORKSPACE_BYTES];
static void *address(JNIEnv *env, jobject buffer) { return buffer; }
static jlong capacity(JNIEnv *env, jobject buffer) { return sizeof rgba; }

int main(void) {
    struct JNINativeInterface_ functions =
        {.GetDirectBufferAddress = address, .GetDirectBufferCapacity = capacity};
    JNIEnv env = &functions;
    float scores[NET_OUTPUT_SIZE];
    if (!fread(rgba, sizeof rgba, 1, stdin)) return 9;
    int status = Java_example_bitmill_Classifier_run(
        &env, 0, (jobject)rgba, WIDTH, HEIGHT, 4 * WIDTH, 0,
        (jobject)scores, (jobject)workspace, 3);
    fwrite(scores, sizeof scores, 1, stdout);
    return status;
}
"""


def picture_model(shape, crop, channels_last=False):
    b = Builder(0, shape, signed(8), samples=3)
    b.layer(b.conv(2, (1, 1), signed(8)))
    if channels_last:
        change = {"source_shape": (*shape[1:], shape[0]), "channels_last": True}
        b.input = b.input.model_copy(update=change)
    mean = (0.4, 0.5, 0.6)[: shape[0]]
    return b.model().replace(preprocessing=bitmill.Preprocessing(mean=mean, std=0.22, crop=crop))


def across_then_down(image, size, method, box, resize=Image.Image.resize):
    left, top, right, bottom = box or (0, 0, *image.size)
    narrow = resize(image, (size[0], image.height), method, (left, 0, right, image.height))
    return resize(narrow, size, method, (0, top, size[0], bottom))


def frame(pixels, name, turns, padding):
    """A message for READER, and the picture upright."""
    mode, order = MODES[name]
    image = Image.fromarray(pixels).convert(mode)
    rows = np.frombuffer(image.tobytes("raw", order), np.uint8).reshape(image.height, -1)
    data = np.pad(rows, ((0, 0), (0, padding))).tobytes()[: -padding or None]
    head = [*image.size, rows.shape[1] + padding, list(MODES).index(name), turns, len(data)]
    upright = image.convert("RGB").rotate(-90 * turns, expand=True)
    return np.int32(head).tobytes() + data, upright


@pytest.mark.parametrize(
    "target, shape, crop, channels_last",
    [
        ("x86_64-linux", (3, 24, 300), 0.875, False),
        ("aarch64-linux", (3, 20, 17), None, True),
        ("armv7-linux", (1, 28, 28), 1, False),
    ],
)
def test_a_frame_becomes_what_its_file_would(
    target, shape, crop, channels_last, tmp_path, monkeypatch
):
    model, rng = picture_model(shape, crop, channels_last), np.random.default_rng(0)
    cpu.export(model, target, tmp_path / "net.o")
    (tmp_path / "reader.c").write_text(READER)
    command = devices.build(target, tmp_path, tmp_path / "reader.c", "-O2", "-std=c99", "-pedantic")
    sizes = [shape[1:], (1, 1), (3, 7), (90, 2600), (480, 640), *rng.integers(9, 200, (11, 2))]
    frames = [
        frame(rng.integers(256, size=(*size, 4), dtype=np.uint8), list(MODES)[k % 4], k // 4, k % 3)
        for k, size in enumerate(sizes)
    ]
    messages, images = zip(*frames, strict=True)
    done = subprocess.run(command, input=b"".join(messages), capture_output=True, check=True)
    expected = np.concatenate([batches.as_batch(model, image) for image in images])
    found = np.frombuffer(done.stdout, np.float32).reshape(expected.shape)
    # Pillow rounds between its two passes, and takes them in the other order for some shapes.
    np.testing.assert_allclose(found, expected, rtol=0, atol=1.001 / 255 / 0.22)
    monkeypatch.setattr(Image.Image, "resize", across_then_down)
    np.testing.assert_array_equal(found, batches.as_batch(model, list(images)))
    for head in [0, 4, 16, 1], [4, -1, 16, 1], [4, 4, 11, 1], [4, 4, 16, 4]:
        message = np.int32([*head, 0, 64]).tobytes() + bytes(64)
        assert subprocess.run(command, input=message).returncode == 3


@pytest.mark.parametrize(
    "target, emulator, status",
    [
        ("aarch64-linux-dotprod", "qemu-aarch64 -cpu cortex-a53", 2),
        ("armv7-linux", "qemu-arm -cpu cortex-a15,neon=off", 2),
        ("x86_64-linux", "qemu-x86_64 -cpu SandyBridge", 2),
        ("x86_64-linux", "qemu-x86_64 -cpu Haswell", 0),
        ("x86_64-linux-avx512", "qemu-x86_64 -cpu Haswell", 2),
        ("x86_64-android", "qemu-x86_64 -cpu qemu64", 0),
    ],
)
def test_a_processor_that_lacks_the_instructions_gets_an_error(target, emulator, status, tmp_path):
    model = picture_model((3, 4, 4), None)
    x = np.zeros((1, 3, 4, 4), np.float32)
    assert devices.run_exported(model, x, target, tmp_path, emulator.split())[0] == status


def test_two_models_share_a_cpp_program_and_one_needs_no_library(tmp_path):
    devices.require("x86_64-linux")
    for name in "net", "other":
        cpu.export(picture_model((3, 4, 4), 0.9), "x86_64-linux", tmp_path / f"{name}.o")
    (tmp_path / "both.cpp").write_text(
        '#include "net.h"\n#include "other.h"\n'
        'extern "C" int _start(float *x) { return net_run(x, x, 1, x) + other_run(x, x, 1, x); }'
    )
    options = ["-Wall", "-Wextra", "-Wconversion", "-Werror", "-nostdlib", "-fno-exceptions"]
    command = [devices.tool("g++"), *options, "-static", "both.cpp", "net.o", "other.o"]
    subprocess.run(command, cwd=tmp_path, check=True)


@cache
def app_model():
    """Large enough to be worth three threads."""
    b = Builder(0, (3, 64, 48), signed(8), samples=3)
    b.layer(b.conv(64, (7, 7), signed(8), padding=(3, 3, 3, 3)), quantize=BIPOLAR)
    b.layer(b.conv(64, (3, 3), BIPOLAR), affine=WIDE)
    b.layer(SumPool(kernel=(62, 46), stride=(1, 1)))
    return b.model().replace(preprocessing=bitmill.Preprocessing(mean=0.5, std=0.004, crop=0.875))


def build_example(folder, *definitions):
    """Returns a photo, its scores and the JDK."""
    app_model().save(folder / "net.bml")
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    java = Path(shutil.which(devices.tool("javac"))).resolve().parents[1]
    environment = os.environ | {"PATH": search, "JAVA_HOME": str(java)}
    configure = ["-S", EXAMPLE, "-B", folder, f"-DMODEL={folder / 'net.bml'}", *definitions]
    for arguments in configure, ["--build", folder]:
        subprocess.run([devices.tool("cmake"), *arguments], env=environment, check=True)
    assert int(re.search(r"MAX_THREADS (\d+)", (folder / "net.h").read_text())[1]) >= 3
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype="u1"))
    return photo, golden.Engine(app_model())(photo).ravel(), java


def test_the_example_in_a_desktop_jvm(tmp_path):
    devices.require("x86_64-linux")
    photo, _, java = build_example(tmp_path)
    subprocess.run([java / "bin/javac", "-d", tmp_path, *EXAMPLE.glob("*.java")], check=True)
    command = [java / "bin/java", "-Djava.library.path=.", "example.bitmill.Main", "photo.png"]
    for picture in photo, photo.convert("L"):
        picture.save(tmp_path / "photo.png")
        printed = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
        scores = golden.Engine(app_model())(picture).ravel()
        np.testing.assert_array_equal(np.float32(json.loads(printed)), scores)


def test_the_examples_arm_library(tmp_path):
    devices.require("aarch64-linux")
    compiler = "aarch64-linux-gnu-gcc"
    photo, scores, java = build_example(
        tmp_path, f"-DCMAKE_C_COMPILER={compiler}", "-DBITMILL_TARGET=aarch64-android-dotprod"
    )
    (tmp_path / "jvm.c").write_text(JVM)
    options = [f"-I{java}/include", f"-I{java}/include/linux", "-DWIDTH=120", "-DHEIGHT=90"]
    link = ["-L.", "-lclassifier", f"-Wl,-rpath={tmp_path}", "-o", "jvm"]
    subprocess.run([compiler, *options, "jvm.c", *link], cwd=tmp_path, check=True)
    command = [
        "qemu-aarch64",
        "-L",
        "/usr/aarch64-linux-gnu",
        "-cpu",
        "cortex-a76",
        tmp_path / "jvm",
    ]
    rgba = photo.convert("RGBA").tobytes()
    printed = subprocess.run(command, input=rgba, capture_output=True, check=True).stdout
    np.testing.assert_array_equal(np.frombuffer(printed, np.float32), scores)
