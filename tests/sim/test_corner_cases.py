"""Networks of shapes that random graphs seldom have, on every general design."""

import numpy as np
import pytest

from bitmill.model import (
    BIPOLAR,
    INPUT,
    TERNARY,
    WIDE,
    Affine,
    Flatten,
    Layer,
    Model,
    Output,
    Select,
    SumPool,
    odd,
    signed,
    unsigned,
)
from bitmill_hw.driver import Device
from support import designs
from support.random_models import Builder


@pytest.fixture(scope="module", params=designs.GENERAL)
def device(request):
    design = designs.GENERAL[request.param]
    with designs.running(design, stalls=0.5) as simulator:
        yield Device(design, simulator)


def one_pixel():
    builder = Builder(0, (1, 1, 1), BIPOLAR)
    builder.layer(builder.conv(1, (1, 1), BIPOLAR))
    return builder.model(), builder.x


def mostly_padding():
    builder = Builder(1, (1, 1, 1), signed(8))
    builder.layer(builder.conv(5, (7, 7), signed(8), padding=(3, 3, 3, 3)), quantize=odd(2))
    builder.layer(builder.conv(4, (1, 1), odd(3), padding=(2, 0, 1, 3)))
    return builder.model(), builder.x


def flattened_input():
    builder = Builder(2, (3, 3, 2), unsigned(3))
    flat = builder.layer(Flatten())
    builder.layer(builder.conv(6, (1, 1), TERNARY, groups=3), affine=signed(8))
    builder.layer(Flatten())
    return builder.model(builder.last, flat), builder.x


def every_layer_an_output():
    builder = Builder(3, (2, 5, 1), TERNARY)
    codes = builder.layer(builder.conv(7, (2, 1), BIPOLAR), quantize=unsigned(2))
    view = builder.layer(Flatten())
    dense = builder.layer(builder.conv(3, (1, 1), signed(4)))
    side = builder.layer(SumPool(kernel=(4, 1), stride=(1, 1)), source=codes, affine=WIDE)
    return builder.model(side, view, dense, codes, side), builder.x


def unused_branch():
    builder = Builder(4, (2, 4, 4), unsigned(8))
    first = builder.layer(builder.conv(4, (3, 3), BIPOLAR), affine=WIDE)
    builder.layer(add=first, quantize=TERNARY)
    builder.layer(builder.conv(2, (2, 2), TERNARY, INPUT), source=INPUT)
    return builder.model(first), builder.x


def strides_past_the_image():
    builder = Builder(5, (3, 2, 9), unsigned(8))
    conv = builder.conv(4, (1, 2), signed(2), stride=(300, 4), dilation=(300, 3))
    builder.layer(conv, quantize=BIPOLAR, pool={"kernel": (1, 1), "stride": (7, 5)})
    return builder.model(), builder.x


def larger_than_the_memories():
    builder = Builder(6, (3, 30, 6), unsigned(8))
    pool = {"kernel": (3, 3), "stride": (2, 2), "padding": (1, 1, 1, 1)}
    conv = builder.conv(7, (3, 3), BIPOLAR, padding=(1, 1, 1, 1))
    shortcut = builder.layer(conv, affine=WIDE, pool=pool)
    builder.layer(affine=WIDE, quantize="sample")
    builder.layer(builder.conv(7, (3, 3), BIPOLAR, padding=(1, 1, 1, 1)), affine=WIDE, add=shortcut)
    return builder.model(), builder.x


def huge():
    """Far taller than any memory, and then one stride down to a single row."""
    builder, same = Builder(7, (2, 100, 12), unsigned(8)), {"padding": (1, 1, 1, 1)}
    for _ in range(2):
        builder.layer(builder.conv(2, (3, 3), signed(4), **same), affine=signed(8))
    builder.layer(builder.conv(2, (3, 3), BIPOLAR, stride=(100, 1)))
    return builder.model(), builder.x


def one_line():
    builder = Builder(8, (3, 1, 50), signed(8))
    pool = {"kernel": (1, 2), "stride": (1, 2)}
    conv = builder.conv(7, (1, 5), BIPOLAR, padding=(0, 2, 0, 2))
    builder.layer(conv, quantize=BIPOLAR, pool=pool)
    builder.layer(builder.conv(3, (1, 3), TERNARY, stride=(1, 3), dilation=(1, 2)))
    return builder.model(), builder.x


