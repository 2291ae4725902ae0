import json

import numpy as np
import pytest
from PIL import Image

import bitmill
from bitmill.model import Ternarize, odd, unsigned


def test_json_reports_the_accuracy_that_eval_finds(command, tmp_path):
    options = ("--method", "dorefa", "--bits", "2,3,8", "--epochs", 2, "--json")
    trained = command("train", "mlp", "--data", "digits", "-o", tmp_path, *options)
    assert trained.code == 0
    assert "epoch 2/2" in trained.err
    report = json.loads(trained.out)
    evaluated = json.loads(command("eval", report["model"], "--data", "digits", "--json").out)
    assert report["accuracy"] == evaluated["accuracy"] > 0.8
    model = bitmill.load(report["model"])
    assert model.layers[1].gather.weights.encoding == odd(2)
    assert model.types[model.layers[1].source].encoding == unsigned(3)


def test_a_folder_of_photos_with_a_recipe_file(command, tmp_path):
    rng = np.random.default_rng(0)
    for name, low in ("dark", 0), ("light [1]", 150):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(15):
            pixels = rng.integers(low, low + 100, (20 + index, 30, 3), np.uint8)
            Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{index}.png")
    (tmp_path / "r.toml").write_text("epochs = 50\n[method]\nactivation = 'prelu'\n")
    trained = command(
        *("train", "resnet20", "--data", tmp_path / "photos", "-o", tmp_path / "run"),
        *("--recipe", tmp_path / "r.toml", "--epochs", 4, "--size", "10x12", "--grey"),
        *("--delta", "sample"),
    )
    assert trained.code == 0
    assert "100.00% on 6 test samples, after 4 epochs" in trained.out
    model = bitmill.load(tmp_path / "run" / "model.bml")
    assert (model.input.shape, model.classes) == ((1, 10, 12), ("dark", "light [1]"))
    assert any(isinstance(layer.quantize, Ternarize) for layer in model.layers)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lenet", "Did you mean 'lenet5'"),
        ("mlp --method tnb", "'tbn'"),
        ("mlp --bits 1", "--bits is written like"),
        ("mlp --bits 2,2", "setting of dorefa"),
        ("mlp --delta fixed", "'frozen' or 'sample'"),
        ("mlp --size 0x4", "--size is written like"),
        ("mlp --epochs 0", "epochs"),
        ("mlp --seed -1", "seed"),
        ("mlp --device cuda:99", "no device 'cuda:99'"),
        ("mlp --recipe tbn-lenet", "Did you mean 'tbn-lenet5'"),
        ("mlp --teacher nowhere", "not a finished training run"),
        ("mlp --board generic", "Leave --board out"),
        ("mlp --size 99999x99999", "Check --size"),
        ("mlp --resume --force", "Choose one"),
    ],
)
def test_mistakes_exit_2_and_write_nothing(command, tmp_path, arguments, message):
    refused = command("train", *arguments.split(), "--data", "digits", "-o", tmp_path / "run")
    assert (refused.code, refused.out) == (2, "")
    assert message in refused.err
    assert not (tmp_path / "run").exists()
