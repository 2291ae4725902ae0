"""Proven ranges hold, and a model that could break them cannot be made."""

import numpy as np
import pytest

from bitmill import golden
from bitmill.model import (
    BIPOLAR,
    INPUT,
    TERNARY,
    WIDE,
    Add,
    Affine,
    Conv,
    Layer,
    MaxPool,
    Output,
    SumPool,
    TensorType,
    Ternarize,
    Threshold,
    Weights,
    odd,
    signed,
    unsigned,
)
from support import random_models
from support.classifiers import channel_sums
from support.random_models import ENCODINGS, LOW_BIT

STAGES = ("gather", "affine", "add", "quantize", "pool")


@pytest.mark.parametrize("seed", range(50))
def test_every_stage_stays_within_its_type(seed):
    model, x = random_models.graph(seed, channels=16, size=8)
    engine = golden.Engine(model)
    x = np.concatenate([x, 1000 * x, -1000 * x])
    stored = engine.trace(x) | {INPUT: engine.quantize(x)}
    for layer in model.layers:
        present = [stage for stage in STAGES if getattr(layer, stage)]
        for done, proven in enumerate(layer.stage_types(model.types)[1:], 1):
            y = golden.run_layer(layer.model_copy(update=dict.fromkeys(present[done:])), stored)
            assert y.shape[1:] == proven.shape
            assert proven.low <= y.min() and y.max() <= proven.high
            assert not ((y.astype(int) - proven.encoding.low) % proven.encoding.step).any()


@pytest.mark.parametrize("weight", [*LOW_BIT, signed(8), odd(8)], ids=str)
def test_a_convolutions_range_is_tight_for_any_weights(weight):
    filters = np.broadcast_to(np.reshape([weight.low, weight.high], (2, 1, 1, 1)), (2, 5, 3, 3))
    layer = Layer(name="a", source=INPUT, gather=Conv(weights=Weights.pack(filters, weight)))
    for encoding in ENCODINGS:
        x = np.broadcast_to(np.reshape([encoding.low, encoding.high], (2, 1, 1, 1)), (2, 5, 3, 3))
        y = golden.run_layer(layer, {INPUT: x})
        proven = layer.gather.result(TensorType.spanning((5, 3, 3), encoding))
        assert (proven.low, proven.high) == (y.min(), y.max())


def test_padding_widens_a_range_to_zero():
    pool = SumPool(kernel=(2, 2), stride=(1, 1), padding=(2, 2, 2, 2))
    proven = pool.result(TensorType((1, 2, 2), WIDE, 5, 9))
    assert (proven.low, proven.high) == (0, 36)


def conv(shape, encoding=BIPOLAR, **geometry):
    return Conv(weights=Weights.pack(np.ones(shape), encoding), **geometry)


def affine(channels=3, **changes):
    zeros = dict.fromkeys(("offset", "pre_shift", "positive", "negative", "bias"), [0] * channels)
    return Affine(**zeros | {"shift": 1, "encoding": WIDE, "low": 0, "high": 300} | changes)


def threshold(levels, steps):
    return Threshold(encoding=TERNARY, base=[0], levels=[levels], steps=[steps])


def with_layers(*layers):
    model = channel_sums()
    extra = [Layer(**{"name": f"l{i}", "source": INPUT} | each) for i, each in enumerate(layers)]
    return model.replace(layers=[*model.layers, *extra])


WINDOW = {"kernel": (2, 2), "stride": (1, 1)}
FAULTS = {
    "could pass 2\\^30": lambda: conv((1, 16514, 1, 1), odd(8)).result(
        TensorType.spanning((16514, 1, 1), unsigned(8))
    ),
    "offset reaches": lambda: affine(offset=[0, 0, 2**30]),
    "bias reaches": lambda: affine(bias=[0, 0, 2**30 - 1]),
    "a bias reaches": lambda: affine(bias=[0, 0, -(2**30)]),
    "spare bits": lambda: Weights(encoding=BIPOLAR, shape=(1, 3, 1, 1), planes=[[[0b1000]]]),
    "padded input is past": lambda: with_layers(
        {"gather": conv((1, 3, 1, 1), padding=(9000,) * 4, stride=(9000, 9000))}
    ),
    "a scalar has no softmax": lambda: Output(
        layer="a", scale=[1], bias=[0], source_shape=(), activation="softmax"
    ).check(TensorType.spanning((1, 1, 1), WIDE)),
    "must fit in int16": lambda: affine(positive=[0, 0, 32768]),
    "pre-shift is above": lambda: affine(pre_shift=[0, 0, 16]),
    "cannot give bipolar": lambda: affine(encoding=BIPOLAR),
    "must ascend": lambda: threshold([1, 0], [1, 1]),
    "steps outside": lambda: threshold([0, 1, 2], [1, 1, 1]),
    "code 3": lambda: Weights(encoding=TERNARY, shape=(1, 1, 1, 1), planes=np.ones((2, 1, 1))),
    "'l0': it has no ops": lambda: with_layers({}),
    "name is taken": lambda: with_layers({"name": "sums", "affine": affine()}),
    "no earlier layer": lambda: with_layers({"source": "l0", "affine": affine()}),
    "reads the bare sum": lambda: with_layers({"source": "sums", "affine": affine()}),
    "expects 2 channels": lambda: with_layers({"affine": affine(2)}),
    "does not fit the signed8": lambda: with_layers({"affine": affine(encoding=signed(8))}),
    "5×1 window does not fit": lambda: with_layers({"gather": conv((1, 3, 5, 1))}),
    "do not divide": lambda: with_layers({"gather": conv((4, 1, 1, 1), groups=3)}),
    "tensor of shape": lambda: with_layers({"gather": conv((99, 3, 1, 1), padding=(999,) * 4)}),
    "at most 8 bits, not wide": lambda: with_layers(
        {"affine": affine()}, {"source": "l0", "gather": conv((1, 3, 1, 1))}
    ),
    "adds shapes": lambda: with_layers(
        {"pool": MaxPool(**WINDOW)}, {"source": "l0", "add": Add(other=INPUT)}
    ),
    "before a max pool": lambda: with_layers(
        {"gather": SumPool(**WINDOW), "pool": MaxPool(**WINDOW)}
    ),
    "smaller than its window": lambda: with_layers(
        {"pool": MaxPool(**WINDOW, padding=(0, 2, 0, 0))}
    ),
    "only an affine can share": lambda: with_layers(
        {"gather": SumPool(**WINDOW), "quantize": Ternarize(multiplier=1, shift=1)}
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_an_unsound_model_cannot_be_made(cause):
    with pytest.raises(ValueError, match=cause):
        FAULTS[cause]()
