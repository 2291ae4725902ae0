import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from bitmill import BitmillError, Preprocessing, data
from bitmill.nn import Method
from bitmill.support.settings import parse
from bitmill.train import Recipe, presets, recipe
from bitmill.train.augment import augment
from bitmill.train.classification import Classification, ranks
from bitmill.train.feed import Feed
from bitmill.train.muon import Muon


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def settings(**changes):
    return Recipe(**{"epochs": 10, "batch_size": 4} | changes)


def test_shifts_and_mirrors_move_whole_pixels_and_all_occur():
    image = torch.rand(1, 2, 5, 7)
    padded = functional.pad(image, (1, 1, 1, 1))
    crops = [padded[..., y : y + 5, x : x + 7] for y, x in itertools.product(range(3), repeat=2)]
    choices = torch.cat(crops + [crop.flip(3) for crop in crops])
    for mirror, count in (False, 9), (True, 18):
        batch = augment(image.expand(300, -1, -1, -1), settings(shift=1, mirror=mirror))
        distance, nearest = (batch[:, None] - choices).abs().amax((2, 3, 4)).min(1)
        assert distance.max() < 1e-5
        assert set(nearest.tolist()) == set(range(count))


def test_rotation_keeps_a_circle_round_in_a_wide_image():
    y, x = torch.meshgrid(torch.arange(-10, 11), torch.arange(-20, 21), indexing="ij")
    blob = torch.exp(-(x * x + y * y) / 20).expand(20, 1, -1, -1)
    assert (augment(blob, settings(rotate=90)) - blob).abs().max() < 0.03


def test_half_scale_averages_pixels():
    images = torch.rand(2, 3, 8, 12)
    torch.testing.assert_close(augment(images, settings(), 0.5), functional.avg_pool2d(images, 2))


def test_schedules():
    steps = settings(epochs=60, warmup=0, schedule="steps", milestones=(15, 30))
    assert [steps.rate(epoch) for epoch in (0, 14.9, 15, 59)] == pytest.approx([1, 1, 0.1, 0.01])
    staged = settings(warmup=0.5, pretrain=0.2)
    assert [staged.rate(epoch) for epoch in (0, 1, 1.5, 2, 6, 9)] == [0, 1, 0.5, 0, 1, 0.25]
    growing = settings(early_scales=((0.5, 0.75), (0.2, 0.5)))
    assert [growing.scale(epoch) for epoch in range(6)] == [0.5, 0.5, 0.75, 0.75, 0.75, 1]


@pytest.mark.parametrize("name", presets())
def test_presets_are_valid(name):
    preset = recipe.read(name)
    assert Method(**preset.pop("method")).name == name.split("-")[0]
    assert Recipe(**preset).optimizer == "adam"


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "r.toml"
    path.write_bytes(b"\xef\xbb\xbfepochs = 3\r\n[method]\r\nname = 'tbn'\r\n")
    assert recipe.read(path) == {"epochs": 3, "method": {"name": "tbn"}}
    path.write_bytes(b"# old Mac line ends\repochs = 3\r")
    assert recipe.read(path) == {"epochs": 3}
    path.write_text("epochs = 3", "utf-16")
    with pytest.raises(BitmillError, match="UTF-8"):
        recipe.read(path)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_steps_along_the_orthogonalized_gradient(layout):
    weights = [nn.Parameter(torch.zeros(8, 5, 3, 3).to(memory_format=layout)) for _ in range(2)]
    for weight, size in zip(weights, (1e-4, 100), strict=True):
        weight.grad = size * torch.randn_like(weight) * torch.linspace(0.1, 1, 8).view(-1, 1, 1, 1)
    Muon(weights, 0.01, 0, torch.float32).step()
    for weight in weights:
        u, _, v = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
        step = -weight.detach().flatten(1)
        assert functional.cosine_similarity(step.flatten(), (u @ v).flatten(), 0) > 0.97
        assert step.square().mean().sqrt() == pytest.approx(0.01, rel=0.3)


def test_losses():
    scores, labels = torch.tensor([[2.0, -0.5, 0.0]]), torch.tensor([1])
    hinge = Classification(settings(loss="hinge"))(nn.Identity(), scores, labels)
    assert hinge["loss"] == pytest.approx((3**2 + 1.5**2 + 1) / 3)
    assert (hinge["top1"], hinge["top5"]) == (0, 1)
    pupil = Classification(settings(distillation=1), teacher=nn.Identity())
    assert pupil(nn.Identity(), scores, labels)["loss"] == pytest.approx(0, abs=1e-6)
    assert pupil(nn.ReLU(), scores, labels)["loss"] > 0.01


def test_of_equal_scores_the_first_wins():
    assert ranks(torch.zeros(3, 40), torch.tensor([0, 1, 39])).tolist() == [0, 1, 39]


def test_streaming_gives_the_same_batches_as_the_models_own_preprocessing(tmp_path, monkeypatch):
    x = np.random.default_rng(0).integers(0, 256, (30, 4, 5, 3), np.uint8)
    y = np.arange(30) % 3
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    preprocessing = Preprocessing(mean=(0.1, 0.2, 0.3), std=(0.5, 0.6, 0.7))
    batches = np.random.default_rng(1).permutation(30).reshape(10, 3)
    for limit in 1 << 30, 0:
        monkeypatch.setattr(data.splits, "STREAM_ABOVE_BYTES", limit)
        feed = Feed(data.load(tmp_path / "d.npz").train, preprocessing, torch.device("cpu"))
        for indices, (images, labels) in zip(batches, feed.batches(batches), strict=True):
            assert np.array_equal(images.permute(0, 2, 3, 1), preprocessing(x[indices]))
            assert np.array_equal(labels, y[indices])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning-rate = 0.1", "Did you mean 'learning_rate'"),
        ("[methods]\nname = 'tbn'", "Did you mean 'method'"),
        ("bits = [2, 2]", r"below \[method\]"),
        ("[method]\nname = 'tbn'\nepochs = 3", r"above \[method\]"),
        ("method = 'tbn'", "method is a table"),
        ("rotate = true", "takes a number"),
        ("schedule = 'Steps'", "'linear' or 'steps'; it is 'Steps'"),
        ("# to do", "holds no settings"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(BitmillError, match=message):
        parse(Recipe, {"epochs": 1, "batch_size": 2} | recipe.read(tmp_path / "r.toml"), "recipe")
