import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import bitmill
from bitmill import BitmillError, Model, Preprocessing, golden
from bitmill.summary import summarize
from support import random_models

FIXTURE = Path(__file__).with_name("version1.bml")
"""Uses every op. It stands for the files that users hold, so it is never written again."""

ODD_VALUES = [
    None, True, -1, 0, 1, 2, 3, 7, 2**15, 2**31, 10**30, 0.5, 1e300, 1e-300, float("nan"), "", "0",
    "input", "conv", "wide", "\ud800", [], [0], [1, 1], [2**15] * 2, [2**15] * 4, [1.0] * 7, {},
]  # fmt: skip
ODD_TENSORS = [
    lambda t: t[:0], lambda t: t[1:], lambda t: t[..., :1], lambda t: t[None],
    lambda t: np.array(t.flat[0]), lambda t: t[::-1], np.zeros_like, lambda t: t + t,
    lambda t: t * 1e300, lambda t: t * np.nan, lambda t: t - np.inf, lambda t: t.astype(bool),
    lambda t: t.astype(np.uint64), lambda t: (t + 1j).astype(np.complex64),
]  # fmt: skip


@pytest.fixture
def parts():
    """The fixture's JSON header and tensors."""
    with safetensors.safe_open(FIXTURE, "numpy") as file:
        header = json.loads(file.metadata()["bitmill"])
    return header, safetensors.numpy.load_file(FIXTURE)


@pytest.fixture
def load(tmp_path):
    def from_bytes(content):
        (tmp_path / "net.bml").write_bytes(content)
        return bitmill.load(tmp_path / "net.bml")

    return from_bytes


def assemble(header, tensors):
    tensors = {name: tensor.copy() for name, tensor in tensors.items()}
    return safetensors.numpy.save(tensors, {"bitmill": json.dumps(header)})


def places(node):
    """Each (container, key) in a JSON value."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


@pytest.mark.parametrize("seed", range(15))
def test_a_saved_model_comes_back_the_same(tmp_path, seed):
    model, x = random_models.graph(seed, channels=12, size=6)
    model = model.replace(classes=("é", '"<b>\n'), preprocessing=Preprocessing(mean=(0.1307,)))
    model.save(tmp_path / "a b" / "nét.bml")
    loaded = bitmill.load(tmp_path / "a b" / "nét.bml")
    assert (loaded.classes, loaded.preprocessing) == (model.classes, model.preprocessing)
    np.testing.assert_equal(golden.Engine(loaded).trace(x), golden.Engine(model).trace(x))
    np.testing.assert_equal(golden.Engine(loaded)(x), golden.Engine(model)(x))
    loaded.save(tmp_path / "again.bml")
    assert (tmp_path / "again.bml").read_bytes() == (tmp_path / "a b" / "nét.bml").read_bytes()


def test_a_version_1_file_still_gives_its_outputs():
    model = bitmill.load(FIXTURE)
    assert len({type(op) for layer in model.layers for op in layer.ops}) == 8
    with np.load(FIXTURE.with_suffix(".npz")) as stored:
        expected = dict(stored)
    x, engine = expected.pop("pixels"), golden.Engine(model)
    np.testing.assert_equal(engine(x), (expected.pop("scores"), expected.pop("map")))
    np.testing.assert_equal(engine.trace(x), expected)


def test_a_newer_version_is_named(parts, load):
    header, tensors = parts
    with pytest.raises(BitmillError, match=r"version 3.*Upgrade"):
        load(assemble(header | {"version": 3}, tensors))


def test_a_tensor_cannot_be_used_twice(parts, load):
    header, tensors = parts
    header["graph"]["outputs"] *= 2
    with pytest.raises(BitmillError, match="its tensor is missing"):
        load(assemble(header, tensors))


def test_other_files_are_refused(load, tmp_path):
    foreign = safetensors.numpy.save({"w": np.zeros(2)})
    nested = safetensors.numpy.save({}, {"bitmill": "[" * 100_000})
    for content in b"", b"\xff" * 64, FIXTURE.with_suffix(".npz").read_bytes(), foreign, nested:
        with pytest.raises(BitmillError, match=r"not a whole \.bml"):
            load(content)
    for path in tmp_path, tmp_path / "missing.bml", "pretrained:../missing":
        with pytest.raises(BitmillError, match=r"no (pretrained )?model"):
            bitmill.load(path)


@pytest.mark.parametrize("dtype", ["BF16", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F4"])
def test_tensors_that_numpy_lacks_are_refused(parts, load, dtype):
    count = {"BF16": 1, "F4": 4}.get(dtype, 2)
    index = json.dumps({
        "__metadata__": {"bitmill": json.dumps(parts[0])},
        "0": {"dtype": dtype, "shape": [count], "data_offsets": [0, 2]},
    }).encode()  # fmt: skip
    with pytest.raises(BitmillError):
        load(len(index).to_bytes(8, "little") + index + b"\0\0")


def test_a_cut_file_is_refused(load):
    whole = FIXTURE.read_bytes()
    for length in [*range(0, len(whole), 23), len(whole) - 1]:
        with pytest.raises(BitmillError):
            load(whole[:length])


@pytest.mark.filterwarnings("error")
def test_a_flipped_bit_never_gives_another_model(load):
    whole, model, rng = FIXTURE.read_bytes(), bitmill.load(FIXTURE), random.Random(0)
    for _ in range(1200):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        try:
            assert load(damaged) == model
        except BitmillError as error:
            assert "net.bml" in str(error)


def accepts(load, header, tensors):
    """Whether an edited model loads once its checksum is mended. If so, it must be sound."""
    try:
        model = load(assemble(header, tensors))
    except BitmillError as error:
        if "checksum" not in str(error):
            return False
        digest = Model.model_validate(header["graph"], context=dict(tensors)).digest
        model = load(assemble(header | {"sha256": digest}, tensors))
    summarize(model)
    if all(max(getattr(op, "padding", [0])) < 99 for x in model.layers for op in x.ops):
        x = np.random.default_rng(0).normal(size=(2, *model.input.source_shape))
        for name, y in golden.Engine(model).trace(x).items():
            proven = model.types[name]
            assert y.shape[1:] == proven.shape and proven.low <= y.min() <= y.max() <= proven.high
    return True


@pytest.mark.filterwarnings("error")
def test_an_edited_graph_is_refused_or_sound(parts, load):
    header, tensors = parts
    rng, accepted = random.Random(0), 0
    for _ in range(1500):
        edited = copy.deepcopy(header)
        everywhere = list(places(edited))
        (node, key), (other, other_key) = rng.sample(everywhere, 2)
        if (choice := rng.random()) < 0.15:
            del node[key]
        else:
            node[key] = copy.deepcopy(other[other_key] if choice < 0.3 else rng.choice(ODD_VALUES))
        accepted += accepts(load, edited, tensors)
    assert 20 < accepted < 500


@pytest.mark.filterwarnings("error")
def test_an_edited_tensor_is_refused_or_sound(parts, load):
    header, tensors = parts
    with np.errstate(all="ignore"):
        edits = [{name: edit(t)} for name, t in tensors.items() for edit in ODD_TENSORS]
    accepted = sum(accepts(load, header, tensors | edit) for edit in edits)
    assert 20 < accepted < len(edits) / 2


def test_a_mean_or_std_may_be_a_bare_number():
    assert Preprocessing(mean=0.5, std=np.float32(2)) == Preprocessing(mean=(0.5,), std=(2.0,))
