import csv
import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bitmill
from bitmill import BitmillError, golden
from bitmill.evaluation import evaluate
from bitmill.nn import QuantLayer, quantize
from bitmill.train import fit, load_network
from bitmill.train.loop import Trainer
from bitmill.train.runs import RunFolder


def quick(output=None, network="mlp", **options):
    return fit(network, "digits", output, **{"epochs": 2, "progress": False} | options)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    quick(folder, method="float", epochs=4)
    return folder


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(Trainer, "epoch", lambda *_: pytest.fail("training began"))


class Own(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
        )
        self.scores = nn.Linear(256, classes)

    def forward(self, x):
        x = self.features(x)
        return self.scores(x.view(x.size(0), -1))


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_lenet5_learns_the_digits(seed):
    result = quick(network="lenet5", method="tbn", epochs=10, seed=seed)
    assert result.accuracy >= 0.97
    assert result.agreement >= 0.99


@pytest.mark.parametrize(
    "method", ["xnor", "bireal", "twn", {"name": "dorefa", "bits": (1, 2, 4)}], ids=str
)
def test_other_methods_learn(method):
    result = quick(method=method, epochs=5)
    assert result.accuracy >= 0.93
    assert result.agreement >= 0.98


def test_a_run_folder_holds_what_the_result_reports(tmp_path):
    result = quick(tmp_path)
    model = bitmill.load(tmp_path / "model.bml")
    assert model == result.model
    measured = evaluate(golden.Engine(model), "digits")
    assert (measured.accuracy, measured.top5) == (result.accuracy, result.top5)
    assert json.loads((tmp_path / "report.json").read_text())["accuracy"] == result.accuracy
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [row["epoch"] for row in rows] == ["1", "2"]
    assert 0.1 < float(rows[1]["ternary_zeros"]) < 0.5
    assert float(rows[1]["test_top5"]) >= float(rows[1]["test_top1"]) > 0.8

    test = bitmill.data.load("digits").test
    images = torch.from_numpy(model.preprocessing(test.read())).permute(0, 3, 1, 2)
    predictions = load_network(tmp_path)(images).argmax(1).numpy()
    assert (predictions == test.labels).mean() == result.torch_accuracy


def test_a_seed_fixes_the_run_and_leaves_the_callers_generator_alone():
    torch.manual_seed(5)
    before = torch.get_rng_state()
    first = quick(epochs=1).model
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(6)
    assert first == quick(epochs=1).model != quick(epochs=1, seed=1).model


def test_resuming_gives_the_model_of_an_uninterrupted_run(tmp_path, monkeypatch):
    recipe = {"shift": 1, "pretrain": 0.34, "batch_size": 256}
    method = {"name": "dorefa", "bits": (1, 2, 4)}
    options = {"network": "simplenet", "epochs": 3, "recipe": recipe, "method": method}
    whole = quick(**options)
    step, steps = Trainer.step, []

    def dying(*arguments):
        steps.append(None)
        if len(steps) == 13:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", dying)
    with pytest.raises(KeyboardInterrupt):
        quick(tmp_path, **options)
    assert not (tmp_path / "model.bml").exists()
    with pytest.raises(BitmillError, match="began with seed = 0, not 1"):
        quick(tmp_path, resume=True, seed=1, **options)
    assert quick(tmp_path, resume=True, **options).model == whole.model
    assert len(steps) == 13 + 5


def test_resuming_refuses_other_data_another_teacher_and_other_quantizers(tmp_path, teacher):
    digits = bitmill.data.load("digits")
    x, y = digits.train.read()[:200], digits.train.labels[:200]

    def run(x=x, bits=2, teacher=teacher, **options):
        network = quantize(Own(), "dorefa", bits=(bits, 2))
        options |= {"teacher": teacher, "epochs": 1, "progress": False}
        return fit(network, ((x, y), (x[:20], y[:20])), tmp_path, **options)

    first, changed = run(), x.copy()
    changed[137, 0, 0] += 1
    for options, message in (
        ({"x": changed}, "other data"),
        ({"teacher": Own()}, "another teacher"),
        ({"bits": 3}, "other quantizers"),
    ):
        with pytest.raises(BitmillError, match=message):
            run(resume=True, **options)
    assert run(resume=True).accuracy == first.accuracy


