"""`inspect`, `run` and `eval`."""

import json
import subprocess
import sys

import numpy as np
import pytest

from bitmill import golden
from bitmill.model import BIPOLAR, TERNARY, signed, unsigned
from support import random_models
from support.classifiers import COLOURS, channel_sums, colour_folder, save_image, tinted

ENGINES = ["golden", "cpu"]


@pytest.fixture(autouse=True)
def colours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    channel_sums(classes=COLOURS).save("colours.bml")
    np.save("x.npy", tinted([2, 0]))


def test_inspect_counts_by_hand(command):
    builder = random_models.Builder(0, (3, 8, 8), unsigned(8))
    first = builder.conv(4, (3, 3), signed(8), padding=(1, 1, 1, 1))
    builder.layer(first, quantize=TERNARY, pool={"kernel": (2, 2), "stride": (2, 2)})
    builder.layer(builder.conv(10, (4, 4), BIPOLAR))
    builder.model().save("net.bml")
    report = json.loads(command("inspect", "net.bml", "--json").out)
    assert report["products_by_bits"] == {"W1A2": 640, "W8A8": 4 * 27 * 64}
    assert report["binary_products"] == 2 * 640 + 64 * 4 * 27 * 64
    # Each of the first layer's 4 filters has 8 bit planes of 27 bits, in 4 bytes.
    assert (report["weights"], report["weight_bytes"]) == (108 + 640, 4 * 8 * 4 + 80)
    assert [(x["ops"], x["shape"], x["accumulator_bits"]) for x in report["layers"]] == [
        (["conv 3×3", "threshold", "max pool 2×2/2"], [4, 4, 4], 21),  # 27 × 255 × -128
        (["dense"], [10, 1, 1], 8),  # ±64
    ]
    assert "640 at W1A2" in command("inspect", "net.bml").out


@pytest.mark.parametrize("seed", range(8))
def test_inspect_lists_every_layer(command, seed):
    model, _ = random_models.graph(seed, channels=8, size=6)
    model.save("net.bml")
    rows = command("inspect", "net.bml").out.splitlines()[2 : 2 + len(model.layers)]
    assert [row.split()[0] for row in rows] == [layer.name for layer in model.layers]


@pytest.mark.parametrize("on", ENGINES)
def test_run_predicts_and_saves(command, tmp_path, on):
    save_image(tmp_path / "a.png", tinted([1])[0])
    result = command("run", "colours.bml", "x.npy", "a.png", "--on", on, "-o", "y.npy", "--json")
    sums = np.concatenate([tinted([2, 0]), tinted([1])]).sum(axis=(1, 2)).astype(np.float32)
    assert json.loads(result.out)["predictions"] == [
        {"input": "x.npy[0]", "class": 2, "label": "blue", "score": sums[0, 2]},
        {"input": "x.npy[1]", "class": 0, "label": "red", "score": sums[1, 0]},
        {"input": "a.png", "class": 1, "label": "green", "score": sums[2, 1]},
    ]
    np.testing.assert_array_equal(np.load("y.npy"), sums, strict=True)


def test_class_names_stay_text(command):
    channel_sums(classes=("[bold]a", "b", "[/c]\x1b[2J")).save("odd.bml")
    for arguments in ("run", "odd.bml", "x.npy", "--on", "golden"), ("inspect", "odd.bml"):
        out = command(*arguments).out
        assert "[bold]a" in out and r"[/c]\x1b[2J" in out


def test_run_keeps_an_existing_output(command, tmp_path):
    (tmp_path / "y.npy").write_text("mine")
    arguments = ("run", "colours.bml", "x.npy", "--on", "golden", "-o", "y.npy")
    assert command(*arguments).code == 2 and (tmp_path / "y.npy").read_text() == "mine"
    assert command(*arguments, "--force").code == 0 and np.load("y.npy").shape == (2, 3)


def test_several_outputs_need_an_npz(command):
    model, x = random_models.graph(1, channels=8, size=6)
    model.save("two.bml")
    np.save("x.npy", x)
    assert ".npz" in command("run", "two.bml", "x.npy", "-o", "y.npy").err
    assert command("run", "two.bml", "x.npy", "--on", "golden", "-o", "y.npz").code == 0
    with np.load("y.npz") as saved:
        for found, expected in zip(saved.values(), golden.Engine(model)(x), strict=True):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("on", ENGINES)
def test_eval(command, tmp_path, on):
    colour_folder(tmp_path / "set", ("red", "blue", "green"))
    arguments = ("eval", "colours.bml", "--data", "set", "--on", on)
    report = json.loads(command(*arguments, "--split", "all", "--json").out)
    assert (report["accuracy"], report["samples"]) == (1 / 3, 15)
    assert "33.33% (top-5 100.00%) on 3 samples" in command(*arguments).out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("inspect missing.bml", "no model file"),
        ("inspect x.npy", "not a whole .bml"),
        ("run colours.bml missing.png --on golden", "no input 'missing.png'"),
        ("run colours.bml x.npy --design d", "--on sim"),
        ("run colours.bml x.npy -o . --force", "is a folder"),
        ("run colours.bml x.npy -o y.csv", "must end in .npy or .npz"),
        ("run colours.bml x.npy -o x.npy/y.npy", "'x.npy' is a file, not a folder"),
        ("export colours.bml --to qonnx -o . --force", "is a folder"),
        ("simulate colours.bml --samples 1000000000000000", "more memory"),
        ("simulate colours.bml --waves a --report a", "the same file"),
        ("eval colours.bml --data x.npy --on golden", "not an .npz"),
    ],
)
def test_mistakes_exit_2(command, arguments, cause):
    result = command(*arguments.split(), "--json")
    assert (result.code, result.out) == (2, "") and cause in result.err


def test_running_imports_neither_torch_nor_amaranth():
    script = (
        "import sys; from bitmill_cli.main import app;"
        "app(['run', 'colours.bml', 'x.npy', '--json'], standalone_mode=False);"
        "print({'torch', 'amaranth'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")


def test_a_runs_folder_points_to_its_model(command, tmp_path):
    channel_sums().save(tmp_path / "run" / "model.bml")
    assert "Did you mean 'run/model.bml'" in command("inspect", "run").err
