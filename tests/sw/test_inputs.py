from pathlib import Path

import numpy as np
import pytest

from bitmill import BitmillError, Preprocessing, inputs
from bitmill.batches import as_batch
from support.classifiers import channel_sums, flattened, pixels, save_image

MODEL = channel_sums()


def test_files_folders_and_arrays_keep_their_order(tmp_path):
    x = pixels(305, 4, 6, 3)
    paths = [tmp_path / name for name in ("z.png", "many.npy", "folder", "one.NPY")]
    save_image(paths[0], x[0])
    np.save(paths[1], np.asfortranarray(x[1:302]))
    save_image(paths[2] / "a.png", x[302])
    save_image(paths[2] / "b" / "c.PNG", x[303])
    with paths[3].open("wb") as file:
        np.save(file, as_batch(MODEL, x[304])[0].astype(float))
    np.testing.assert_array_equal(inputs.read(MODEL, paths), as_batch(MODEL, x), strict=True)
    np.testing.assert_array_equal(inputs.read(MODEL, paths, limit=3), as_batch(MODEL, x[:3]))
    names = [name.removeprefix(f"{tmp_path}/") for name in inputs.Inputs(MODEL, paths).names]
    assert names[:2] == ["z.png", "many.npy[0]"]
    assert names[-3:] == ["folder/a.png", "folder/b/c.PNG", "one.NPY"]


def test_the_models_crop_is_applied(tmp_path):
    photo = np.pad(np.full((60, 90), 255, np.uint8), 15)
    path = save_image(tmp_path / "a.png", photo)
    assert (inputs.read(channel_sums(preprocessing=Preprocessing(crop=0.4)), path) == 1).all()
    assert (inputs.read(MODEL, path) < 1).any()


def test_a_flat_square_input_takes_image_files(tmp_path):
    path = save_image(tmp_path / "a.png", pixels(4, 4))
    np.testing.assert_allclose(inputs.read(flattened(16), path) * 255, pixels(1, 16), atol=1e-4)
    with pytest.raises(BitmillError, match=r"a\.png.*Give an \.npy"):
        inputs.read(flattened(48), path)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.full((3, 4, 6), np.nan), "NaN"),
        (np.zeros((0, 3, 4, 6)), "empty"),
        (pixels(2, 5, 5, 3), "shape"),
        (pixels(2, 4, 6, 3).astype("f4"), "look like pixels"),
        (np.array([{}]), "Python objects"),
    ],
)
def test_a_bad_array_is_named(tmp_path, array, cause):
    np.save(tmp_path / "bad.npy", array)
    with pytest.raises(BitmillError, match=f"bad.npy.*{cause}"):
        inputs.read(MODEL, tmp_path / "bad.npy")


def test_a_cut_array_is_named(tmp_path):
    path = tmp_path / "cut.npy"
    np.save(path, pixels(4, 6, 3))
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(BitmillError, match=r"cut\.npy"):
            inputs.read(MODEL, path)


def test_paths_that_hold_no_input(tmp_path):
    (tmp_path / "a.npz").touch()
    (tmp_path / "a.txt").write_text("hello")
    causes = {".": "no images", "b.png": "no input", "a.npz": "eval", "a.txt": "cannot read"}
    for name, cause in causes.items():
        with pytest.raises(BitmillError, match=cause):
            inputs.read(MODEL, tmp_path / name)


def test_more_arrays_than_a_process_may_have_open(tmp_path):
    x = pixels(300, 4, 6, 3)
    for index, sample in enumerate(x):
        np.save(tmp_path / f"{index:03}.npy", sample)
    before = len(list(Path("/dev/fd").iterdir()))
    found = inputs.Inputs(channel_sums(), sorted(tmp_path.iterdir()))
    assert len(list(Path("/dev/fd").iterdir())) <= before
    np.testing.assert_array_equal(np.concatenate(list(found)), as_batch(channel_sums(), x))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_pixels_divided_by_255_are_taken_only_by_a_model_that_expects_them(tmp_path, dtype):
    x, path = pixels(2, 4, 6, 3), tmp_path / "x.npy"
    by_64 = channel_sums(preprocessing=Preprocessing(pixel_scale=1 / 64))
    np.save(path, (x / 255).astype(dtype))
    np.testing.assert_array_equal(inputs.read(channel_sums(), path), as_batch(channel_sums(), x))
    with pytest.raises(BitmillError, match="pixels divided by 255"):
        inputs.read(by_64, path)
    # Its own floats may happen to lie between 0 and 1, as may any signal.
    for own in x // 4 / 64, x // 128, np.random.default_rng(0).random(x.shape):
        np.save(path, own.astype(dtype))
        assert len(inputs.read(by_64, path)) == 2
    np.save(path, x.astype(dtype) * 257)
    with pytest.raises(BitmillError, match="look like pixels"):
        inputs.read(by_64, path)
