import json

import numpy as np
import pytest

import bitmill
from support.classifiers import save_image
from support.onnx_graphs import Graph, execute


@pytest.fixture
def network(tmp_path):
    g = Graph(3, 5, 6)
    y = g("Conv", g.quant("x", scale=1 / 64, bits=8), g.weights(4, 3, 3, 3))
    g("MatMul", g("Flatten", g.quant(y)), g.weights(48, 3))
    return g.save(tmp_path / "réseau 1.onnx")


def test_import_run_and_export(command, network, tmp_path):
    model, batch, scores = tmp_path / "net.bml", tmp_path / "x.npy", tmp_path / "y.npy"
    mapping = "--pixel-scale", "1/255", "--mean", "0.5,0.4,0.3", "--std", "0.25"
    result = command("import", network, "-o", model, *mapping, "--json")
    assert result.code == 0 and json.loads(result.out)["exact"] is True
    images = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
    np.save(batch, images)
    assert command("run", model, batch, "--on", "golden", "-o", scores).code == 0
    x = ((images / 255 - [0.5, 0.4, 0.3]) / 0.25).astype(np.float32).transpose(0, 3, 1, 2)
    assert np.array_equal(np.load(scores), execute(network, x)[0])
    assert command("export", model, "--to", "qonnx", "-o", tmp_path / "out.onnx").code == 0
    assert np.array_equal(np.load(scores), execute(tmp_path / "out.onnx", x)[0])


def test_images_are_refused_without_a_mapping(command, network, tmp_path):
    model, batch = tmp_path / "net.bml", tmp_path / "x.npy"
    assert "equal the file's" in command("import", network, "-o", model).out
    np.save(batch, np.zeros((1, 5, 6, 3), np.uint8))
    result = command("run", model, batch, "--on", "golden")
    assert result.code == 2 and "--pixel-scale" in result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", "8x8"], "takes 3×5×6. Leave --size out"),
        (["--size", "large"], "such as 224x224"),
        (["--mean", "0.5"], "need --pixel-scale"),
        (["--pixel-scale", "255"], "give 1/255"),
        (["--pixel-scale", "1/0"], "takes numbers"),
        (["--pixel-scale", "1", "--std", "0"], "positive"),
        (["--pixel-scale", "1", "--mean", "1,2"], "3 channel"),
        (["--pixel-scale", "1/255", "--mean", "128"], "cannot tell black from white"),
    ],
)
def test_bad_mappings(command, network, tmp_path, options, message):
    result = command("import", network, "-o", tmp_path / "net.bml", *options)
    assert result.code == 2 and message in result.err and not (tmp_path / "net.bml").exists()


def test_nothing_is_overwritten_without_force(command, network, tmp_path):
    model = tmp_path / "net.bml"
    bitmill.qonnx.load(network).save(model)
    for arguments in ("import", network), ("export", model, "--to", "qonnx"):
        output = tmp_path / "precious"
        output.write_text("mine")
        assert command(*arguments, "-o", output).code == 2 and output.read_bytes() == b"mine"
        assert command(*arguments, "-o", output, "--force").code == 0
        assert output.read_bytes() != b"mine"


def test_export_for_a_cpu(command, network, tmp_path):
    model, output = tmp_path / "net.bml", tmp_path / "net.o"
    bitmill.qonnx.load(network).save(model)
    result = command("export", model, "--to", "aarch64-linux", "-o", output, "--json")
    assert json.loads(result.out)["files"] == [str(output), str(output.with_suffix(".h"))]
    assert output.read_bytes().startswith(b"\x7fELF")
    result = command("export", model, "--to", "onnx", "-o", tmp_path / "other")
    assert result.code == 2 and "qonnx" in result.err and "aarch64-linux" in result.err


def test_an_exported_model_comes_back_whole(command, tmp_path):
    exported, again = tmp_path / "net.onnx", tmp_path / "net.bml"
    assert command("export", "pretrained:lenet5-tbn", "--to", "qonnx", "-o", exported).code == 0
    result = command("import", exported, "-o", again)
    assert result.code == 0 and "It takes floats" not in result.out
    assert bitmill.load(again) == bitmill.load("pretrained:lenet5-tbn")


@pytest.fixture
def float_network(tmp_path):
    g = Graph(3, 5, 6)
    y = g("Relu", g("Conv", "x", g.random.normal(size=(4, 3, 3, 3)), name="stem"))
    g("MatMul", g("Flatten", y), g.random.normal(size=(48, 3)), name="head")
    return g.save(tmp_path / "float.onnx")


@pytest.mark.parametrize("inputs", [["photos"], ["x.npy"], ["set.npz"], ["photos", "x.npy"]])
def test_calibration_from_each_kind_of_input(command, float_network, tmp_path, monkeypatch, inputs):
    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(256, size=(24, 5, 6, 3), dtype=np.uint8)
    for number, image in enumerate(images):
        save_image(tmp_path / f"photos/{number}.png", image)
    np.save("x.npy", images)
    np.savez(
        "set.npz",
        x_train=images,
        y_train=np.arange(24) % 3,
        x_test=images,
        y_test=np.arange(24) % 3,
    )
    options = [word for name in inputs for word in ("--calibration", name)]
    result = command("import", float_network, "-o", "net.bml", "--pixel-scale", "1/255", *options)
    assert result.code == 0 and "Weights rounded to 8 bits: stem, head." in result.out
    (theirs,) = execute(float_network, (images / 255).astype("f4").transpose(0, 3, 1, 2))
    ours = bitmill.golden.Engine(bitmill.load("net.bml"))(images)
    assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("given", "message"),
    [("nowhere", "no input 'nowhere'"), ("a.png", "--pixel-scale"), ("wrong.npy", "(3, 5, 6)"),
     ("flat.npy", "every value")],
)  # fmt: skip
def test_bad_calibration(command, float_network, tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "a.png", np.zeros((5, 6, 3), np.uint8))
    np.save("wrong.npy", np.ones((2, 7), "f4"))
    np.save("flat.npy", np.ones((2, 3, 5, 6), "f4"))
    result = command("import", float_network, "-o", "net.bml", "--calibration", given)
    assert result.code == 2 and message in result.err and not (tmp_path / "net.bml").exists()
