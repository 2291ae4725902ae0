"""Models that reach the CPU generator's special paths, which random graphs seldom do."""

import math

import numpy as np

from bitmill.model import (
    BIPOLAR,
    FILL,
    INPUT,
    TERNARY,
    WIDE,
    DepthToSpace,
    Flatten,
    Input,
    MaxPool,
    Select,
    SpaceToDepth,
    SumPool,
    TensorType,
    Threshold,
    odd,
    signed,
    unsigned,
)
from bitmill.model.ops import MAX_EXTENT
from support.random_models import ENCODINGS, LOW_BIT, Builder, graph, mixed_graph

SAME = {"padding": (1, 1, 1, 1)}


def residual(activation, channels=64, size=(45, 61)):
    """A ResNet in small: a pooled stem, blocks with shortcuts, a projection and a classifier."""
    b = Builder(1, (3, *size), signed(8), samples=3)
    stem = b.conv(channels, (7, 7), signed(8), stride=(2, 2), padding=(3, 3, 3, 3))
    shortcut = b.layer(stem, affine=WIDE, pool={"kernel": (3, 3), "stride": (2, 2), **SAME})
    for stride in 1, 2, 1:
        codes = b.layer(affine=WIDE if activation == "sample" else None, quantize=activation)
        channels *= stride
        if stride == 2:
            b.layer(SumPool(kernel=(2, 2), stride=(2, 2)), source=shortcut, affine=signed(8))
            shortcut = b.layer(b.conv(channels, (1, 1), signed(8)), affine=WIDE)
        conv = b.conv(channels, (3, 3), BIPOLAR, source=codes, stride=(stride, stride), **SAME)
        shortcut = b.layer(conv, source=codes, affine=WIDE, add=shortcut)
    b.layer(SumPool(kernel=b.types[shortcut].shape[1:], stride=(1, 1)), affine=unsigned(8))
    b.layer(b.conv(10, (1, 1), signed(8)))
    return b


def chain(shape, encoding, *layers):
    """Each layer is filters, kernel, weights, activations (None for a bare sum) and geometry."""
    b = Builder(2, shape, encoding)
    for filters, kernel, weights, activations, geometry in layers:
        b.layer(b.conv(filters, kernel, weights, **geometry), quantize=activations)
    return b


def uneven_input(shape):
    """255 levels that are nearly evenly spaced, and inputs on each level and just below it."""
    b = chain(shape, unsigned(8), (9, (1, 1), signed(4), None, {}))
    levels = np.float32(np.arange(255) / 100 - 1 + b.rng.uniform(-1e-3, 1e-3, (shape[0], 255)))
    b.input = Input(source_shape=shape, shape=shape, encoding=unsigned(8), levels=levels)
    on = levels[np.arange(shape[0])[:, None, None], b.rng.integers(255, size=b.x.shape)]
    b.x = np.where(b.rng.random(on.shape) < 0.5, on, np.nextafter(on, np.float32(-2)))
    b.x[-2:] = np.float32([-3e38, 3e38])[:, None, None, None]
    return b


def tiny_floats():
    """The signs of zeros and denormals."""
    b = chain((2, 3, 9), BIPOLAR, (8, (1, 1), signed(8), None, {}))
    b.x = b.rng.choice(np.float32([0.0, -0.0, 1e-42, -1e-42]), b.x.shape)
    return b


def ties():
    b = chain((3, 4, 17), signed(4), (8, (1, 1), signed(8), None, {}))
    b.input = Input(
        source_shape=(3, 4, 17), shape=(3, 4, 17), encoding=signed(4), multiplier=[1, -1, 0.5]
    )
    b.x = np.float32(b.rng.integers(-24, 24, b.x.shape) / 2)
    return b


def channels_last(source_shape, shape):
    b = chain(shape, signed(3), (5, (1, 1), TERNARY, TERNARY, {}))
    b.input = b.input.model_copy(update={"source_shape": source_shape, "channels_last": True})
    b.x = b.x.reshape(-1, *source_shape)
    return b


