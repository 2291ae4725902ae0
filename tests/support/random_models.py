"""Seeded random integer models, fitted to sample inputs so that no layer is constant."""

import numpy as np

from bitmill import golden
from bitmill.model import (
    ACCUMULATOR,
    BIPOLAR,
    FILL,
    INPUT,
    TERNARY,
    WIDE,
    Add,
    Affine,
    Conv,
    DepthToSpace,
    Flatten,
    Input,
    Layer,
    Lookup,
    MaxPool,
    Model,
    Multiply,
    Output,
    Resample,
    Select,
    SpaceToDepth,
    SumPool,
    Ternarize,
    Threshold,
    Weights,
    odd,
    signed,
    unsigned,
)  # fmt: skip

LOW_BIT = [BIPOLAR, TERNARY, unsigned(1), unsigned(2), signed(1), signed(2), odd(2)]
ENCODINGS = [*LOW_BIT, *(kind(bits) for kind in (unsigned, signed, odd) for bits in range(3, 9))]


class Builder:
    """Grows a model a layer at a time, and keeps golden's tensors for its inputs `x`."""

    def __init__(self, seed, shape, encoding, samples=5):
        self.rng = np.random.default_rng(seed)
        edges = encoding.low + encoding.step * (np.arange(1, encoding.count) - 0.5)
        quantizer = (
            {"multiplier": np.ones(shape[0])}
            if encoding.step == 1 and self.rng.random() < 0.5
            else {"levels": np.tile(edges, (shape[0], 1))}
        )
        self.input = Input(source_shape=shape, shape=shape, encoding=encoding, **quantizer)
        self.x = self.values(encoding, (samples, *shape)).astype(np.float32)
        # With the two constant filters of `conv`, these reach both ends of the accumulator.
        self.x[-2], self.x[-1] = encoding.low, encoding.high
        self.tensors = {INPUT: self.input.quantize(self.x)}
        self.types = {INPUT: self.input.type}
        self.layers = []

    @property
    def last(self):
        return self.layers[-1].name if self.layers else INPUT

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def values(self, encoding, shape):
        return encoding.low + encoding.step * self.rng.integers(encoding.count, size=shape)

    def encoding(self):
        return self.pick(LOW_BIT if self.rng.random() < 0.7 else ENCODINGS)

    def conv(self, filters, kernel, encoding, source=None, groups=1, **geometry):
        channels = self.types[source or self.last].channels // groups
        values = self.values(encoding, (filters, channels, *kernel))
        if filters > 3:
            values[1], values[2] = encoding.low, encoding.high
        return Conv(weights=Weights.pack(values, encoding), groups=groups, **geometry)

    def layer(self, gather=None, *, source=None, affine=None, add=None, quantize=None, pool=None,
              turning=False, lookup=None):  # fmt: skip
        """`affine`, `quantize` and `lookup` are encodings to fit ops to, or "sample" for Δ."""
        fields = {"name": f"layer{len(self.layers)}", "source": source or self.last}
        stages = {"gather": gather}

        def so_far():
            if not any(stages.values()):
                return self.tensors[fields["source"]].astype(np.int64)
            return golden.run_layer(Layer(**fields, **stages), self.tensors, self.types).astype(
                np.int64
            )

        if affine:
            stages["affine"] = self._affine(so_far(), affine)
        if add:
            stages["add"] = Add(other=add, low=self.pick([WIDE.low, WIDE.low, 0]))
        if quantize == "sample":
            size = so_far()[0].size
            shift = 15 + int(np.log2(size))
            stages["quantize"] = Ternarize(multiplier=int(0.4 / size * 2**shift), shift=shift)
        elif quantize:
            stages["quantize"] = self._threshold(so_far(), quantize, turning)
        if lookup:
            count = (affine or self.types[fields["source"]].encoding).count
            stages["quantize"] = Lookup(table=self.values(lookup, count), encoding=lookup)
        if pool:
            minimum = self.rng.random(so_far().shape[1]) < 0.3
            stages["pool"] = MaxPool(**pool, minimum=self.pick([None, minimum]))
        layer = Layer(**fields, **stages)
        self.types[layer.name] = layer.stage_types(self.types)[-1]
        self.tensors[layer.name] = golden.run_layer(layer, self.tensors, self.types)
        self.layers.append(layer)
        return layer.name

    def _affine(self, x, encoding):
        channels = x.shape[1]
        centre = np.median(x, axis=(0, 2, 3))
        spread = np.abs(x - centre[:, None, None]).mean(axis=(0, 2, 3)) + 1
        pre_shift = np.maximum(0, np.log2(spread).astype(int) - self.rng.integers(6, 16, channels))
        pre_shift = np.minimum(pre_shift, 15)
        gain = encoding.count / 8 / spread * 2.0**pre_shift * self.rng.uniform(-1, 2, channels)
        gain[self.rng.random(channels) < 0.05] = 0
        shift = int(np.clip(13 - np.log2(np.abs(gain).max() + 1e-9), 0, 29 - encoding.bits))
        shift = min(shift, 24)
        positive = np.rint(gain * 2**shift).clip(-32768, 32767)
        bend = self.pick([1, 1, 0, self.rng.uniform(-1, 1, channels)])
        level = self.rng.uniform(encoding.low, encoding.high, channels) / 2
        return Affine(
            offset=-centre.astype(int), pre_shift=pre_shift, positive=positive,
            negative=np.rint(positive * bend).clip(-32768, 32767), bias=np.rint(level * 2**shift),
            shift=shift, encoding=encoding, low=self.pick([encoding.low, encoding.low, 0]),
            high=encoding.high,
        )  # fmt: skip

    def _threshold(self, x, encoding, turning):
        top = encoding.count - 1
        seen = x.transpose(1, 0, 2, 3).reshape(x.shape[1], -1)
        count = top * (2 if turning else 1)
        levels = np.take_along_axis(
            seen, self.rng.integers(seen.shape[1], size=(len(seen), count)), axis=1
        ) + self.rng.integers(2, size=(len(seen), count))
        far = self.rng.random(levels.shape) < 0.03
        levels[far] = self.rng.choice([-(2**31), 2**31 - 1], far.sum())
        falling = self.rng.random(len(seen)) < 0.3
        steps = np.where(falling[:, None], -1, 1) * np.where(np.arange(count) < top, 1, -1)
        base = np.where(falling, top, 0)
        flat = self.rng.random(len(seen)) < 0.05
        steps[flat], base[flat] = 0, self.rng.integers(top + 1, size=flat.sum())
        return Threshold(encoding=encoding, base=base, levels=np.sort(levels), steps=steps)

    def window(self, shape, largest, dilate=False):
        """A random kernel, stride and padding that fit a height and width."""
        kernel, dilation, before, after = [], [], [], []
        for extent in shape:
            size = self.between(1, largest)
            padded = self.rng.random() < 0.6
            margins = [self.between(0, size // 2) * padded for _ in range(2)]
            room = extent + sum(margins)
            kernel.append(min(size, room))
            spread = dilate and self.rng.random() < 0.2 and 2 * kernel[-1] - 1 <= room
            dilation.append(2 if spread else 1)
            before.append(margins[0])
            after.append(margins[1])
        stride = tuple(self.pick([1, 1, 1, 2, 2, 3]) for _ in shape)
        window = {"kernel": tuple(kernel), "stride": stride, "padding": (*before, *after)}
        return window | {"dilation": tuple(dilation)} if dilate else window

    def random_conv(self, channels, grouped=False):
        source = self.types[self.last]
        divisors = [g for g in range(1, source.channels + 1) if source.channels % g == 0]
        groups = self.pick(divisors) if grouped else 1
        filters = groups * max(1, self.between(1, channels) // groups)
        window = self.window(source.shape[1:], 7, dilate=True)
        return self.conv(filters, encoding=self.encoding(), groups=groups, **window)

    def maybe_pool(self, gather=None):
        source = self.types[self.last]
        shape = (gather.result(source) if gather else source).shape
        return self.window(shape[1:], 3) if self.rng.random() < 0.4 else None

    def threshold_layer(self, channels, grouped=False):
        conv = self.random_conv(channels, grouped)
        if self.rng.random() < 0.2:
            stage = {"affine": self.pick([signed(8), unsigned(8), unsigned(5), signed(3)])}
        else:
            stage = {"quantize": self.encoding(), "turning": self.rng.random() < 0.2}
        self.layer(conv, pool=self.maybe_pool(conv), **stage)

    def residual_block(self, channels):
        conv = self.random_conv(channels)
        shortcut = self.layer(conv, affine=WIDE, pool=self.maybe_pool(conv))
        for _ in range(self.between(1, 2)):
            self.narrow(pool=False)
            conv = self.conv(self.types[shortcut].channels, (3, 3), self.encoding(),
                             padding=(1, 1, 1, 1))  # fmt: skip
            shortcut = self.layer(conv, affine=WIDE, add=shortcut)

    def narrow(self, pool=True):
        """Requantize the last layer so that a convolution can take it."""
        window = self.maybe_pool() if pool else None
        self.layer(**self.pick([
            {"quantize": self.encoding()},
            {"quantize": "sample"},
            {"affine": WIDE, "quantize": "sample"},
            {"affine": WIDE, "quantize": self.encoding(), "pool": window},
            {"affine": signed(8)},
        ]))  # fmt: skip

    def indices(self, extent, fills):
        """One axis of a `Select`: kept, cut, repeated, padded or shuffled."""
        start = self.between(0, extent - 1)
        whole, margin = np.arange(extent), (self.between(0, 2), self.between(0, 2))
        return self.pick([
            None,
            whole[start : self.between(start + 1, extent) : self.pick([1, 1, 2])],
            whole.repeat(self.pick([2, 2, 3])),
            np.pad(whole, margin, constant_values=FILL) if fills else whole[::-1],
            np.pad(whole, margin, "edge"),
            self.rng.permutation(extent),
        ])  # fmt: skip

    def finish(self):
        """Random stages to follow a gather that keeps its operand's encoding."""
        return self.pick([{}, {}, {"affine": signed(8)}, {"quantize": self.encoding()}])

    def select(self):
        source = self.last
        kind = self.types[source]
        if self.rng.random() < 0.5:
            stage = "affine" if kind.encoding == WIDE else "quantize"
            others = tuple(
                self.layer(source=source, **{stage: kind.encoding})
                for _ in range(self.between(1, 2))
            )
        else:
            others = ()
        total = kind.channels * (1 + len(others))
        channels = self.indices(total, True) if total <= 48 else np.arange(total // 2, total)
        rows, columns = (
            self.indices(extent, True) if extent <= 12 and self.rng.random() < 0.6 else None
            for extent in kind.shape[1:]
        )
        fill = self.values(kind.encoding, total if channels is None else len(channels))
        if kind.encoding.step == 1 and self.rng.random() < 0.5:
            fill = None
        op = Select(others=others, channels=channels, rows=rows, columns=columns, fill=fill)
        self.layer(op, source=source, **self.finish())

    def shuffle(self):
        channels, height, width = self.types[self.last].shape
        blocks = [(tall, wide) for tall in (1, 2, 3) for wide in (1, 2, 3)]
        ops = [DepthToSpace(block=b) for b in blocks if channels % (b[0] * b[1]) == 0]
        ops += [SpaceToDepth(block=b) for b in blocks if height % b[0] == width % b[1] == 0]
        self.layer(self.pick([op for op in ops if op.block != (1, 1)] or ops), **self.finish())

    def resample(self):
        axis = self.pick("yx")
        extent = self.types[self.last].shape[1 if axis == "y" else 2]
        taps, count = min(extent, self.between(1, 3)), self.between(1, min(2 * extent, 16))
        starts = np.arange(count) * (extent - taps + 1) // count
        weights = self.rng.integers(-20, 128, (self.pick([2, count]), taps))
        op = Resample(axis=axis, starts=starts, weights=np.resize(weights, (count, taps)))
        self.layer(op, affine=self.pick([WIDE, signed(8)]))

    def multiply(self):
        source = self.last
        size = self.types[source].shape[1:]
        pool = self.pick([None, SumPool(kernel=size, stride=size)])
        other = self.layer(pool, affine=self.pick([WIDE, unsigned(8)]))
        largest = np.abs(self.tensors[source].astype(np.int64) * self.tensors[other]).max()
        shift = max(0, int(largest).bit_length() - self.between(8, 17))
        op = Multiply(other=other, shift=shift, low=self.pick([WIDE.low, 0]))
        self.layer(op, source=source, **self.finish())

    def curve(self):
        narrow = self.types[self.last].encoding.narrow and self.rng.random() < 0.5
        affine = None if narrow else self.pick([signed(8), unsigned(8), unsigned(4)])
        self.layer(affine=affine, lookup=self.pick([WIDE, signed(8), self.encoding()]))

    def padded_conv(self, channels):
        """A convolution that pads with a value of its own."""
        if not self.types[self.last].encoding.narrow:
            self.narrow()
        value = int(self.values(self.types[self.last].encoding, ()))
        conv = self.conv(self.between(1, channels), (3, 3), self.encoding(), padding=(1, 1, 1, 1),
                         pad_value=value)  # fmt: skip
        self.layer(conv, **self.pick([{"affine": signed(8)}, {"quantize": self.encoding()}]))

    def model(self, *outputs):
        """Finish the model. Its outputs are the named layers, or the last one."""
        edges = [
            Output(
                layer=name,
                scale=self.rng.normal(size=self.types[name].channels),
                bias=self.rng.normal(size=self.types[name].channels),
                source_shape=self.types[name].shape,
            )
            for name in outputs or [self.last]
        ]
        return Model(input=self.input, layers=self.layers, outputs=edges)


def _start(seed, channels, size, taller=0):
    rng = np.random.default_rng([seed, 1])
    depth = rng.integers(1, 4 if rng.random() < 0.5 else channels + 1)
    shape = (int(depth), *map(int, rng.integers(1, size + 1, 2)))
    shape = (shape[0], shape[1] + taller, shape[2])
    return Builder(seed, shape, ENCODINGS[seed % len(ENCODINGS)])


def threshold_network(seed, channels=40, size=12):
    """A chain of convolutions with thresholds or requantization. Returns it and its inputs."""
    builder = _start(seed, channels, size)
    for _ in range(builder.between(1, 3)):
        builder.threshold_layer(channels)
    shape = builder.types[builder.last].shape
    builder.layer(builder.conv(builder.between(1, 12), shape[1:], builder.encoding()))
    return builder.model(), builder.x


def graph(seed, channels=40, size=12, taller=0):
    """A graph that may use every op, with branches and two outputs. Returns it and its inputs."""
    builder = _start(seed, channels, size, taller)
    for _ in range(builder.between(2, 4)):
        source = builder.types[builder.last]
        step = builder.pick(["conv", "residual", "average", "flatten", "codes", "pool"])
        if step in ("conv", "residual") and not source.encoding.narrow:
            builder.narrow()
        if step == "conv":
            builder.threshold_layer(channels, grouped=builder.rng.random() < 0.6)
        elif step == "residual":
            builder.residual_block(channels)
        elif step == "average":
            stage = builder.pick([{"affine": WIDE}, {"affine": signed(8)}, {"quantize": TERNARY}])
            builder.layer(SumPool(**builder.window(source.shape[1:], 4)), **stage)
        elif step == "flatten" and source.size <= 8 * channels:
            builder.layer(Flatten(), quantize=builder.pick([None, builder.encoding()]))
        elif step == "codes":
            branch = builder.last
            builder.layer(quantize=builder.encoding())
            builder.layer(add=branch, quantize=builder.pick([None, builder.encoding()]))
        else:
            builder.layer(pool=builder.window(source.shape[1:], 3))
    side = builder.pick(builder.layers).name
    if not builder.types[builder.last].encoding.narrow:
        builder.narrow()
    builder.layer(builder.random_conv(12))
    assert builder.types[builder.last].encoding == ACCUMULATOR
    return builder.model(builder.last, side), builder.x


def mixed_graph(seed, channels=24, size=8):
    """A graph of selections, resamplings, products and curves. Returns it and its inputs."""
    builder = _start(seed, channels, size)
    steps = [
        builder.select, builder.select, builder.shuffle, builder.resample, builder.multiply,
        builder.curve, lambda: builder.padded_conv(channels),
    ]  # fmt: skip
    for _ in range(builder.between(2, 4)):
        builder.pick(steps)()
    side = builder.last
    if not builder.types[builder.last].encoding.narrow:
        builder.narrow()
    builder.layer(builder.random_conv(12))
    return builder.model(builder.last, side), builder.x