def depthwise_block():
    builder, same = Builder(9, (1, 7, 6), unsigned(8)), {"padding": (1, 1, 1, 1)}
    builder.layer(builder.conv(6, (3, 3), signed(8), **same), quantize=unsigned(4))
    conv = builder.conv(6, (3, 3), signed(4), groups=6, stride=(2, 2), **same)
    builder.layer(conv, quantize=unsigned(4))
    builder.layer(builder.conv(9, (1, 1), signed(4)), quantize=unsigned(4))
    builder.layer(SumPool(kernel=(4, 3), stride=(4, 3)), quantize=unsigned(4))
    builder.layer(builder.conv(3, (1, 1), signed(4)))
    return builder.model(), builder.x


def depthwise_with_its_own_padding():
    builder = Builder(10, (5, 4, 5), signed(8))
    conv = builder.conv(5, (3, 3), signed(8), groups=5, padding=(1, 1, 1, 1), pad_value=-77)
    builder.layer(conv, affine=signed(8))
    return builder.model(), builder.x


def tall_average():
    builder = Builder(11, (3, 20, 5), odd(3))
    builder.layer(SumPool(kernel=(20, 5), stride=(20, 5)), affine=WIDE)
    return builder.model(), builder.x


def tall_pools_of_wide_values():
    """Sums along the rows outgrow 16 bits, and no cramped design holds the map."""
    builder = Builder(13, (2, 40, 12), signed(8))
    wide = builder.layer(affine=WIDE)
    whole = builder.layer(SumPool(kernel=(40, 12), stride=(1, 1)))
    window = {"kernel": (9, 5), "stride": (7, 3), "padding": (2, 1, 3, 2)}
    sums = builder.layer(SumPool(**window), source=wide, affine=signed(8))
    return builder.model(whole, sums, builder.layer(source=wide, pool=window)), builder.x


def tall_and_narrow_pools():
    """They are summed in bands of rows, of which the last is short."""
    builder = Builder(14, (2, 23, 3), signed(8))
    wide, window = builder.layer(affine=WIDE), {"kernel": (23, 3), "stride": (1, 1)}
    sums = builder.layer(SumPool(**window))
    return builder.model(sums, builder.layer(source=wide, pool=window)), builder.x


def small_global_pools():
    """Each row of a design sums its own columns, in 16 bits or in two halves."""
    builder, window = Builder(15, (3, 9, 7), signed(8)), {"kernel": (9, 7), "stride": (9, 7)}
    narrow = builder.layer(SumPool(**window))
    builder.layer(source=INPUT, affine=WIDE)
    return builder.model(narrow, builder.layer(SumPool(**window))), builder.x


def a_tensor_added_to_itself():
    builder = Builder(12, (3, 4, 5), signed(8))
    wide = builder.layer(affine=WIDE)
    builder.layer(add=wide)
    builder.layer(add=wide, quantize=BIPOLAR)
    return builder.model(), builder.x


CORNERS = [
    one_pixel, mostly_padding, flattened_input, every_layer_an_output, unused_branch,
    strides_past_the_image, larger_than_the_memories, huge, one_line, depthwise_block,
    depthwise_with_its_own_padding, tall_average, tall_pools_of_wide_values,
    tall_and_narrow_pools, small_global_pools, a_tensor_added_to_itself,
]  # fmt: skip


@pytest.mark.parametrize("make", CORNERS)
def test_corner_cases_are_exact(device, make):
    designs.assert_every_layer(device, *make())


def test_the_rows_above_a_crop_need_no_room():
    builder = Builder(3, (4, 200, 6), unsigned(4))
    builder.layer(builder.conv(4, (1, 1), signed(3)), affine=signed(8))
    builder.layer(Select(rows=np.arange(151, 190), columns=np.arange(1, 5)))
    builder.layer(builder.conv(3, (3, 3), signed(3)))
    with designs.running(designs.EXTERNAL, stalls=0.5) as simulator:
        device = Device(designs.EXTERNAL, simulator)
        designs.assert_every_layer(device, builder.model(), builder.x)


def test_a_sum_over_long_rows_of_the_widest_values_is_exact():
    builder = Builder(14, (2, 9, 300), unsigned(8))
    ones = np.ones(2, np.int16)
    stretch = Affine(
        offset=0 * ones, pre_shift=0 * ones, positive=[257, -257], negative=ones,
        bias=[WIDE.low, WIDE.high], shift=0, encoding=WIDE, low=WIDE.low, high=WIDE.high,
    )  # fmt: skip
    pool = SumPool(kernel=(9, 300), stride=(1, 1))
    model = Model(
        input=builder.input,
        layers=[
            Layer(name="wide", source=INPUT, affine=stretch),
            Layer(name="sum", source="wide", gather=pool),
        ],
        outputs=[Output(layer="sum", scale=[1, 1], bias=[0, 0], source_shape=(2,))],
    )
    with designs.running(designs.ROOMY) as simulator:
        designs.assert_every_layer(Device(designs.ROOMY, simulator), model, builder.x)
