"""Distilling from integer models, from several teachers, and on shrunk images."""

import numpy as np
import pytest
import torch
from torch import nn

import bitmill
from bitmill import BitmillError
from bitmill.train import fit

QUICK = {"epochs": 1, "progress": False}


@pytest.fixture(scope="module")
def model():
    return fit("mlp", "digits", epochs=2, progress=False).model


class Spy(nn.Module):
    """A teacher that always gives the same scores, and notes the sizes that it is shown."""

    def __init__(self, scores):
        super().__init__()
        self.scores, self.sizes = torch.tensor(scores), set()

    def forward(self, x):
        self.sizes.add(x.shape[-1])
        return self.scores.expand(len(x), -1)


def test_a_student_learns_from_a_model_alone(tmp_path, model):
    digits = bitmill.data.load("digits")
    labels = digits.train.labels.copy()
    # Enough labels stay right for the teacher to beat guessing, but most name the next digit.
    wrong = np.random.default_rng(0).random(len(labels)) < 0.65
    labels[wrong] = (labels[wrong] + 1) % 10
    arrays = {"x_train": digits.train.read(), "y_train": labels}
    np.savez(tmp_path / "d.npz", **arrays, x_test=digits.test.read(), y_test=digits.test.labels)
    model.save(tmp_path / "teacher.bml")
    options = {"recipe": {"distillation": 1}, "epochs": 2, "progress": False}
    result = fit("mlp", tmp_path / "d.npz", teacher=tmp_path / "teacher.bml", **options)
    assert result.accuracy > 0.85


def test_teachers_are_averaged_and_see_whole_images():
    # Neither teacher puts class 2 first, but their mean does.
    teachers = [Spy([8.0, 0, 6, *[0] * 7]), Spy([0, 8.0, 6, *[0] * 7])]
    recipe = {"distillation": 1, "early_scales": [[1, 0.5]], "other_learning_rate": 0.3}
    student = nn.Sequential(nn.Conv2d(1, 10, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    seen = []
    student[0].register_forward_pre_hook(
        lambda layer, x: seen.append(x[0].shape[-1]) if layer.training else None
    )
    fit(student, "digits", teacher=teachers, recipe=recipe, epochs=4, progress=False)
    assert set(seen) == {4} and [teacher.sizes for teacher in teachers] == [{8}, {8}]
    assert student(torch.zeros(1, 1, 8, 8)).argmax() == 2


def test_a_model_of_other_data_is_refused(model):
    other = bitmill.Preprocessing(mean=(0.5,))
    for teacher, cause in (
        ("pretrained:lenet5-tbn", r"shape \(1, 28, 28\), and this run has \(1, 8, 8\)"),
        (model.replace(preprocessing=other), "trained with preprocessing"),
        ("nowhere.bml", "no model file"),
    ):
        with pytest.raises(BitmillError, match=cause):
            fit("mlp", "digits", teacher=teacher, **QUICK)


def test_resuming_refuses_another_model(tmp_path, model):
    fit("mlp", "digits", tmp_path, teacher=model, **QUICK)
    with pytest.raises(BitmillError, match="another teacher"):
        fit("mlp", "digits", tmp_path, teacher=model.replace(split=None), resume=True, **QUICK)
