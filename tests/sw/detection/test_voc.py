import re

import numpy as np
import pytest
from PIL import Image

from bitmill import BitmillError
from bitmill.detection import shapes, voc
from support.detection import annotation, voc_folder

CAT = annotation(("cat", 1, 11, 30, 40))
SIZE = (20, 20)


def names(split):
    return [re.split(r"[/\\.]", photo.path)[-2] for photo in split.photos]


def only_photo(folder):
    (photo,) = voc.load(folder, SIZE).test.photos
    return photo


def test_boxes_count_from_one_and_follow_the_stretch(tmp_path):
    text = annotation(("dog", 31, 1, 60, 20, 1), ("cat", 1, 11, 30, 40, 0))
    data = voc.load(voc_folder(tmp_path, {"a": text}, test="a"), SIZE, grey=True)
    objects = data.test.photos[0].objects
    assert data.classes == ("cat", "dog") and data.mirror
    assert objects.corners.tolist() == [[30, 0, 60, 20], [0, 10, 30, 40]]
    assert objects.difficult.tolist() == [True, False]
    assert data.test.labels.tolist() == [[[0, 0, 5, 10, 20], [-1] * 5]]
    assert data.test.read().shape == (1, 20, 20, 1)


HAND = (
    "<part><name>hand</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>3</xmax><ymax>3</ymax>"
    "</bndbox></part>"
)


@pytest.mark.parametrize(
    "content",
    [
        CAT.encode("utf-8-sig"),
        ('<?xml version="1.0" encoding="UTF-16"?>' + CAT).encode("utf-16"),
        CAT.replace(">cat<", ">\r\n  cat\r\n<").replace(">30<", "> 30.0 <").encode(),
        CAT.replace("<annotation>", '<annotation verified="yes" xmlns="urn:voc">').encode(),
        CAT.replace("<object>", "<object>" + HAND).encode(),
        CAT.replace("<object>", "<object><difficult>False</difficult>").encode(),
        CAT.replace("<size>", "<filename>C:\\old\\b.jpg</filename><size>").encode(),
        annotation(("cat", 1, 11, 30, 40), size=(0, 0)).encode(),
        re.sub("<size>.*</size>", "", CAT).encode(),
    ],
)
def test_annotations_as_tools_save_them(tmp_path, content):
    voc_folder(tmp_path, {"a": CAT, "b": CAT}, test="a")
    (tmp_path / "Annotations/a.xml").write_bytes(content)
    (tmp_path / "Annotations/._a.xml").write_bytes(b"\0")
    photo = only_photo(tmp_path)
    assert photo.path.endswith("a.jpg") and voc.load(tmp_path, SIZE).classes == ("cat",)
    assert photo.objects.corners.tolist() == [[0, 10, 30, 40]] and not photo.objects.difficult


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CAT[:-5], "is not XML"),
        ("<annotations/>", "holds <annotations>"),
        (annotation(("", 1, 1, 5, 5)), "object 1: it has no <name>"),
        (annotation(("cat", "1,5", 1, 5, 5)), "<xmin> is '1,5'"),
        (annotation(("cat", 1, 1, "nan", 5)), "<xmax> is 'nan'"),
        (annotation(("cat", 9, 1, 5, 5)), "ends before it starts"),
        (annotation(("cat", 0.1, 0.1, 0.5, 0.5)), "shares of the image"),
        (annotation(("cat", 1, 1, 5, 5, "hard")), "<difficult> is 'hard'"),
        (annotation(("cat", 61, 1, 70, 5)), "lies outside"),
        (annotation(("cat", 0, 0, 0, 0)), "lies outside"),
        (CAT.replace("bndbox", "polygon"), "one <bndbox>"),
        (annotation(("cat", 1, 1, 5, 5), size=(80, 120)), "resized"),
        (annotation(("cat", 1, 1, 5, 5), size=(60, 40)), "turned"),
        (annotation(("cat", 1, 1, 5, 5), ("Cat", 1, 1, 5, 5)), "Spell it one way"),
    ],
)
def test_a_wrong_annotation_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(BitmillError, match=rf"a\.xml.*{message}"):
        only_photo(voc_folder(tmp_path, {"a": text}, test="a"))


@pytest.mark.parametrize("name", ["a.JPG", "a.png", "a.tif"])
def test_boxes_are_in_the_upright_image(tmp_path, name):
    voc_folder(tmp_path, {"a": CAT}, test="a")
    (tmp_path / "JPEGImages/a.jpg").unlink()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 60)).save(tmp_path / "JPEGImages" / name, exif=exif)
    assert only_photo(tmp_path).size == (40, 60)


@pytest.mark.parametrize(
    ("lists", "train", "test"),
    [
        ({"trainval": "abc", "train": "a", "val": "bc", "test": "d"}, "abc", "d"),
        ({"trainval": "abc", "train": "a", "val": "bc"}, "a", "bc"),
        ({"train": "ab", "val": "c", "test": "xy"}, "ab", "c"),
        ({"trainval": "abcd", "test": "d"}, "abc", "d"),
        ({"test": ["\ufeffa.jpg\r", "", "JPEGImages/b.jpg "]}, "cd", "ab"),
    ],
)
def test_lists_choose_the_splits_and_never_share_an_image(tmp_path, lists, train, test):
    data = voc.load(voc_folder(tmp_path, dict.fromkeys("abcd", CAT), **lists), SIZE)
    assert (names(data.train), names(data.test)) == (list(train), list(test))


def test_a_devkit_trains_on_both_years_and_tests_on_the_annotated_one(tmp_path):
    voc_folder(tmp_path / "VOC2007", dict.fromkeys("ab", CAT), trainval="a", test="b")
    voc_folder(tmp_path / "VOC2012", dict.fromkeys("cde", CAT), trainval="cd", val="d", test="z")
    (tmp_path / "README").touch()
    data = voc.load(tmp_path, SIZE)
    assert (names(data.train), names(data.test)) == (["a", "c", "d"], ["b"])


def test_without_lists_a_fifth_is_held_out(tmp_path):
    shapes.write(tmp_path / "shapes", 20)
    data = voc.load(tmp_path / "shapes", SIZE)
    assert data.held_out and not data.mirror and data.classes == shapes.CLASSES
    assert 1 <= len(data.test) <= 8 and len({*names(data.train), *names(data.test)}) == 20


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(BitmillError, match="not a folder in VOC layout"):
        voc.load(tmp_path / "nothing", SIZE)
    with pytest.raises(BitmillError, match="lists 'b', which has no annotation"):
        voc.load(voc_folder(tmp_path / "1", {"a": CAT}, test="ab"), SIZE)
    with pytest.raises(BitmillError, match="has an <object>"):
        voc.load(voc_folder(tmp_path / "2", {"a": annotation()}), SIZE)
    (voc_folder(tmp_path / "3", {"a": CAT}, test="a") / "JPEGImages/a.jpg").unlink()
    with pytest.raises(BitmillError, match=r"a\.xml' needs one image"):
        only_photo(tmp_path / "3")


def test_real_annotations(reference_data):
    data = voc.load(reference_data / "voc_sample", SIZE)
    photos = [*data.train.photos, *data.test.photos]
    assert data.classes == voc.CLASSES and len(photos) == 100
    assert len(np.concatenate([photo.objects.labels for photo in photos])) == 273
