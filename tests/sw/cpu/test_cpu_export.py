"""Exported objects, linked into C programs. The Arm ones run under qemu-user."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bitmill
from bitmill import BitmillError, cpu, golden
from bitmill.cpu import lowering
from bitmill.cpu.runtime import native
from bitmill.model import Output, Rounding
from support import classifiers, devices, kernel_cases, random_models

RUNNABLE = [target for target in cpu.TARGETS if re.match(r".*linux|x86_64-android|armv7", target)]


def assert_same(model, x, target, folder):
    expected = golden.Engine(model)(x)
    status, outputs = devices.run_exported(model, x, target, folder)
    assert status == 0
    np.testing.assert_equal(outputs, list(expected) if len(outputs) > 1 else [expected])


def whole_network(architecture, method):
    """A converted zoo network whose every layer is an output."""
    import torch

    torch.manual_seed(0)
    shape, x = (3, 32, 32), torch.randn(4, 3, 32, 32)
    network = bitmill.zoo.build(architecture, method, shape=shape)
    with torch.no_grad():
        for _ in range(8):
            network(x)
    model = bitmill.convert(network.eval(), x)
    outputs = [
        Output(
            layer=name, scale=np.ones(t.channels), bias=np.zeros(t.channels), source_shape=t.shape
        )
        for name, t in list(model.types.items())[1:]
    ]
    return model.replace(outputs=outputs), x[:2].numpy()


@pytest.mark.parametrize(
    "network, target",
    list(
        zip(
            [("resnet20", "bireal"), ("simplenet", "tbn"), ("cnv", "dorefa")],
            devices.ARM_TARGETS,
            strict=True,
        )
    ),
    ids=devices.ARM_TARGETS,
)
def test_whole_networks_on_neon(network, target, tmp_path):
    assert_same(*whole_network(*network), target, tmp_path)


@pytest.mark.parametrize("seed, target", list(enumerate(RUNNABLE)))
def test_random_models(seed, target, tmp_path):
    assert_same(*random_models.graph(200 + seed, 70), target, tmp_path)


@pytest.mark.parametrize("target", ["x86_64-linux", "armv7-linux"])
def test_endings_and_the_status(target, tmp_path):
    builder = kernel_cases.CASES["curve"]()
    model = builder.model()
    outputs = [
        model.outputs[0].model_copy(
            update={"activation": name, "axis": axis, "scale": np.full(37, scale, "f")}
        )
        for name, axis in [("softmax", None), ("softmax", 0), ("log_softmax", 1), ("sigmoid", None)]
        for scale in (0.01, 50)
    ]
    rounding = Rounding(step=0.3, low=-9, high=200)
    exact = [
        model.outputs[0].model_copy(update={"activation": "relu"}),
        model.outputs[0].model_copy(update={"rounding": rounding}),
    ]
    model = model.replace(outputs=outputs + exact)
    status, results = devices.run_exported(model, builder.x, target, tmp_path)
    assert status == 0
    for result, edge in zip(results, outputs, strict=False):
        plain = model.replace(outputs=[edge.model_copy(update={"activation": "none"})])
        expected = edge.activate(golden.Engine(plain)(builder.x).astype(np.float64))
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-8)
    np.testing.assert_equal(results[-2:], list(golden.Engine(model)(builder.x)[-2:]))
    builder.x[2, 1, 1, 1] = np.nan
    assert devices.run_exported(model, builder.x, target, tmp_path)[0] == 1


@pytest.mark.parametrize("target", cpu.TARGETS)
def test_an_object_defines_two_symbols_and_needs_none(target, tmp_path):
    model = kernel_cases.CASES["flattened"]().model()
    model = model.replace(outputs=[model.outputs[0].model_copy(update={"activation": "softmax"})])
    path, _ = cpu.export(model, target, tmp_path / "3 réseaux" / "2nd nét.o")
    assert path.read_bytes()[:4] == (b"\xcf\xfa\xed\xfe" if "ios" in target else b"\x7fELF")
    listing = subprocess.run(
        [devices.tool("llvm-nm"), "--extern-only", path], capture_output=True, text=True, check=True
    )
    symbols = [line.split()[-2:] for line in listing.stdout.splitlines()]
    name = "_" * ("ios" in target) + "model_2nd_n_t_run"
    assert symbols == [["T", name], ["T", f"{name}_part"]]


def test_the_neon_cell_is_four_instructions_with_no_move_or_spill():
    triple, isa, _ = cpu.TARGETS["aarch64-linux"]
    model = kernel_cases.CASES["deep"]().model()
    text = lowering.generate(model, isa, model.outputs).text
    blocks = native.compile_module(text, isa, triple, assembly=True).decode().split("\n.LBB")
    loop = max(blocks, key=lambda block: block.count("bsl")).split("\tb.")[0]
    counts = Counter(re.findall(r"^\t(\w+)\t(?:v\d|.*\bsp\b)", loop, re.MULTILINE))
    assert counts == dict.fromkeys(["eor", "bsl", "cnt", "add"], 12)


@pytest.mark.parametrize("target", ["x86_64-linux", "aarch64-linux"])
def test_the_c_example(target, tmp_path):
    names = ['a "quote" \\ */ ??/\n%s', "é1 猫", "#include <x>"]
    preprocessing = bitmill.Preprocessing(pixel_scale=1 / 510, mean=(-0.1,), std=(1.0, 1.25, 1.5))
    model = classifiers.channel_sums(classes=names, preprocessing=preprocessing)
    cpu.export(model, target, tmp_path / "net.o")
    source = Path(__file__).parents[3] / "examples" / "classify.c"
    command = devices.build(target, tmp_path, source, "-std=c99", "-pedantic")
    for colour, name in enumerate(names):
        pixels = np.random.default_rng(colour).integers(30, size=(4, 6, 3), dtype=np.uint8)
        pixels[..., colour] += 200
        Image.fromarray(pixels).save(tmp_path / "image.ppm")
        image = (tmp_path / "image.ppm").read_bytes()
        printed = subprocess.run(command, input=image, capture_output=True, check=True).stdout
        score = golden.Engine(model)(pixels)[0, colour]
        assert printed.decode() == f"class {colour}, score {score:.9g}: {name}\n"
    assert subprocess.run(command, input=image[:-1], capture_output=True).returncode == 2


def test_nothing_is_overwritten_without_force(tmp_path):
    model = classifiers.channel_sums()
    (tmp_path / "net.h").write_text("mine")
    with pytest.raises(BitmillError, match=r"net\.h.*already exists"):
        cpu.export(model, "arm64-ios", tmp_path / "net.o")
    assert (tmp_path / "net.h").read_text() == "mine"
    assert not (tmp_path / "net.o").exists()
    cpu.export(model, "arm64-ios", tmp_path / "net.o", force=True)
    assert "net_run" in (tmp_path / "net.h").read_text()


@pytest.mark.parametrize(
    "target, name, message",
    [
        ("riscv", "net.o", "aarch64-linux"),
        ("arm64-ios", "net.h", "object"),
        ("arm64-ios", "", "object"),
        ("aarch64-android", "net.so", "cc -shared"),
        ("x86_64-linux", "libnet.SO.1", "cc -shared"),
    ],
)
def test_mistakes_are_named(target, name, message, tmp_path):
    with pytest.raises(BitmillError, match=message):
        cpu.export(classifiers.channel_sums(), target, tmp_path / name, force=True)