def flattened():
    b = Builder(3, (3, 5, 6), unsigned(2))
    b.layer(Flatten(), quantize=BIPOLAR)
    b.layer(b.conv(70, (1, 1), BIPOLAR), affine=WIDE)
    b.layer(affine=WIDE, quantize="sample")
    b.layer(b.conv(3, (1, 1), TERNARY))
    return b


def big_pool():
    b = Builder(4, (40, 9, 23), TERNARY)
    pool = {"kernel": (7, 6), "stride": (1, 5), "padding": (6, 5, 6, 5)}
    b.layer(b.conv(33, (3, 3), BIPOLAR, **SAME), quantize=unsigned(2), pool=pool)
    return b


def even_levels():
    """255 levels on a line, some a step off it, as an imported quantizer has, rising or falling."""
    b = Builder(7, (5, 9, 11), signed(8))
    for weights, spacings in (signed(8), (4, 600)), (TERNARY, (4, 9)):
        b.layer(b.conv(37, (2, 2), weights, INPUT), source=INPUT, quantize=odd(8))
        lines = (np.arange(255) - b.rng.uniform(0, 255, (37, 1))) * b.rng.uniform(
            *spacings, (37, 1)
        )
        levels = np.ceil(lines + b.rng.uniform(-0.3, 0.3, lines.shape))
        steps = np.ones((37, 255)) * b.rng.choice([-1, 1], (37, 1))
        base = 255 * (steps[:, 0] < 0)
        steps[3], steps[4, 1:], steps[5, :100], levels[6, :50] = 0, 0, 0, -(2**31)
        quantize = Threshold(encoding=odd(8), base=base, levels=levels, steps=steps)
        b.layers[-1] = b.layers[-1].model_copy(update={"quantize": quantize})
    return b


def addressed():
    """Concatenations and slices of whole words of channels, which are read where they lie."""
    b = Builder(5, (3, 5, 6), signed(8), samples=3)
    parts = [
        b.layer(b.conv(count, (1, 1), signed(4), INPUT), source=INPUT, quantize=unsigned(2))
        for count in (32, 64, 37)
    ]
    joined = b.layer(Select(others=tuple(parts[1:])), source=parts[0])
    b.layer(b.conv(20, (3, 3), BIPOLAR, **SAME))
    whole = b.layer(b.conv(101, (3, 3), signed(3), joined, **SAME), source=joined, quantize=TERNARY)
    for start, stop in (32, 101), (64, 90):
        b.layer(Select(channels=np.arange(start, stop)), source=whole)
        b.layer(b.conv(18, (3, 3), BIPOLAR, **SAME))
    return b


def shuffled():
    """A ShuffleNet's joins, a DenseNet's, a map with no pattern, and moves into space and back."""
    b = Builder(6, (58, 4, 6), unsigned(4), samples=3)
    parts = [b.layer(source=INPUT, affine=unsigned(4)) for _ in range(3)]
    b.layer(b.conv(9, (3, 3), signed(8), **SAME))
    joined = b.layer(Select(others=tuple(parts[1:])), source=parts[0])
    b.layer(Select(channels=np.arange(174).reshape(3, -1).T.ravel()))
    b.layer(Select(channels=np.arange(58, 174)), affine=signed(8), lookup=WIDE)
    b.layer(DepthToSpace(block=(2, 2)), affine=signed(8), lookup=odd(8))
    b.layer(SpaceToDepth(block=(2, 3)))
    channels, fill = b.rng.integers(FILL, 174, 1400), b.values(unsigned(4), 1400)
    b.layer(
        Select(channels=channels, rows=[FILL, 3], columns=[2, 0, FILL], fill=fill), source=joined
    )
    b.layer(DepthToSpace(block=(2, 20)))
    return b


