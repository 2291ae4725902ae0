import numpy as np
import pytest
from PIL import ExifTags, Image

from bitmill import BitmillError
from bitmill.data import images
from support.classifiers import pixels, save_image

RGB = pixels(4, 6, 3)
GREY = pixels(4, 6)


def read(path, shape=(4, 6, 3), **options):
    return images.read([path], shape, **options)[0]


@pytest.mark.parametrize(
    ("mode", "name"),
    [("RGB", "a.BMP"), ("RGBA", "a.png"), ("P", "a.png"), ("P", "a.gif"), ("CMYK", "a.tif")],
)
def test_colour_modes(tmp_path, mode, name):
    image = Image.fromarray(RGB)
    (image.quantize(256) if mode == "P" else image.convert(mode)).save(tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name), RGB)


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (6, 4), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    np.testing.assert_allclose(read(tmp_path / "a.jpg")[0, 0], (200, 30, 90), atol=2)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("array", "name"),
    [
        (GREY, "a.png"),
        (np.dstack([GREY] * 3), "a.png"),
        (np.dstack([GREY, np.full_like(GREY, 255)]), "a.png"),
        (GREY.astype("<u2") * 257, "a.png"),
        (GREY.astype("<u2") * 256, "a.png"),
        (GREY.astype("<u2") * 257, "a.pgm"),
        ((GREY.astype("u2") * 257).astype(">u2"), "a.tiff"),
    ],
)
def test_grey_in_every_depth(tmp_path, array, name, channels):
    found = read(save_image(tmp_path / name, array), (4, 6, channels))
    np.testing.assert_array_equal(found, np.dstack([GREY] * channels))


def test_what_transparency_hides_stays_hidden(tmp_path):
    alpha = np.where(GREY > 128, 255, 0).astype(np.uint8)
    found = read(save_image(tmp_path / "a.png", np.dstack([RGB, alpha])))
    np.testing.assert_array_equal(found, np.where(alpha[..., None], RGB, 255))


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(tmp_path, name, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_image(tmp_path / name, np.rot90(RGB, turns), exif=exif, lossless=True)
    np.testing.assert_array_equal(read(path), RGB)


def test_other_sizes_are_stretched_or_cut(tmp_path):
    photo = np.zeros((80, 240, 3), np.uint8)
    photo[10:70, 75:165] = 200
    path = save_image(tmp_path / "a.png", photo)
    assert (read(path, crop=0.5) == 200).all()
    assert read(path)[0, 0, 0] == 0 and read(path)[2, 3, 0] > 150
    np.testing.assert_array_equal(read(save_image(tmp_path / "b.png", RGB), crop=0.5), RGB)


def test_random_parts_follow_the_seed(tmp_path):
    paths = [save_image(tmp_path / "a.png", pixels(100, 130, 3))] * 20
    first, again = (images.read(paths, (8, 8, 3), rng=np.random.default_rng(1)) for _ in range(2))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique(first, axis=0)) == 20


def test_stray_files_and_link_loops_are_passed_over(tmp_path):
    kept = [save_image(tmp_path / name, RGB) for name in ("B.JPG", "a.png", "sub/c.Jpeg")]
    for name in ".DS_Store", "._a.png", "Thumbs.db", "notes.txt", "__MACOSX/a.png", ".git/a.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\0")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert images.find(tmp_path) == list(map(str, kept))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("suffix", ["png", "jpg", "gif", "tiff", "bmp", "webp"])
def test_a_cut_file_is_named(tmp_path, suffix):
    path = save_image(tmp_path / f"cut.{suffix}", pixels(64, 64, 3))
    whole = path.read_bytes()
    for length in 0, 20, len(whole) // 2:
        path.write_bytes(whole[:length])
        with pytest.raises(BitmillError, match=f"cut.{suffix}"):
            read(path)


@pytest.mark.skipif(".avif" not in Image.registered_extensions(), reason="Pillow lacks AVIF")
def test_a_damaged_avif_is_named(tmp_path):
    path = save_image(tmp_path / "a.avif", RGB)
    path.write_bytes(path.read_bytes().replace(b"av01", b"av02"))
    with pytest.raises(BitmillError, match=r"a\.avif"):
        read(path)


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_pixels_of_unknown_range_are_refused(tmp_path, dtype):
    with pytest.raises(BitmillError, match="not 8-bit or 16-bit"):
        read(save_image(tmp_path / "a.tiff", GREY.astype(dtype)))


def test_postscript_is_not_opened(tmp_path):
    with pytest.raises(BitmillError, match="cannot identify"):
        read(save_image(tmp_path / "a.png", RGB, format="EPS"))
