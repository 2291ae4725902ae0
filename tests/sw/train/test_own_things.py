"""Networks in files, weights in state dicts, and float targets."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

import bitmill
from bitmill import BitmillError, golden, zoo
from bitmill.evaluation import evaluate
from bitmill.train import fit, load_network, state_dicts

SOURCE = """
from torch import nn
from widths import HIDDEN

print("chatter")


def net(num_classes=1000):
    layers = nn.Linear(64, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(HIDDEN, num_classes))


def broken():
    return nn.Lineer()
"""


def blank():
    layers = nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(48, 10))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("own")
    (home / "nets.py").write_text(SOURCE)
    (home / "widths.py").write_text("HIDDEN = 48")
    torch.manual_seed(0)
    fit(network := blank(), "digits", epochs=4, progress=False)
    safetensors.torch.save_file(weights := network.state_dict(), home / "w.safetensors")
    wrapped = {f"module.{name}": x for name, x in weights.items()}
    torch.save({"epoch": 3, "state_dict": wrapped}, home / "w.pt")
    return home


@pytest.mark.parametrize("weights", ["w.pt", "w.safetensors"])
def test_a_file_is_started_taught_and_quantized(home, tmp_path, command, weights):
    options = "--method", "lsq", "--bits", "4,4", "--lr", 1e-6, "--epochs", 1, "--json"
    sources = "--start", home / weights, "--teacher", home / weights
    ran = command(
        "train", f"{home}/nets.py:net", "--data", "digits", "-o", tmp_path, *options, *sources
    )
    report = json.loads(ran.out)
    assert report["accuracy"] > 0.9 and "Loaded 3 of 3 layers" in report["notes"][1]
    recipe = json.loads((tmp_path / "report.json").read_text())["settings"]["recipe"]
    assert (recipe["learning_rate"], recipe["other_learning_rate"]) == pytest.approx((1e-6, 2e-6))
    model, test = bitmill.load(tmp_path / "model.bml"), bitmill.data.load("digits").test
    assert [layer.gather.weights.encoding.bits for layer in model.layers] == [8, 4, 8]
    scores = load_network(tmp_path, blank())(torch.tensor(model.preprocessing(test.read())))
    assert (scores.argmax(1).numpy() == test.labels).mean() == report["torch_accuracy"]


def test_mistakes_in_files_are_named(home, tmp_path):
    torch.save(blank(), tmp_path / "whole.pt")
    torch.save(blank().state_dict(), tmp_path / "untrained.pt")
    net = f"{home}/nets.py:net"
    for network, options, message in (
        (f"{home}/nets.py", {}, "nets.py:Net"),
        (f"{home}/nets.py:nett", {}, "Did you mean 'net'"),
        (f"{home}/nets.py:HIDDEN", {}, "gives a int"),
        (f"{home}/nets.py:broken", {}, r"'nets.py', line 14: AttributeError"),
        (f"{home}/other.py:net", {}, "no Python file"),
        (net, {"start": tmp_path / "whole.pt"}, "Python objects"),
        (net, {"teacher": tmp_path / "untrained.pt"}, "no better than guessing"),
        ("mlp", {"teacher": home / "w.pt"}, "fit neither"),
        ("mlp", {"start": home / "w.pt"}, "only 0 of this network's 4"),
        ("mlp", {"learning_rate": -1}, "learning_rate"),
    ):
        with pytest.raises(BitmillError, match=message):
            fit(network, "digits", progress=False, **options)


def test_a_float_architectures_state_dict_teaches_another(tmp_path):
    fit("mlp", "digits", tmp_path, method="float", epochs=1, progress=False)
    torch.save(load_network(tmp_path).state_dict(), tmp_path / "w.pt")
    options = {"epochs": 1, "recipe": {"distillation": 1}, "progress": False}
    assert fit("lenet5", "digits", teacher=tmp_path / "w.pt", **options).accuracy > 0.7


@pytest.mark.parametrize("spacing", [1, 2])
def test_torchvisions_resnet_weights_find_their_layers(tmp_path, spacing):
    from torchvision.models import resnet18

    theirs, ours = resnet18(), zoo.build("resnet18", "bireal", 3, shortcut_spacing=spacing)
    theirs.layer3[1].bn2.running_mean.fill_(5)
    torch.save(theirs.state_dict(), tmp_path / "w.pt")
    note = state_dicts.start_from(tmp_path / "w.pt", ours)
    assert "20 of 21 layers" in note and "random: scores" in note
    filters = [[x for x in net.parameters() if x.dim() == 4] for net in (theirs, ours)]
    key = lambda x: (x.shape[2], x.shape[:2])  # noqa: E731
    for a, b in zip(*(sorted(each, key=key) for each in filters), strict=True):
        assert torch.equal(a, b)
    last = ours.stage3[-1].branch
    assert ((last[1] if spacing == 2 else last).norm.running_mean == 5).all()


X = np.random.default_rng(0).normal(size=(600, 5))
Y = np.stack([2e5 + 3e4 * (X[:, 0] - X[:, 1]), 1e-3 * np.abs(X[:, 2])], 1)


@pytest.mark.parametrize("own", [False, True])
def test_float_targets_in_any_unit_train_a_regression(tmp_path, command, own):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 2)) if own else "mlp"
    data = TensorDataset(torch.tensor(X), torch.tensor(Y)) if own else (X, Y)
    options = {"progress": False} | ({} if own else {"method": {"name": "lsq", "width": 0.25}})
    result = fit(network, data, tmp_path, epochs=12, **options)
    engine = golden.Engine(result.model)
    assert ((engine(X) - Y).std(0) < 0.4 * Y.std(0)).all()
    assert evaluate(engine, data).rmse == pytest.approx(result.rmse)
    assert result.rmse == pytest.approx(result.torch_rmse, rel=0.2)
    if own:
        assert fit(network, data, epochs=1, learning_rate=1e-6, **options).rmse < 1.1 * result.rmse
    np.save(tmp_path / "x.npy", X[:3])
    ran = command("run", result.path, tmp_path / "x.npy", "--json")
    report = json.loads(ran.out)
    assert report["predictions"] == []
    np.testing.assert_allclose(report["values"], engine(X[:3]))
    assert "class" not in command("run", result.path, tmp_path / "x.npy").out


@pytest.mark.parametrize("shape", [(16,), (16, 1), (32, 2)])
def test_signals_get_the_channels_that_a_convolution_needs(shape, tmp_path, command):
    x = np.random.default_rng(0).integers(-1, 2, (200, *shape), "i2")
    first_channel = np.atleast_3d(x)[..., 0]
    data, channels = (x, first_channel.sum(1) + 0.5), x[0].size // shape[0]
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv1d(channels, 1, shape[0]), nn.Flatten())
    result = fit(network, data, tmp_path, epochs=8, learning_rate=0.02, progress=False)
    assert result.model.input.source_shape == (channels, shape[0])
    assert result.rmse < 0.2 * data[1].std()
    assert evaluate(golden.Engine(result.model), data).rmse == pytest.approx(result.rmse)
    np.save(tmp_path / "x.npy", x[:3])
    report = json.loads(command("run", result.path, tmp_path / "x.npy", "--json").out)
    np.testing.assert_allclose(np.ravel(report["values"]), data[1][:3], atol=0.5 * data[1].std())


def test_the_loss_makes_a_regression_of_whole_numbers():
    counts = (X > 0).sum(1)
    options = {"method": "float", "recipe": {"loss": "squared-error"}, "progress": False}
    result = fit("mlp", (X > 0, counts), epochs=4, **options)
    assert result.rmse < 0.4
    assert evaluate(golden.Engine(result.model), (X > 0, counts)).mae == pytest.approx(result.mae)


@pytest.mark.parametrize("role", ["student", "teacher"])
def test_a_closing_softmax_does_not_change_what_is_learned(role):
    def learned(*ending):
        torch.manual_seed(0)
        student, teacher = (nn.Sequential(nn.Flatten(), nn.Linear(64, 10)) for _ in range(2))
        (student if role == "student" else teacher).extend(ending)
        options = {"recipe": {"precision": "float32", "distillation": 0.5}, "progress": False}
        fit(student, "digits", teacher=teacher, epochs=1, **options)
        return student[1].weight

    torch.testing.assert_close(learned(nn.Softmax(1)), learned(), atol=1e-3, rtol=0)


def test_a_network_that_learns_little_from_raw_features_is_told_why():
    x = np.random.default_rng(0).normal((2000, 0), (1, 0.01), (200, 2))
    torch.manual_seed(0)
    raw, normalized = nn.Linear(2, 1), nn.Sequential(nn.BatchNorm1d(2, 1e-9), nn.Linear(2, 1))
    options = {"data": (x, x[:, 1] * 100), "epochs": 3, "learning_rate": 0.05, "progress": False}
    assert "Its inputs reach 2e+03" in fit(raw, **options).notes[0]
    assert not fit(normalized, **options).notes


def test_an_integer_model_is_no_start():
    with pytest.raises(BitmillError, match="is an integer model"):
        fit("mlp", "digits", start="pretrained:lenet5-tbn", progress=False)
