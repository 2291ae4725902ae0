import json

import numpy as np
import pytest
from PIL import Image

import bitmill
from bitmill import BitmillError
from bitmill.detection import shapes
from bitmill.train import fit, load_network
from support.detection import annotation, untrained, voc_folder

SMALL = {"backbone": "resnet20", "size": (24, 24), "progress": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Twelve images of shapes, for training and again for testing."""
    folder = tmp_path_factory.mktemp("data") / "shapes"
    shapes.write(folder, 12)
    for path in list(folder.glob("*/*")):
        path.with_name(f"t{path.name}").write_bytes(path.read_bytes())
    (folder / "ImageSets/Main").mkdir(parents=True)
    (folder / "ImageSets/Main/test.txt").write_text("".join(f"t{n:06}\n" for n in range(12)))
    return folder


@pytest.fixture(scope="module", params=["ssd300", "faster-rcnn"])
def trained(request, data, tmp_path_factory):
    recipe = {"epochs": 40, "batch_size": 6, "shift": 0, "zoom": 0, "learning_rate": 5e-3}
    result = fit(request.param, data, recipe=recipe, **SMALL)
    path = tmp_path_factory.mktemp("run") / "model.bml"
    result.model.save(path)
    return result, path


def test_it_fits_its_images_and_eval_repeats_the_figure(command, trained, data):
    result, path = trained
    assert result.map > 0.7 and result.torch_map > 0.7
    report = json.loads(command("eval", path, "--data", data, "--json").out)
    assert (report["map"], report["samples"]) == (result.map, 12)
    assert tuple(report["average_precision"]) == shapes.CLASSES
    assert "VOC07 mAP" in command("eval", path, "--data", data, "--samples", 3).out


def test_boxes_are_in_the_upright_photos_own_pixels(command, trained, data, tmp_path):
    _, path = trained
    truth = bitmill.detection.voc.load(data, (24, 24)).test.photos[0]
    height, width = truth.size
    wide = Image.open(truth.path).resize((6 * width, 2 * height))
    exif = Image.Exif()
    exif[0x0112] = 6
    wide.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "wide.png", exif=exif)
    arguments = ("run", path, tmp_path / "wide.png", "--json", "--min-score", 0.3)
    report = json.loads(command(*arguments, "--draw", tmp_path / "boxes.png").out)
    best = report["predictions"][0]
    errors = np.abs(np.divide(best["box"], [6, 2, 6, 2]) - truth.objects.corners).max(1)
    assert errors.min() < 12
    assert best["label"] == shapes.CLASSES[truth.objects.labels[errors.argmin()]]
    changed = (np.asarray(Image.open(tmp_path / "boxes.png")) != np.asarray(wide)).any(2)
    left, _, right, bottom = map(int, best["box"])
    assert changed[bottom - 1, left + 1 : right - 1].all() and changed.mean() < 0.3
    on_golden = json.loads(command(*arguments, "--on", "golden").out)
    assert on_golden["predictions"] == report["predictions"]


def test_inspect_says_what_runs_on_the_host(command, trained):
    result, path = trained
    regions = result.model.detector.kind == "faster-rcnn"
    assert ("region head runs on the host" in command("inspect", path).out) == regions
    assert (json.loads(command("inspect", path, "--json").out)["host"]["weights"] > 0) == regions


@pytest.fixture(scope="module")
def cats(tmp_path_factory):
    path = tmp_path_factory.mktemp("cats") / "cats.bml"
    untrained("ssd300")[1].save(path)
    return path


def test_drawing_loses_nothing(command, cats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "in/a/1.jpg", "in/b/1.jpg", "in/b/1.bmp":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (30, 20)).save(name)
    np.save("x.npy", np.zeros((2, 24, 32, 3), np.uint8))
    run = ("run", cats, "--on", "golden")
    assert "No box scores above 1" in command(*run, "in", "--draw", "out", "--min-score", 1).out
    drawn = sorted(str(path.relative_to(tmp_path / "out")) for path in tmp_path.glob("out/*/*"))
    assert drawn == ["a/1.jpg", "b/1.bmp.png", "b/1.jpg"]
    for arguments, message in [
        (("in", "--draw", "out"), "already exists"),
        (("in", "--draw", "in", "--force"), "is one of the inputs"),
        (("in", "--draw", "one.png"), "cannot hold 3 pictures"),
        (("in/a", "--draw", "one.gif"), "Name a .png"),
        (("x.npy", "--draw", "out"), "not on an .npy"),
    ]:
        result = command(*run, *arguments)
        assert result.code == 2 and message in result.err
    assert command(*run, "x.npy", "-o", "raw.npz").code == 0
    assert len(np.load("raw.npz")) == len(bitmill.load(cats).outputs)
    assert "not a detector" in command("run", "pretrained:lenet5-tbn", "in", "--draw", "o").err


def test_the_simulator_gives_the_same_boxes(command, data, tmp_path):
    untrained("faster-rcnn", shape=(3, 16, 16))[1].save(tmp_path / "net.bml")
    run = ("run", tmp_path / "net.bml", data / "JPEGImages/000000.jpg", "--min-score", 0, "--json")
    simulated, golden = (json.loads(command(*run, "--on", on).out) for on in ("sim", "golden"))
    assert simulated == golden and golden["predictions"]


def test_classes_are_matched_by_name(command, cats, data, tmp_path):
    voc_folder(tmp_path, {"a": annotation(("Dog", 1, 1, 30, 30), ("ant", 1, 1, 9, 9))}, test="a")
    report = json.loads(command("eval", cats, "--data", tmp_path, "--on", "golden", "--json").out)
    assert report["average_precision"]["ant"] == 0 and report["notes"][0].endswith("0: ant.")
    assert "is among the model's (cat, dog)" in command("eval", cats, "--data", data).err


def test_a_backbone_starts_from_a_classifiers_run(command, data, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 100, (20, 8, 8, 3), np.uint8)
    np.savez(tmp_path / "x.npz", x_train=x, y_train=np.arange(20) % 2)
    first, second = tmp_path / "classifier", tmp_path / "detector"
    classifier = fit("resnet20", tmp_path / "x.npz", first, method="bireal", epochs=1)
    (tmp_path / "still.toml").write_text("epochs = 1\nlearning_rate = 1e-9\nplain_sign = false")
    arguments = ("train", "ssd300", "--data", data, "--size", "16x16", "-o", second)
    arguments += ("--recipe", tmp_path / "still.toml", "--backbone")
    assert "no 'stem.layer.weight' of shape" in command(*arguments, first, "--grey").err
    assert "Did you mean 'resnet20'" in command(*arguments, "resnet-20").err
    assert 0 <= json.loads(command(*arguments, first, "--json").out)["map"] <= 1
    assert "began with" in command(*arguments, "resnet20", "--method", "bireal", "--resume").err
    assert bitmill.load(second / "model.bml").preprocessing == classifier.model.preprocessing
    ours, theirs = load_network(second).backbone.stage3[5], load_network(first).stage3[5]
    assert type(ours.branch.layer.input_quantizer).__name__ == "BiRealInput"
    latent, signs = ours.branch.layer.weight, theirs.branch.layer.weight
    assert (latent.sign() == signs).float().mean() > 0.999 and latent.abs().mean() < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": {"loss": "hinge"}}, "loss is for classifiers"),
        ({"teacher": "run"}, "has no teacher"),
        ({"preprocessing": bitmill.Preprocessing(crop=0.9)}, "sees whole photos"),
    ],
)
def test_a_classifiers_options_are_refused(data, options, message):
    with pytest.raises(BitmillError, match=message):
        fit("ssd300", data, **SMALL, **options)
