from pathlib import Path

import numpy as np
import pytest

from bitmill import BitmillError, data
from bitmill.data import splits
from support.classifiers import colour_folder, pixels, save_image


def names(split):
    return {Path(path).parts[-2:] for path in split.paths}


def brightest(split):
    return split.read().sum(axis=(1, 2)).argmax(axis=1)


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Training", "val")])
def test_a_folder_with_its_own_split(tmp_path, train, test):
    colour_folder(tmp_path / train)
    colour_folder(tmp_path / test, ("red", None, "blue"), each=2)
    (tmp_path / train / ".DS_Store").touch()
    (tmp_path / train / ".ipynb_checkpoints").mkdir()
    found = data.load(tmp_path)
    assert found.classes == ("blue", "green", "red")
    assert (len(found.train), len(found.test), found.held_out) == (15, 4, False)
    for split in found.train, found.test:
        np.testing.assert_array_equal(brightest(split), 2 - split.labels)


def test_an_unlabelled_test_folder_gives_way_to_a_labelled_one(tmp_path):
    colour_folder(tmp_path / "train")
    colour_folder(tmp_path / "val", each=2)
    save_image(tmp_path / "test" / "1.png", pixels(4, 6))
    assert len(data.load(tmp_path).test) == 6


def test_the_held_out_split_is_fixed_and_apart(tmp_path):
    here = data.load(colour_folder(tmp_path / "here", each=100))
    there = data.load(colour_folder(tmp_path / "thére too" / "train", each=100).parent)
    assert all(12 <= count <= 28 for count in np.bincount(here.test.labels))
    assert len(names(here.train) | names(here.test)) == len(here.train) + len(here.test) == 300
    assert names(here.test) == names(there.test)
    np.testing.assert_array_equal(brightest(here.test), 2 - here.test.labels)


def test_added_files_move_no_training_image_into_the_test_split(tmp_path):
    trained = set()
    for each in 3, 5, 8, 13, 21, 34, 55:
        found = data.load(colour_folder(tmp_path, each=each))
        assert not trained & names(found.test) and set(found.test.labels) == {0, 1, 2}
        trained |= names(found.train)


@pytest.mark.parametrize("name", ["train", "Test", "val"])
def test_a_class_with_the_name_of_a_split_hides_no_other(tmp_path, name):
    colour_folder(tmp_path, ("bus", f"{name}/day", f"{name}/night"))
    with pytest.raises(BitmillError, match=f"{name}' could be a split, or a class like .*bus"):
        data.load(tmp_path)
    save_image(tmp_path / name / "own.png", pixels(4, 6, 3))
    assert set(data.load(tmp_path).classes) == {"bus", name}


def test_other_folders_may_lie_beside_two_splits(tmp_path):
    for part in "train", "test":
        colour_folder(tmp_path / part)
    save_image(tmp_path / "unlabelled" / "1.png", pixels(4, 6))
    assert data.load(tmp_path).classes == ("blue", "green", "red")


def test_a_folder_named_test_is_used_whole(tmp_path):
    assert len(data.load(colour_folder(tmp_path / "test")).test) == 15


@pytest.mark.parametrize(
    ("given", "classes"),
    [
        (("10", "9", "2"), ("2", "9", "10")),
        (("train", "car", "bus"), ("bus", "car", "train")),
        (("cafe\u0301", "b", "a"), ("a", "b", "caf\u00e9")),
        (("caf\udce9", "b", "a"), ("a", "b", "caf\\xe9")),
    ],
)
def test_class_names(tmp_path, given, classes):
    assert data.load(colour_folder(tmp_path, given)).classes == classes


@pytest.mark.parametrize(
    ("shapes", "options", "shape"),
    [
        ([(9, 9), (5, 7), (5, 7)], {}, (5, 7, 1)),
        ([(5, 7), (5, 7, 3)], {}, (5, 7, 3)),
        ([(300, 400, 3)] * 2, {}, (224, 224, 3)),
        ([(5, 7, 3)] * 2, {"size": (8, 2), "grey": True}, (8, 2, 1)),
    ],
)
def test_the_shape_follows_the_images_or_the_options(tmp_path, shapes, options, shape):
    for index, own in enumerate(shapes):
        save_image(tmp_path / "a" / f"{index}.png", pixels(*own))
    assert data.load(tmp_path, **options).train.read().shape[1:] == shape


def test_only_large_sets_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "STREAM_ABOVE_BYTES", 500)
    found = data.load(colour_folder(tmp_path))
    assert found.train.streams and not found.test.streams


def test_folders_without_classes_are_refused(tmp_path):
    with pytest.raises(BitmillError, match="no sub-folders of images"):
        data.load(tmp_path)
    with pytest.raises(BitmillError, match="no sub-folders of images"):
        data.load(colour_folder(tmp_path, ("train", "test")))


def test_one_image_a_class_leaves_no_test_split(tmp_path):
    with pytest.raises(BitmillError, match="Every class has one sample"):
        data.load(colour_folder(tmp_path, each=1)).test.read()
