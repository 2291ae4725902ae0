"""The shipped models against the figures that docs/accuracy.md gives for them."""

import re
from pathlib import Path

import pytest

import bitmill
from bitmill.evaluation import evaluate
from bitmill.model.file import PRETRAINED

FILES = sorted(PRETRAINED.glob("*.bml"))
PAGE = Path(__file__).parents[3] / "docs" / "accuracy.md"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_they_name_their_classes(path):
    model = bitmill.load(path)
    assert model.classes[3] == ("cat" if model.input.shape[0] == 3 else "3")


def test_they_fit_in_5_mb():
    assert 0 < sum(path.stat().st_size for path in FILES) <= 5_000_000


@pytest.mark.parametrize("name", [path.stem for path in FILES])
def test_the_documented_accuracy_is_the_models(reference_data, name):
    row = re.search(rf"^\| `{name}` \| `(\w+)` .*?\*\*([\d.]+)\*\*", PAGE.read_text("utf-8"), re.M)
    with bitmill.cpu.Engine(bitmill.load(f"pretrained:{name}")) as engine:
        accuracy = evaluate(engine, reference_data / f"{row[1]}.npz").accuracy
    assert f"{100 * accuracy:.2f}" == row[2]
