import numpy as np
import pydantic
import pytest
import torch

import bitmill
from bitmill import BitmillError, cpu, detection, golden, zoo
from bitmill.detection.box_feed import Detection, moved
from bitmill.detection.decoding import decode
from bitmill.model.detector import Dense
from bitmill.train import Recipe
from bitmill.train.augment import warp
from support.detection import CLASSES, untrained


@pytest.fixture(scope="module", params=zoo.DETECTORS)
def detector(request):
    return untrained(request.param, "float")


def test_the_full_size_ssd_has_the_papers_grids_and_boxes():
    with torch.device("meta"):
        outputs = zoo.build("ssd300", "float", 20).eval()(torch.empty(1, 3, 300, 300))
    assert [y.shape[2] for y in outputs] == [38, 19, 10, 5, 3, 1] * 2
    assert sum(y.numel() for y in outputs[:6]) == 8732 * 21


def test_faster_rcnn_keeps_stride_16_and_a_classifiers_weights():
    with torch.device("meta"):
        network, classifier = zoo.build("faster-rcnn", "float"), zoo.build("resnet34", "float")
        assert network.eval()(torch.empty(1, 3, 600, 800))[0].shape == (1, 256, 38, 50)
    assert network.backbone.state_dict().keys() < classifier.state_dict().keys()


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [
        ("ssd300", "tbn", {"delta": "sample"}),
        ("ssd300", "dorefa", {}),
        ("faster-rcnn", "bireal", {"backbone": "resnet18", "shape": (1, 65, 70)}),
    ],
)
def test_golden_and_cpu_agree_in_every_layer(name, method, options):
    _, model, x = untrained(name, method, **options)
    expected = golden.Engine(model).trace(x[:1].numpy())
    with cpu.Engine(model, threads=1) as engine:
        np.testing.assert_equal(engine.trace(x[:1].numpy()), expected)


def test_the_integer_outputs_follow_torchs(detector):
    network, model, x = detector
    for ours, theirs in zip(golden.Engine(model)(x.numpy()), network(x), strict=True):
        theirs = theirs.numpy(force=True)
        assert np.linalg.norm(ours - theirs) < 0.1 * np.linalg.norm(theirs)


def test_a_saved_model_decodes_as_the_network_does(detector, tmp_path):
    network, model, x = detector
    model.save(tmp_path / "net.bml")
    loaded = bitmill.load(tmp_path / "net.bml")
    assert loaded == model != model.replace(detector=None)
    outputs = [y.detach() for y in network(x)]
    pairs = zip(detection.Decoder(loaded)(outputs), decode(network.host, outputs), strict=True)
    for ours, theirs in pairs:
        assert len(ours.scores) and set(ours.labels) <= {0, 1}
        assert ours.corners.min() >= 0 and (ours.corners[:, 2:] <= (32, 24)).all()
        np.testing.assert_equal(vars(ours), vars(theirs))


def test_a_detector_that_does_not_fit_its_model_is_refused(detector):
    _, model, _ = detector
    for change in (
        {"classes": None},
        {"classes": (*CLASSES, "owl")},
        {"outputs": model.outputs[::-1]},
        {"outputs": model.outputs[:-1]},
        {"preprocessing": bitmill.Preprocessing(crop=0.9)},
        {"detector": dict(model.detector) | {"scales": (0.5,)}},
    ):
        with pytest.raises(pydantic.ValidationError):
            model.replace(**change)
    with pytest.raises(pydantic.ValidationError, match="infinite"):
        Dense(weight=[[np.inf]], bias=[0])


def test_every_weight_learns_even_beside_an_empty_image(detector):
    network, _, x = detector
    targets = torch.tensor([[[1.0, 2, 2, 20, 20]], [[-1.0] * 5]])
    losses = Detection(network.host)(network, x[:2], targets)
    gradients = torch.autograd.grad(losses["loss"], list(network.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients) and gradients[0].any()
    assert Detection(network.host)(network, x[:2], targets[[1, 1]])["loss"].isfinite()


def test_boxes_move_with_their_pixels():
    torch.manual_seed(0)
    images = torch.zeros(32, 1, 80, 120)
    images[:, :, 25:45, 30:70] = 1
    targets = torch.tensor([[1.0, 30, 25, 70, 45], [-1] * 5, [0, 0, 0, 2, 2]]).repeat(32, 1, 1)
    recipe = Recipe(epochs=1, batch_size=2, shift=6, mirror=True, rotate=15, zoom=0.3)
    images, matrices = warp(images, recipe, 1)
    targets = moved(targets, matrices, images.shape[2:])
    for image, (label, *box) in zip(images, targets[:, 0].tolist(), strict=True):
        rows, columns = (image[0] > 0.3).numpy().nonzero()
        seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert label == 1 and box == pytest.approx(seen, abs=1.2)
    assert set(targets[:, 1, 0].tolist()) == {-1} and set(targets[:, 2, 0].tolist()) == {-1, 0}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ssd300", {"backbone": "resnet43"}, "Did you mean 'resnet34'"),
        ("ssd300", {"backbone": "resnet18", "shape": (3, 32, 32)}, "at least 64×64"),
        ("faster-rcnn", {"quantize_last": True}, "stay at 8 bits"),
        ("lenet5", {"backbone": "resnet18"}, "take a backbone"),
    ],
)
def test_what_cannot_be_built_is_refused(name, options, message):
    with pytest.raises(BitmillError, match=message):
        zoo.build(name, **options)


def test_another_models_outputs_are_not_decoded():
    _, model, x = untrained("ssd300")
    outputs = golden.Engine(model)(x[:1].numpy())
    for wrong in outputs[1:], outputs[0], [y[0] for y in outputs]:
        with pytest.raises(BitmillError, match="an engine of the same model"):
            detection.Decoder(model)(wrong)
