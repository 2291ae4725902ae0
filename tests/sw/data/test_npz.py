import tracemalloc

import numpy as np
import pytest

from bitmill import BitmillError, data
from support.classifiers import pixels

X, Y = pixels(6, 5, 7, 3), np.array([0, 2, 1, 1, 0, 2])
CUBE = pixels(6, 3, 3, 3)


@pytest.fixture
def load(tmp_path):
    def saved(x=X, y=Y, **options):
        np.savez(tmp_path / "set.npz", x_train=x, y_train=y, x_test=x, y_test=y)
        return data.load(tmp_path / "set.npz", **options)

    return saved


@pytest.mark.parametrize(
    "y", [Y, Y[:, None], Y[None], Y.astype("u1"), Y.astype("f4"), np.eye(3)[Y], Y.astype(str)]
)
def test_labels_in_any_form(load, y):
    found = load(y=y)
    np.testing.assert_array_equal(found.train.labels, Y, strict=True)
    assert found.classes == ("0", "1", "2")


@pytest.mark.parametrize("dtype", ["U", "S"])
def test_labels_as_names(load, dtype):
    found = load(y=np.array(["ant", "bee", "cat"], dtype)[Y])
    assert found.classes == ("ant", "bee", "cat")
    np.testing.assert_array_equal(found.test.labels, Y)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (X.transpose(0, 3, 1, 2), X),
        (X.astype(int), X),
        (X[..., 0], X[..., :1]),
        (X[:, None, :, :, 0], X[..., :1]),
        (X[:, :, :5, 0].reshape(6, 25), X[:, :, :5, 0].reshape(6, 25).astype("f4")),
        (pixels(6, 2, 32).astype("i2"), pixels(6, 2, 32).astype("f4")),
        (CUBE, CUBE),
        (CUBE / 4, (CUBE / 4).astype("f4").transpose(0, 2, 3, 1)),
        (X / 255, (X / 255).astype("f4")),
        (X.astype(int) - 128, X.astype("f4") - 128),
    ],
)
def test_samples_in_any_form(load, x, expected):
    split = load(x).test
    np.testing.assert_array_equal(split.read(), expected, strict=True)
    assert (split.shape, split.dtype) == (expected.shape[1:], expected.dtype)


def test_size_and_grey(load):
    split = load(np.full_like(X, (255, 0, 0)), size=(3, 4), grey=True).train
    np.testing.assert_array_equal(split.read(), np.full((6, 3, 4, 1), 76))  # 0.299 of red
    with pytest.raises(BitmillError, match="Only uint8 images"):
        load(X / 255, size=(3, 4)).train.read()


def test_a_size_makes_pictures_of_flattened_ones(load):
    grey = X[:, :, :5, :1]
    np.testing.assert_array_equal(load(grey.reshape(6, 25), size=(5, 5)).test.read(), grey)


@pytest.mark.parametrize("y", [Y + 0.5, Y - 1.0, Y * 30.0 + 18, np.stack([Y / 3, Y * 2.0], 1)])
def test_floats_that_number_no_classes_are_targets(load, y):
    found = load(y=y)
    assert found.classes == ()
    np.testing.assert_array_equal(found.test.labels, y.reshape(6, -1).astype("f4"), strict=True)


def test_an_array_may_name_the_numbered_classes(tmp_path):
    np.savez(tmp_path / "a.npz", x_test=X, y_test=Y, classes=["up", "down", "left", "right"])
    found = data.load(tmp_path / "a.npz")
    assert [found.classes[label] for label in found.test.labels[:3]] == ["up", "left", "down"]


def test_batches_cover_the_split_in_order(load):
    images, labels = zip(*load().test.batches(4), strict=True)
    np.testing.assert_array_equal(np.concatenate(images), X)
    assert [part.tolist() for part in labels] == [[0, 2, 1, 1], [0, 2]]


def test_a_large_array_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(data.npz, "MAP_ABOVE_BYTES", 1000)
    monkeypatch.setenv("BITMILL_CACHE", str(tmp_path / "cache"))
    x = pixels(500, 3, 32, 32) / 256
    np.savez_compressed(tmp_path / "a.npz", x_test=x, y_test=np.arange(500) % 2)
    tracemalloc.start()
    some = data.load(tmp_path / "a.npz").test.read(np.array([499, 7]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(some, x[[499, 7]].transpose(0, 2, 3, 1))
    assert peak < x.nbytes / 4 and not list(tmp_path.glob("cache/*/*"))


def test_a_test_split_is_held_out_if_there_is_none(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.arange(50)[:, None], y_train=np.arange(50) % 2)
    found = data.load(tmp_path / "a.npz")
    train, test = found.train.read().ravel(), found.test.read().ravel()
    assert sorted([*train, *test]) == list(range(50))
    assert 5 <= len(test) <= 15
    np.testing.assert_array_equal(test % 2, found.test.labels)
    grown = np.random.default_rng(0).permutation(200)
    later = data.load((grown[:, None] * 1.0, grown % 2)).test.read().ravel()
    assert set(later) & set(range(50)) == set(test)


def test_test_arrays_alone_cannot_train(tmp_path):
    np.savez(tmp_path / "a.npz", x_test=X, y_test=Y)
    assert len(data.load(tmp_path / "a.npz").test) == 6
    with pytest.raises(BitmillError, match="test samples only"):
        data.load(tmp_path / "a.npz").train.read()


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"y": Y[:5]}, "6 train samples and 5 labels"),
        ({"y": Y - 1}, "holds -1"),
        ({"y": Y * np.nan}, "holds nan"),
        ({"y": Y * 10**9}, "0 to 65535"),
        ({"y": np.ones((6, 3))}, "one class a sample"),
        ({"y": Y.astype(object)}, "Python objects"),
        ({"x": X[:0], "y": Y[:0]}, "empty"),
        ({"x": X * np.nan}, "NaN"),
        ({"x": X[..., None]}, "N×H×W×C"),
        ({"x": X.astype(object)}, "Python objects"),
    ],
)
def test_bad_arrays_are_refused(load, arrays, cause):
    with pytest.raises(BitmillError, match=cause):
        load(**arrays).train.read()


def test_other_keys_are_listed(tmp_path):
    np.savez(tmp_path / "a.npz", images=X, labels=Y)
    with pytest.raises(BitmillError, match=r"lacks x_train.*holds: images, labels"):
        data.load(tmp_path / "a.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_is_refused_or_harmless(tmp_path, save):
    path = tmp_path / "a.npz"
    save(path, x_test=X[:, :2, :2], y_test=Y)
    whole = path.read_bytes()
    for place in range(0, len(whole), 2):
        for damaged in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 9]) + whole[place + 1 :],
        ):
            path.write_bytes(damaged)
            try:
                split = data.load(path).test
            except BitmillError:
                continue
            assert np.array_equal(split.read(), X[:, :2, :2]) and np.array_equal(split.labels, Y)