def test_a_run_of_version_1_resumes_with_its_own_split_and_layout(tmp_path):
    """The release wrote that checkpoint, and the test figures below when it was left to finish."""
    digits = bitmill.data.load("digits").train
    np.savez(tmp_path / "d.npz", x_train=digits.read().reshape(-1, 64), y_train=digits.labels)
    (tmp_path / "run").mkdir()
    shutil.copy(Path(__file__).parent / "version1.pt", tmp_path / "run" / "checkpoint.pt")
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    options = {"epochs": 3, "recipe": {"precision": "float32"}, "progress": False}
    result = fit(network, tmp_path / "d.npz", tmp_path / "run", resume=True, **options)
    assert (result.samples, result.torch_accuracy) == (287, pytest.approx(0.8083, abs=0.004))
    assert result.model.input.source_shape == (1, 8, 8)
    measured = evaluate(golden.Engine(result.model), tmp_path / "d.npz")
    assert (measured.samples, measured.accuracy) == (result.samples, result.accuracy)


def test_features_are_numbers_whatever_their_type_or_unit():
    random = np.random.default_rng(0)
    y = np.arange(600) % 4
    x = np.clip(random.normal(128 + 25 * random.normal(size=(4, 49))[y], 30), 0, 255).astype("u1")
    for given in x, x * np.logspace(-6, 4, 49):
        result = fit("mlp", (given, y), epochs=2, progress=False)
        assert result.accuracy > 0.95 and result.model.input.source_shape == (49,)
        assert (golden.Engine(result.model)(given).argmax(1) == y).mean() > 0.95


@pytest.mark.parametrize(
    ("network", "last"), [("lenet5", False), ("resnet20", True), (None, False)]
)
def test_signals_get_one_dimensional_convolutions(network, last):
    y, length = np.arange(160) % 2, 32 if network else 12
    phase = np.random.default_rng(0).uniform(0, 7, (160, 2, 1))
    x = (3000 * np.sin(np.arange(length) * (0.4 + y[:, None, None]) + phase)).astype("i2")
    x = x.transpose(0, 2, 1) if last else x
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 16, 5), nn.BatchNorm1d(16), nn.ReLU(), nn.AdaptiveAvgPool1d(1)
    own = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2))
    result = fit(network or own, (x, y), epochs=3, recipe={"batch_size": 16}, progress=False)
    assert result.model.input.shape == (2, 1, length)
    assert (golden.Engine(result.model)(x).argmax(1) == y).mean() > 0.9


