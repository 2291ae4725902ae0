"""What users stored with the first release opens whole, and gives the same integers."""

import csv
import json
import shutil
import typing
from pathlib import Path

import numpy as np
import pytest
import torch

import bitmill
from bitmill import cpu, golden
from bitmill.model.layer import Op
from support.released import KILLED, layout_digest, own_network, photo_folder

STORED = Path(__file__).with_name("version1")
MODELS = sorted(str(path.relative_to(STORED)) for path in STORED.rglob("*.bml"))


@pytest.mark.parametrize("back_end", [golden, cpu])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_same_integers_in_every_layer(name, back_end):
    model = bitmill.load(STORED / name)
    with np.load((STORED / name).with_suffix(".npz")) as file:
        expected = dict(file)
    x, engine = expected.pop("x"), back_end.Engine(model)
    outputs = engine(x) if len(model.outputs) > 1 else [engine(x)]
    for number, (edge, y) in enumerate(zip(model.outputs, outputs, strict=True)):
        # NumPy's exponential may change in its last bit.
        slack = 0 if edge.activation == "none" else 1e-5
        np.testing.assert_allclose(y, expected.pop(f"arr_{number}"), rtol=slack, atol=slack)
    np.testing.assert_equal({f"layer {k}": v for k, v in engine.trace(x).items()}, expected)


def test_the_models_hold_every_released_op_and_shift():
    ops = [
        op for name in MODELS for layer in bitmill.load(STORED / name).layers for op in layer.ops
    ]
    kinds = {type(op) for op in ops}
    assert len(kinds) == 8 and kinds <= set(typing.get_args(Op))
    affines = [op for op in ops if isinstance(op, bitmill.model.Affine)]
    assert {op.shift for op in affines} == set(range(25))
    assert {shift for op in affines for shift in op.pre_shift} == set(range(16))


def test_a_model_keeps_its_pixel_mapping_its_names_and_its_detector():
    model = bitmill.load(STORED / "edges.bml")
    assert model.classes == ("é", '"<b>')
    assert model.preprocessing == bitmill.Preprocessing(mean=(0.5, 0.4, 0.3), std=0.1, crop=0.875)
    assert bitmill.load(STORED / "ssd.bml").detector.scales == (0.3, 0.6)
    assert bitmill.load(STORED / "faster-rcnn.bml").detector.weights == 63


def losses(path):
    with path.open() as file:
        return [(float(r["train_loss"]), float(r["test_loss"])) for r in csv.DictReader(file)]


def test_a_killed_run_resumes_as_if_it_had_never_stopped(tmp_path):
    run = shutil.copytree(STORED / "killed", tmp_path / "run")
    photos = photo_folder(tmp_path / "photos")
    result = bitmill.train.fit(data=photos, output=run, resume=True, **KILLED)
    assert result.model.classes == ("across", "down") and result.samples == 8
    # Other weights, optimizer state or split would show. Another CPU rounds differently.
    resumed, whole = losses(run / "metrics.csv"), losses(STORED / "uninterrupted.csv")
    assert resumed[0] == whole[0]
    np.testing.assert_allclose(resumed, whole, rtol=0.02)


def test_a_finished_run_gives_its_network_and_can_start_another(tmp_path):
    run = shutil.copytree(STORED / "finished", tmp_path / "run")
    network = bitmill.train.load_network(run, own_network())
    pixels = np.load(run / "model.npz")["x"]
    x = torch.from_numpy(bitmill.load(run / "model.bml").preprocessing(pixels)).permute(0, 3, 1, 2)
    np.testing.assert_allclose(network(x).detach(), np.load(run / "scores.npy"), atol=1e-5)
    options = {"epochs": 1, "progress": False, "recipe": {"learning_rate": 1e-6}}
    result = bitmill.train.fit(own_network(), "digits", start=run, **options)
    assert result.accuracy > 0.8


def test_each_architecture_still_takes_the_tensors_of_its_stored_runs():
    stored = json.loads((STORED / "architectures.json").read_text())
    with torch.device("meta"):
        assert {key: layout_digest(bitmill.zoo.build(*key.split())) for key in stored} == stored
