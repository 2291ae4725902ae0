import numpy as np
import pytest

from bitmill import BitmillError, Preprocessing, golden
from bitmill.batches import Layout, as_batch
from support.classifiers import channel_sums, flattened, pixels

NORMAL = Preprocessing(mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))


def test_a_float32_batch_is_not_copied():
    x = np.zeros((2, 3, 4, 6), np.float32)
    assert as_batch(channel_sums(), x) is x


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4"])
@pytest.mark.parametrize("last", [False, True])
def test_floats_in_any_layout(dtype, last):
    x = pixels(2, 3, 4, 6).astype(np.float32) / 256
    given = (x.transpose(0, 2, 3, 1) if last else x).astype(dtype)
    model = channel_sums(preprocessing=NORMAL)
    np.testing.assert_array_equal(as_batch(model, given), x, strict=True)
    np.testing.assert_array_equal(as_batch(model, given[0]), x[:1], strict=True)
    np.testing.assert_array_equal(as_batch(model, given.tolist()), x, strict=True)


def test_pixels_are_preprocessed_in_any_layout():
    images = pixels(2, 4, 6, 3)
    expected = ((images / 255 - NORMAL.mean) / NORMAL.std).transpose(0, 3, 1, 2)
    model = channel_sums(preprocessing=NORMAL)
    for given in images, images.transpose(0, 3, 1, 2):
        np.testing.assert_allclose(as_batch(model, given), expected, atol=1e-6)
        np.testing.assert_allclose(as_batch(model, given[1]), expected[1:], atol=1e-6)


@pytest.mark.parametrize("source", [(1, 4, 4), (4, 4, 1), (4, 4), (16,), (1, 16)])
@pytest.mark.parametrize("given", [(1, 4, 4), (4, 4, 1), (4, 4), (16,)])
def test_grey_images_fit_any_source(source, given):
    images = pixels(3, *given)
    engine = golden.Engine(flattened(*source))
    np.testing.assert_array_equal(engine(images), images.reshape(3, 16))
    np.testing.assert_array_equal(engine(images[0]), images.reshape(3, 16)[:1])


@pytest.mark.parametrize(
    "model",
    [channel_sums(source_shape=(4, 6, 3), channels_last=True), channel_sums(source_shape=(72,))],
    ids=["channels last", "flat"],
)
def test_colours_reach_their_channels(model):
    images = pixels(2, 4, 6, 3)
    for given in images, images.transpose(0, 3, 1, 2):
        np.testing.assert_array_equal(golden.Engine(model)(given), images.sum(axis=(1, 2)))


def test_a_source_that_flattens_channels_last_keeps_its_order():
    images = pixels(2, 4, 6, 3)
    np.testing.assert_array_equal(golden.Engine(flattened(4, 6, 3))(images), images.reshape(2, -1))


def test_a_cube_is_read_as_documented():
    model, cube = channel_sums((3, 3, 3)), pixels(1, 3, 3, 3)
    np.testing.assert_array_equal(as_batch(model, cube / 256), cube / 256)
    np.testing.assert_allclose(as_batch(model, cube), cube.transpose(0, 3, 1, 2) / 255, atol=1e-7)


def test_the_colour_order_of_a_flat_input_is_not_guessed():
    model = flattened(48)
    assert not Layout.of(model.input).picture
    with pytest.raises(BitmillError, match=r"shape \(48,\)"):
        as_batch(model, pixels(2, 4, 4, 3))


def test_pixels_need_preprocessing():
    with pytest.raises(BitmillError, match="--pixel-scale, --mean and --std"):
        as_batch(channel_sums(preprocessing=None), pixels(4, 6, 3))


def test_preprocessing_must_suit_the_channels():
    with pytest.raises(BitmillError, match="3 mean"):
        as_batch(flattened(1, 4, 4, preprocessing=NORMAL), pixels(4, 4))


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (np.full((1, 3, 4, 6), np.nan, np.float32), "NaN"),
        (np.full((4, 6, 3), -np.inf), "infinity"),
        (np.full((3, 4, 6), 1e300), "too large"),
        (np.zeros((0, 3, 4, 6), np.float32), "empty"),
        (np.zeros((2, 3, 6, 4), np.float32), r"\(2, 3, 6, 4\)"),
        (np.zeros((2, 72)), r"\(3, 4, 6\)"),
        (np.zeros((2, 3, 4, 6), int), "int64"),
        (np.zeros((2, 3, 4, 6), complex), "complex"),
        (np.float32(1), "shape"),
        ([[1.0], [1.0, 2.0]], "differ in shape"),
        ("cat.png", "not the path"),
    ],
)
def test_bad_input_is_refused(x, cause):
    with pytest.raises(BitmillError, match=cause):
        as_batch(channel_sums(), x)
