import numpy as np
import pytest

from bitmill import BitmillError, data, golden
from bitmill.evaluation import evaluate
from support import random_models
from support.classifiers import COLOURS, channel_sums, colour_folder, flattened, pixels, tinted

NAMED = golden.Engine(channel_sums(classes=COLOURS))
NAMELESS = golden.Engine(channel_sums())


def saved(folder, x, y):
    np.savez(folder / "set.npz", x_test=x, y_test=y)
    return folder / "set.npz"


def test_accuracy_and_top5_count_the_first_of_equal_scores(tmp_path):
    x, y = pixels(600, 12) % 3, pixels(600, seed=1) % 12
    order = np.argsort(-x.astype(int), axis=1, kind="stable")
    steps = []
    result = evaluate(
        golden.Engine(flattened(12)), saved(tmp_path, x, y), progress=lambda *s: steps.append(s)
    )
    assert result.accuracy == (order[:, 0] == y).mean()
    assert result.top5 == (order[:, :5] == y[:, None]).any(axis=1).mean()
    assert steps == [(256, 600), (512, 600), (600, 600)]


def test_a_sample_of_sorted_data_covers_it(tmp_path):
    path = saved(tmp_path, tinted([0] * 300), [0] * 150 + [1] * 150)
    result = evaluate(NAMED, path, samples=100)
    assert result.samples == 100 and 0.35 < result.accuracy < 0.65


@pytest.mark.parametrize(
    "names", [COLOURS, ("RED", "Green", "b_lue"), ("red", None, "blue"), (None, "01", "2")]
)
def test_folder_names_are_matched_to_the_models(tmp_path, names):
    result = evaluate(NAMED, colour_folder(tmp_path, names, size=(9, 9)), split=None)
    assert (result.accuracy, result.samples) == (1, 5 * sum(map(bool, names)))


def test_numerals_that_are_names_are_not_taken_for_numbers(tmp_path):
    engine = golden.Engine(channel_sums(classes=("1", "2", "3")))
    assert evaluate(engine, colour_folder(tmp_path / "a", ("1", "2"))).accuracy == 1
    with pytest.raises(BitmillError, match="class '0'"):
        evaluate(engine, colour_folder(tmp_path / "b", ("0", "1", "2")))


def test_a_model_without_names_takes_sorted_order_and_says_so(tmp_path):
    result = evaluate(NAMELESS, colour_folder(tmp_path / "test", ("a", "b", "c")))
    assert result.accuracy == 1 and "sorted order" in result.notes[0]
    with pytest.raises(BitmillError, match="numbers from 0 to 2"):
        evaluate(NAMELESS, colour_folder(tmp_path / "two", ("a", "b")))


def test_unknown_classes_are_refused(tmp_path):
    with pytest.raises(BitmillError, match=r"class 'teal'.*red, green, blue"):
        evaluate(NAMED, colour_folder(tmp_path / "a", ("red", "teal", "blue")))
    with pytest.raises(BitmillError, match="class '3'"):
        evaluate(NAMED, saved(tmp_path, tinted([0, 1, 2]), [1, 2, 3]))


def test_only_held_out_images_are_scored_by_default(tmp_path):
    result = evaluate(NAMED, colour_folder(tmp_path))
    assert result.samples == 3 and "--split all" in result.notes[0]


def test_a_model_is_scored_on_the_split_that_its_training_made(tmp_path):
    folder = colour_folder(tmp_path, each=40)
    held_out = len(data.load(folder).test)
    assert held_out != 24
    for split, samples in (None, 24), ("held-out", held_out), ("given", 120):
        engine = golden.Engine(NAMED.model.replace(split=split))
        assert evaluate(engine, folder).samples == samples
        assert evaluate(engine, data.load(folder)).samples == samples


def test_a_training_folder_is_called_that(tmp_path):
    for part in "train", "test":
        colour_folder(tmp_path / part)
    assert "These are training images" in evaluate(NAMED, tmp_path / "train").notes[0]


def test_numbers_mean_nothing_to_a_model_whose_names_were_sorted(tmp_path):
    engine, x = golden.Engine(channel_sums(classes=("ant", "bee", "cat"))), tinted([0, 1, 2])
    for numbered in saved(tmp_path, x, [0, 1, 2]), colour_folder(tmp_path / "a", "012"):
        with pytest.raises(BitmillError, match="sorted names"):
            evaluate(engine, numbered)
    named = {"x_test": x, "y_test": [2, 0, 1], "classes": ["bee", "cat", "ant"]}
    assert evaluate(engine, named).accuracy == 1


def test_numbers_serve_for_the_order_of_a_named_set(tmp_path):
    cifar10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship"]
    cifar10.append("truck")
    path = saved(tmp_path, np.eye(10, dtype="u1"), range(10))
    assert evaluate(golden.Engine(flattened(10, classes=cifar10)), path).accuracy == 1


def test_leading_zeros_do_not_turn_names_into_numbers(tmp_path):
    engine = golden.Engine(channel_sums(classes=("1", "2", "3")))
    assert evaluate(engine, colour_folder(tmp_path, ("01", "02"))).accuracy == 1


@pytest.mark.parametrize("shape", [(3, 3, 3), (8, 8, 8), (8, 4, 4), (5, 6, 7), (3, 8, 2)])
@pytest.mark.parametrize("last", [False, True])
def test_arrays_are_read_as_the_engine_reads_them(tmp_path, shape, last):
    source = (*shape[1:], shape[0]) if last else shape
    engine = golden.Engine(channel_sums(shape, source, last))
    x = pixels(50, *source) / 255
    assert evaluate(engine, saved(tmp_path, x, engine(x).argmax(1))).accuracy == 1


def test_float_targets_are_scored_by_their_error(tmp_path):
    x = pixels(20, 4, 6, 3)
    path = saved(tmp_path, x, x.sum(axis=(1, 2)) + np.array([0.5, -2.0, 0.5]))
    result = evaluate(NAMELESS, path)
    assert (result.rmse, result.mae, result.samples) == pytest.approx((1.5**0.5, 1, 20))
    with pytest.raises(BitmillError, match=r"is a classifier.*float targets"):
        evaluate(NAMED, path)


def test_resizing_is_reported(tmp_path):
    result = evaluate(NAMED, saved(tmp_path, tinted([0, 1, 2], (8, 8)), [0, 1, 2]), split=None)
    assert result.accuracy == 1 and "(8, 8, 3)" in result.notes[0]


def test_floats_are_the_sources_own(tmp_path):
    x, y = tinted([0, 1, 2]), [0, 1, 2]
    assert evaluate(NAMED, saved(tmp_path, x.transpose(0, 3, 1, 2) / 255, y)).accuracy == 1
    with pytest.raises(BitmillError, match="look like pixels"):
        evaluate(NAMED, saved(tmp_path, x.astype(float), y))


def test_flat_colour_rows_are_not_stretched_into_pictures(tmp_path):
    with pytest.raises(BitmillError, match=r"\(1, 72, 1\)"):
        evaluate(NAMED, saved(tmp_path, tinted([0, 1]).reshape(2, -1), [0, 1]))


def test_a_feature_map_has_no_accuracy():
    builder = random_models.Builder(0, (2, 3, 3), random_models.TERNARY)
    builder.layer(quantize=random_models.BIPOLAR)
    with pytest.raises(BitmillError, match="not a score"):
        evaluate(golden.Engine(builder.model()), "digits")
