import numpy as np
import pytest
from PIL import Image

from bitmill import BitmillError, Preprocessing, cpu, golden
from bitmill.batches import as_batch
from support.classifiers import channel_sums, flattened, pixels

SHAPE = (3, 8, 12)
PIXELS = pixels(4, *SHAPE)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RULES = {
    "by 64": Preprocessing(pixel_scale=1 / 64),
    "by 64, centred": Preprocessing(pixel_scale=1 / 64, mean=2),
    "by 255": Preprocessing(),
    "to ±1": Preprocessing(mean=0.5, std=0.5),
    "ImageNet": Preprocessing(mean=MEAN, std=STD),
    "raw": Preprocessing(pixel_scale=1),
}


def scaled(rule, x=PIXELS):
    """In float32 and in torchvision's order of steps, which rounds in its own way."""
    mean, std = (np.float32(v).reshape(-1, 1, 1) for v in (rule.mean, rule.std))
    return (x.astype("f4") / np.float32(1 / rule.pixel_scale) - mean) / std


def resized(x):
    planes = [Image.fromarray(plane).resize((12, 8), Image.Resampling.BILINEAR) for plane in x]
    return np.array(planes)[None]


@pytest.mark.parametrize("own", RULES)
def test_only_a_models_own_scaling_is_taken(own):
    model = channel_sums(SHAPE, preprocessing=RULES[own])
    for name in {own, "by 255", "to ±1", "ImageNet"} | ({"raw"} - {own}):
        x = scaled(RULES[name])
        if name == own:
            assert as_batch(model, x) is x
            continue
        for given in x, x[:1], x.astype(float), np.moveaxis(x, 1, -1):
            with pytest.raises(BitmillError, match="look like pixels"):
                as_batch(model, given)


@pytest.mark.parametrize("own", RULES)
def test_floats_that_show_no_mistake_are_taken(own):
    rule, random = RULES[own], np.random.default_rng(0)
    model, dark = channel_sums(SHAPE, preprocessing=rule), scaled(rule, PIXELS // 4)
    noise = random.normal(size=PIXELS.shape), random.random(PIXELS.shape)
    for x in dark, resized(scaled(rule)[0, :, :3, :4]), *noise, dark * 0, dark * 0 + 0.2:
        assert len(as_batch(model, x)) == len(x)


def test_pixels_by_255_are_noticed_after_resizing_rounding_or_a_blank_sample():
    model = channel_sums(SHAPE, preprocessing=RULES["by 64"])
    smooth = resized(np.eye(3, 4, dtype="f4")[None].repeat(3, 0))
    smooth /= smooth.max()
    for x in smooth, smooth.astype("f2"), np.concatenate([PIXELS[:1] * 0, PIXELS]) / 255:
        with pytest.raises(BitmillError, match="divided by 255"):
            as_batch(model, x)


@pytest.mark.parametrize("own", sorted(RULES.keys() - {"raw"}))
def test_pixels_less_their_mean_are_noticed(own):
    model = channel_sums(SHAPE, preprocessing=RULES[own])
    for mean in 128, np.reshape([103.939, 116.779, 123.68], (3, 1, 1)):
        with pytest.raises(BitmillError, match="centred but not scaled"):
            as_batch(model, PIXELS.astype("f4") - mean)


def test_without_preprocessing_the_input_quantizer_shows_the_scale():
    model, x = channel_sums(SHAPE, preprocessing=None), PIXELS.astype("f4")
    with pytest.raises(BitmillError, match=r"unscaled data.*reach about 1\."):
        as_batch(model, x)
    outlier = x / 255
    outlier[0, 0, 0, 0] = 1000
    assert as_batch(model, outlier) is outlier


def test_a_vector_is_numbers_of_any_type():
    engine, x = golden.Engine(flattened(16, preprocessing=None)), pixels(3, 16) % 2
    for dtype in "u1", "i2", "i8", bool:
        np.testing.assert_array_equal(engine(x.astype(dtype)), 255.0 * x)
    with pytest.raises(BitmillError, match="--pixel-scale"):
        engine(pixels(3, 16))


@pytest.mark.parametrize("kind", [golden.Engine, cpu.Engine])
def test_every_call_of_an_engine_checks(kind):
    engine = kind(channel_sums(SHAPE, preprocessing=RULES["by 64"]))
    for call in engine, engine.trace, engine.quantize:
        with pytest.raises(BitmillError, match="divided by 255"):
            call(scaled(RULES["by 255"]))
