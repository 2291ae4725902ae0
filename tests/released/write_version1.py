"""Writes the files in version1/. It ran once, on the code of release 0.1.0 (commit e9fd547):

    cp tests/support/released.py RELEASE/tests/support
    PYTHONPATH=RELEASE/sw:RELEASE/tests python tests/released/write_version1.py

The files stand for those that users hold, so they are never written again.
"""

import json
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import torch

import bitmill
from bitmill import golden
from bitmill.model import WIDE, Affine, Input, Layer, Model, Output, Ternarize, signed, unsigned
from bitmill.model.detector import DefaultBoxes, Dense, RegionHead
from bitmill.train.loop import Trainer
from support import random_models
from support.released import KILLED, layout_digest, own_network, photo_folder

HOME = Path(__file__).with_name("version1")


def store(name, model, x):
    """The model, and beside it an input with every layer's integers and every output."""
    if not (HOME / f"{name}.bml").exists():
        model.save(HOME / f"{name}.bml")
    engine = golden.Engine(model)
    outputs = engine(x)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    layers = {f"layer {layer}": values for layer, values in engine.trace(x).items()}
    np.savez_compressed(HOME / f"{name}.npz", *outputs, x=x, **layers)


def every_encoding():
    """Each encoding as weights and as activations."""
    builder, encodings = random_models.Builder(0, (3, 4, 5), signed(8)), random_models.ENCODINGS
    for weights, activations in zip(encodings, reversed(encodings), strict=True):
        builder.layer(builder.conv(4, (1, 3), weights, padding=(0, 1, 0, 1)), quantize=activations)
    return builder.model(), builder.x


def unusual_shifts():
    """Every shift and pre-shift of an affine, with ties, saturation, and the ends of Δ's range."""
    builder = random_models.Builder(1, (40, 3, 4), unsigned(8), samples=4)
    conv, random, layers = builder.conv(16, (2, 2), signed(8)), builder.rng, []
    for shift in range(25):
        slopes = random.integers(-(2**15), 2**15, (2, 16)) >> max(0, 14 - shift)
        affine = Affine(
            offset=random.integers(-(2**16), 2**16, 16),
            pre_shift=random.permutation(16),
            positive=slopes[0],
            negative=slopes[1],
            bias=random.integers(-16, 16, 16) << shift >> 1,
            shift=shift,
            encoding=WIDE,
            low=WIDE.low,
            high=WIDE.high,
        )
        reads = {"source": "shift0"} if shift % 12 else {"source": "input", "gather": conv}
        layers.append(Layer(name=f"shift{shift}", affine=affine, **reads))
    for multiplier, shift in (0, 0), (1, 0), (1, 7), (WIDE.high, 22), (WIDE.high, 62):
        ternarize = Ternarize(multiplier=multiplier, shift=shift)
        layers.append(Layer(name=f"Δ {multiplier}>>{shift}", source="shift12", quantize=ternarize))
    ends = {"scale": np.ones(16), "bias": np.zeros(16), "source_shape": (16, 2, 3)}
    outputs = [Output(layer=layer.name, **ends) for layer in layers[24:27]]
    return Model(input=builder.input, layers=layers, outputs=outputs), builder.x


def edges():
    """Pixels, channels last on both sides, both softmaxes, and class names."""
    builder = random_models.Builder(2, (3, 4, 5), signed(4))
    builder.layer(builder.conv(2, (3, 3), signed(3)))
    ends = {"layer": builder.last, "scale": [0.02, -0.01], "bias": [0.5, 0]}
    model = builder.model().replace(
        input=Input(**dict(builder.input) | {"source_shape": (4, 5, 3), "channels_last": True}),
        outputs=[
            Output(**ends, source_shape=(12,), activation="log_softmax"),
            Output(**ends, source_shape=(2, 3, 2), channels_last=True, activation="softmax"),
        ],
        preprocessing=bitmill.Preprocessing(mean=(0.5, 0.4, 0.3), std=(0.1,), crop=0.875),
        classes=("é", '"<b>'),
    )
    return model, builder.rng.integers(256, size=(3, 4, 5, 3), dtype=np.uint8)


def detector(kind):
    builder = random_models.Builder(3, (3, 6, 6), signed(4))
    features = builder.layer(builder.conv(2, (3, 3), signed(3)), affine=signed(8))
    heads = [
        builder.layer(builder.conv(filters, (1, 1), signed(4), features), source=features)
        for filters in ((8, 16) if kind == "ssd" else (1, 4))
    ]
    if kind == "ssd":
        head = DefaultBoxes(scales=(0.3, 0.6), ratios=((2.0,),))
    else:
        heads.insert(0, features)
        dense = [
            Dense(weight=builder.rng.normal(size=shape), bias=np.zeros(shape[0]))
            for shape in ((3, 8), (3, 3), (2, 3), (8, 3))
        ]
        head = RegionHead(scales=(0.5,), ratios=(1.0,), proposals=4, pooled=2, layers=dense)
    return builder.model(*heads).replace(classes=("cat",), detector=head), builder.x


def train_until_killed(photos):
    epoch = Trainer.epoch

    def dying(trainer, number, *others):
        return os.kill(os.getpid(), signal.SIGKILL) if number else epoch(trainer, number, *others)

    Trainer.epoch = dying
    bitmill.train.fit(data=photos, output=HOME / "killed", **KILLED)


def runs(scratch):
    photos = photo_folder(scratch / "photos")
    process = multiprocessing.get_context("spawn").Process(target=train_until_killed, args=[photos])
    process.start()
    process.join()
    (HOME / "killed/.lock").unlink(missing_ok=True)
    bitmill.train.fit(data=photos, output=scratch / "whole", **KILLED)
    (HOME / "uninterrupted.csv").write_bytes((scratch / "whole/metrics.csv").read_bytes())

    os.chdir(HOME)
    network = own_network()
    result = bitmill.train.fit(network, "digits", "finished", epochs=3, progress=False)
    (HOME / "finished/.lock").unlink(missing_ok=True)
    (HOME / "finished/curves.png").unlink()
    pixels = bitmill.data.load("digits").test.read()[:6]
    store("finished/model", result.model, pixels)
    x = torch.from_numpy(result.model.preprocessing(pixels)).permute(0, 3, 1, 2)
    np.save(HOME / "finished/scores.npy", network(x).detach().numpy())


def state_dicts():
    """The names and shapes of each architecture's tensors, which its stored runs hold."""
    with torch.device("meta"):
        return {
            f"{name} {method}": layout_digest(bitmill.zoo.build(name, method))
            for name in bitmill.zoo.ARCHITECTURES
            for method in ("tbn", "bireal", "dorefa", "float")
        }


if __name__ == "__main__":
    HOME.mkdir()
    for seed in range(4):
        store(f"graph{seed}", *random_models.graph(seed, channels=10, size=7))
    for make in every_encoding, unusual_shifts, edges:
        store(make.__name__, *make())
    for kind in "ssd", "faster-rcnn":
        store(kind, *detector(kind))
    (HOME / "architectures.json").write_text(json.dumps(state_dicts(), indent=0) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        runs(Path(scratch))