# fmt: off
CASES = {
    "bireal": lambda: residual(BIPOLAR),
    "tbn": lambda: residual(TERNARY, 48),
    "tbn-sample": lambda: residual("sample", 37),
    "dorefa": lambda: residual(unsigned(2), 16),
    "deep": lambda: chain((450, 4, 9), BIPOLAR, (40, (3, 3), BIPOLAR, None, SAME)),
    "dense": lambda: chain(
        (3, 9, 9), BIPOLAR, (130, (9, 9), BIPOLAR, TERNARY, {}), (10, (1, 1), odd(8), None, {})),
    "depthwise": lambda: chain(
        (37, 8, 9), odd(3), (37, (3, 3), signed(8), signed(4), {"groups": 37, **SAME}),
        (74, (3, 2), odd(2), None, {"groups": 37, "dilation": (2, 3)})),
    "grouped": lambda: chain(
        (96, 6, 7), unsigned(2), (120, (3, 3), BIPOLAR, None, {"groups": 2, **SAME})),
    "groups-past-the-end": lambda: chain(
        (88, 5, 6), TERNARY, (48, (3, 3), signed(8), None, {"groups": 4, **SAME})),
    "aligned-groups": lambda: chain(
        (80, 6, 7), TERNARY, (64, (3, 3), BIPOLAR, BIPOLAR, {"groups": 2, **SAME}),
        (192, (2, 3), TERNARY, unsigned(2), {"groups": 2}),
        (256, (3, 3), BIPOLAR, None, {"groups": 8, **SAME})),
    "spare-taps": lambda: chain(
        (16, 6, 7), BIPOLAR, (10, (5, 5), BIPOLAR, unsigned(2), {"padding": (2, 2, 2, 2)}),
        (32, (7, 7), BIPOLAR, None, {"padding": (3, 3, 3, 3)})),
    "all-padding": lambda: chain(
        (70, 2, 3), BIPOLAR, (33, (3, 3), BIPOLAR, odd(2), {"padding": (5, 4, 4, 6)}),
        (8, (2, 2), signed(8), None, {"padding": (3, 3, 3, 3), "stride": (2, 2)})),
    "curve": lambda: chain((40, 5, 6), TERNARY, (37, (3, 3), BIPOLAR, signed(8), SAME)),
    "wide-levels": lambda: chain((99, 5, 6), unsigned(8), (9, (3, 3), signed(8), odd(2), {})),
    "uneven-image": lambda: uneven_input((3, 7, 21)),
    "uneven-features": lambda: uneven_input((45, 1, 1)),
    "tiny-floats": tiny_floats,
    "ties": ties,
    "channels-last": lambda: channels_last((5, 7, 3), (3, 5, 7)),
    "channels-last-reshaped": lambda: channels_last((4, 5, 6), (2, 6, 10)),
    "flattened": flattened,
    "big-pool": big_pool,
    "even-levels": even_levels,
    "addressed": addressed,
    "shuffled": shuffled,
}
# fmt: on


def case(name):
    """A model whose every layer is an output, and its inputs."""
    builder = CASES[name]()
    return builder.model(*(layer.name for layer in builder.layers)), builder.x