def test_nothing_is_overwritten_unasked(tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    (tmp_path / "notes.txt").write_text("mine")
    for resume in False, True:
        with pytest.raises(BitmillError, match=r"metrics\.csv' already exists"):
            quick(tmp_path, resume=resume)
    first = quick(tmp_path, force=True, epochs=1)
    with pytest.raises(BitmillError, match="--resume"):
        quick(tmp_path)
    with pytest.raises(BitmillError, match="Did you mean"):
        quick(tmp_path, force=True, recipe={"epoch": 1})
    with RunFolder(tmp_path).locked(), pytest.raises(BitmillError, match="another process"):
        quick(tmp_path, force=True)
    assert bitmill.load(first.path) == first.model
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_damaged_or_foreign_checkpoint_is_refused(tmp_path, teacher):
    whole, path = (teacher / "checkpoint.pt").read_bytes(), tmp_path / "checkpoint.pt"
    torch.save(nn.ReLU(), path)
    for content in path.read_bytes(), b"", b"hello", whole[:100], whole[: len(whole) // 2]:
        path.write_bytes(content)
        with pytest.raises(BitmillError, match="damaged"):
            quick(tmp_path, resume=True)


def test_bireals_three_stages(tmp_path, monkeypatch):
    step, relaxed = Trainer.step, []

    def watched(trainer, *arguments):
        relaxed.append(trainer.layers[0].relaxed)
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", watched)
    result = quick(tmp_path, method="bireal", epochs=4)
    assert relaxed == [True] * 16 + [False] * 48
    layers = [m for m in load_network(tmp_path).modules() if isinstance(m, QuantLayer)]
    assert layers and all((layer.weight.abs() == 1).all() for layer in layers)
    assert result.accuracy > 0.9


def test_a_student_learns_from_its_teacher_alone(tmp_path, teacher):
    digits = bitmill.data.load("digits")
    wrong = np.random.default_rng(0).permutation(digits.train.labels)
    arrays = {"x_train": digits.train.read(), "y_train": wrong}
    np.savez(tmp_path / "d.npz", **arrays, x_test=digits.test.read(), y_test=digits.test.labels)
    options = {"epochs": 3, "recipe": {"distillation": 1}, "progress": False}
    assert fit("mlp", tmp_path / "d.npz", teacher=teacher, **options).accuracy > 0.9
    with pytest.raises(BitmillError, match="trained with shape"):
        quick(teacher=teacher, size=(9, 9))


def test_a_run_starts_from_anothers_weights_with_a_new_method(teacher):
    frozen = {"learning_rate": 1e-9, "other_learning_rate": 1e-9}
    assert quick(method="twn", epochs=1, recipe=frozen, start=teacher).accuracy > 0.8
    assert quick(method="twn", epochs=1, recipe=frozen).accuracy < 0.4
    with pytest.raises(BitmillError, match="only 0 of this network's 4 layers"):
        quick(network="lenet5", start=teacher)


def test_ones_own_network_is_trained_in_place(tmp_path):
    torch.manual_seed(0)
    network = quantize(Own(), "tbn")
    assert quick(tmp_path, network, epochs=4).accuracy > 0.93
    x = torch.randn(5, 1, 8, 8)
    assert torch.equal(network(x), load_network(tmp_path, quantize(Own(), "tbn"))(x))


def test_floats_are_taken_as_they_are(tmp_path):
    y = np.arange(200) % 2
    x = np.random.default_rng(0).normal(50, 1, (200, 4, 6)) + 3 * y[:, None, None] * np.eye(4, 6)
    np.savez(tmp_path / "d.npz", x_train=x[:150], y_train=y[:150], x_test=x[150:], y_test=y[150:])
    result = fit("mlp", tmp_path / "d.npz", epochs=5, progress=False)
    assert result.model.preprocessing is None
    assert (
        evaluate(golden.Engine(result.model), tmp_path / "d.npz").accuracy == result.accuracy > 0.9
    )


def test_divergence_is_reported_and_leaves_no_checkpoint(tmp_path):
    with pytest.raises(BitmillError, match=r"loss became .* learning_rate"):
        quick(tmp_path, method="float", recipe={"learning_rate": 1e37})
    assert not (tmp_path / "checkpoint.pt").exists()


def test_what_cannot_work_is_refused_before_training(tmp_path, no_training):
    def too_large(model):
        raise BitmillError(f"{len(model.layers)} layers do not fit")

    unfoldable = nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.LayerNorm(10))
    for options, message in (
        ({"network": unfoldable}, "layer '2'"),
        ({"network": Own(classes=7)}, "has 10 classes"),
        ({"network": Own(), "size": (12, 12)}, "cannot take images"),
        ({"network": Own(), "method": "tbn"}, "quantize"),
        ({"recipe": {"early_scales": [[0.5, 0.5]]}}, "Remove early_scales"),
        ({"before_training": too_large}, "4 layers do not fit"),
    ):
        with pytest.raises(BitmillError, match=message):
            quick(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


WORKER = """
import os, sys, torch
from bitmill.train import fit
from bitmill.train.loop import Trainer

step, seen = Trainer.step, []

def watched(trainer, images, *arguments):
    metrics = step(trainer, images, *arguments)
    seen.append((images, trainer.layers[0].weight.detach().clone()))
    return metrics

Trainer.step = watched
result = fit("mlp", "digits", sys.argv[1], epochs=3, device="cpu", recipe={"batch_size": 128})
torch.save((seen[-1], result.accuracy), f"{sys.argv[1]}/rank{os.environ['RANK']}.pt")
threads = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
assert not any("gloo" in name for name in threads), threads
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_share_each_batch_and_keep_the_same_weights(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run(
        [*torchrun, *place, tmp_path / "worker.py", tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        timeout=300,
        check=True,
    )
    ((x0, w0), accuracy0), ((x1, w1), accuracy1) = (
        torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)
    )
    assert len(x0) == len(x1) == 64 and not torch.equal(x0, x1)
    assert torch.equal(w0, w1)
    assert accuracy0 == accuracy1 > 0.9
    assert (
        evaluate(golden.Engine(bitmill.load(tmp_path / "model.bml")), "digits").accuracy
        == accuracy0
    )


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["own_network.py", str(tmp_path)])
    example = runpy.run_path(Path(__file__).parents[3] / "examples" / "own_network.py")
    assert example["result"].accuracy > 0.96
    assert "predicted:" in capsys.readouterr().out


def test_splits_that_were_saved_differently_are_refused(tmp_path):
    x, y = np.zeros((4, 8, 8), np.uint8), [0, 1, 0, 1]
    np.savez(tmp_path / "a.npz", x_train=x / 255, y_train=y, x_test=x, y_test=y)
    with pytest.raises(BitmillError, match=r"are float32 \(8, 8, 1\), and its test .* uint8"):
        fit("mlp", tmp_path / "a.npz")


def test_too_little_memory_is_explained():
    def greedy(model):
        torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(BitmillError, match="more memory than there is"):
        quick(None, before_training=greedy)
