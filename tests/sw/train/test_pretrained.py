"""The shipped models against the figures that docs/accuracy.md gives for them."""

import gzip
import re
from pathlib import Path

import numpy as np
import pytest

import bitmill
from bitmill.evaluation import evaluate
from bitmill.model.file import PRETRAINED

FILES = sorted(PRETRAINED.glob("*.bml"))
PAGE = Path(__file__).parents[3] / "docs" / "accuracy.md"
FASHION = Path("/usr/share/datasets/fashion-mnist")


def documented(name):
    """The data set and the accuracy in a model's row."""
    row = rf"^\| `{name}` \| `([\w-]+)` .*?\*\*([\d.]+)\*\*"
    return re.search(row, PAGE.read_text("utf-8"), re.M).groups()


def fashion_test_set():
    if not FASHION.is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    x, y = (
        np.frombuffer(gzip.decompress((FASHION / f"t10k-{name}-ubyte.gz").read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    return {"x_test": x[16:].reshape(-1, 28, 28), "y_test": y[8:]}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_they_name_their_classes(path):
    fourth = {"mnist": "3", "fashion-mnist": "Dress", "cifar10": "cat"}
    assert bitmill.load(path).classes[3] == fourth[documented(path.stem)[0]]


def test_they_fit_in_5_mb():
    assert 0 < sum(path.stat().st_size for path in FILES) <= 5_000_000


@pytest.mark.parametrize("name", [path.stem for path in FILES])
def test_the_documented_accuracy_is_the_models(reference_data, name):
    data, figure = documented(name)
    source = fashion_test_set() if data == "fashion-mnist" else reference_data / f"{data}.npz"
    with bitmill.cpu.Engine(bitmill.load(f"pretrained:{name}")) as engine:
        accuracy = evaluate(engine, source).accuracy
    assert f"{100 * accuracy:.2f}" == figure