def convolution(seed, width=None, filters=None, low_bit=False, depthwise=False):
    """One convolution, drawn around the sizes at which a kernel changes its path.

    Channel counts lie on each side of a word's and a block's. Each margin is drawn by itself, up
    to past the window, and images are small, so that most pixels touch a border.
    """
    rng = np.random.default_rng([seed, 2])

    def pick(*options):
        return options[rng.integers(len(options))]

    def count():
        around = pick(4, 8, 16, 32, 64, 96) + pick(-1, 0, 0, 1)
        return pick(around, around, int(rng.integers(1, 17)), int(rng.integers(1, 70)))

    encoding, weights = (
        pick(BIPOLAR, BIPOLAR, *LOW_BIT) if low_bit or rng.random() < 0.7 else pick(*ENCODINGS)
        for _ in range(2)
    )
    groups, channels = 1 if filters else pick(1, 1, 1, 1, 1, 2, 3), count()
    if not filters and rng.random() < 0.1:
        groups, channels, filters = channels, 1, pick(1, 1, 2)
    elif depthwise:
        groups, channels, filters = filters, 1, 1
    filters = groups * (filters or (pick(count(), 32, 64) if groups > 1 else count()))
    kernel = pick(1, 2, 3, 3, 5), pick(1, 2, 3, 3, 4, 5, 5, 7, 9)
    stride, dilation = ((pick(1, 1, 1, 2, 3), pick(1, 1, 1, 1, 2, 3)) for _ in range(2))
    outputs = pick(1, 2, 3, 4, 12), width or pick(1, *rng.integers(1, [6, 12, 12, 36]).tolist())
    size, before, after = [], [], []
    for k, s, d, n in zip(kernel, stride, dilation, outputs, strict=True):
        span = (k - 1) * d + 1
        covered = (n - 1) * s + span + pick(0, s - 1)
        margins = pick([span // 2] * 2, [0, 0], *rng.integers(span + 1, size=(2, 2)).tolist())
        before.append(min(margins[0], covered - 1))
        after.append(min(margins[1], covered - 1 - before[-1]))
        size.append(covered - before[-1] - after[-1])
    b = Builder(seed, (groups * channels, *size), encoding, samples=3)
    if rng.random() < 0.15:  # another kernel than the input quantizer writes what it reads
        b.layer(pool={"kernel": (1, 1), "stride": (1, 1)})
    geometry = {"stride": stride, "dilation": dilation, "padding": (*before, *after)}
    geometry["pad_value"] = pick(0, 0, int(b.values(encoding, ())))
    conv = b.conv(filters, kernel, weights, groups=groups, **geometry)
    if rng.random() < 0.7:  # a bare sum shows an error of 1
        b.layer(conv)
    else:
        stage = pick({"quantize": b.pick(LOW_BIT)}, {"affine": pick(WIDE, unsigned(8))})
        b.layer(conv, pool=b.maybe_pool(conv), **stage)
    return b.model(), b.x


def random_model(seed):
    """Mostly single convolutions, which are quick to compile; every fifth is a whole graph."""
    if seed % 10 == 4:
        return mixed_graph(seed, (12, 40, 70)[seed % 3], 6)
    if seed % 10 == 9:
        return graph(seed, (20, 40, 70)[seed % 3], 8)
    return at_the_limits(seed) if seed % 50 == 8 else convolution(seed)


def at_the_limits(seed):
    """A model whose strides, dilations, paddings and pools go up to a file's limits."""
    rng = np.random.default_rng(seed)
    extents = [1, 2, 127, 128, 255, 257, MAX_EXTENT - 1, MAX_EXTENT]
    while True:
        encoding = [BIPOLAR, TERNARY, unsigned(8)][seed % 3]
        b = Builder(seed, (int(rng.choice([1, 3, 33])), 3, 4), encoding, samples=2)
        axis = rng.integers(2)

        def pair(other, axis=axis):
            return tuple(int(rng.choice(extents)) if x == axis else other for x in range(2))

        window = {"stride": tuple(rng.choice(extents, 2).tolist()), "padding": pair(0) + pair(1)}
        pool = {"kernel": pair(2), "stride": pair(1), "padding": pair(1) + pair(0)}
        try:
            weights = b.pick([BIPOLAR, signed(8)])
            gather = b.conv(5, (b.between(1, 3), 2), weights, dilation=pair(1), **window)
            if rng.random() < 0.3:
                gather = SumPool(kernel=pair(2), **window)
            summed = gather.result(b.types[INPUT])
            pooled = MaxPool(**pool).result(TensorType.spanning(summed.shape, TERNARY))
        except ValueError:
            continue
        if max(summed.size, pooled.size * math.prod(pool["kernel"]) // 1000) < 20_000:
            b.layer(gather, quantize=b.pick([TERNARY, unsigned(3)]), pool=b.pick([None, pool]))
            b.layer(b.conv(3, (1, 1), weights))
            return b.model(), b.x
