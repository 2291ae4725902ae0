import numpy as np
import pytest

from bitmill.model import BIPOLAR, TERNARY, WIDE, Input, Output, Weights, odd, signed, unsigned
from support.random_models import ENCODINGS


def values(encoding):
    return list(range(encoding.low, encoding.high + 1, encoding.step))


def test_the_values_of_each_kind():
    assert values(BIPOLAR) == values(odd(1)) == [-1, 1]
    assert values(TERNARY) == [-1, 0, 1]
    assert values(unsigned(2)) == [0, 1, 2, 3]
    assert values(signed(1)) == [-1, 0] and values(signed(2)) == [-2, -1, 0, 1]
    assert values(odd(2)) == [-3, -1, 1, 3]
    assert (WIDE.low, WIDE.high) == (-32768, 32767)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_packing_keeps_every_value(encoding):
    given = np.random.default_rng(0).permutation(np.resize(values(encoding), 315))
    given = given.reshape(3, 7, 3, 5)
    weights = Weights.pack(given, encoding)
    np.testing.assert_array_equal(weights.values(), given)
    np.testing.assert_array_equal(weights.values(slice(1, 2)), given[1:2])


def test_bits_run_over_y_x_then_channel():
    weights = Weights.pack([[[[1, 2]], [[3, 0]]]], unsigned(2))  # stored as 1, 3, 2, 0
    assert weights.planes.tolist() == [[[0b0011]], [[0b0110]]]


@pytest.mark.parametrize(("value", "encoding"), [(0, BIPOLAR), (2, TERNARY), (0.5, signed(4))])
def test_a_value_outside_the_encoding_is_not_packed(value, encoding):
    with pytest.raises(ValueError, match="a weight is"):
        Weights.pack([[[[value]]]], encoding)


def quantize(x, encoding, **quantizer):
    edge = Input(source_shape=(len(x),), shape=(1, 1, len(x)), encoding=encoding, **quantizer)
    return edge.quantize(np.float32([x])).ravel().tolist()


def test_the_input_multiplier_rounds_ties_to_even_and_saturates():
    x = [0.25, 0.75, 1.25, -0.75, 3e38, -3e38]
    assert quantize(x, signed(4), multiplier=[2]) == [0, 2, 2, -2, 7, -8]


def test_an_input_level_is_reached_at_equality():
    assert quantize([-0.6, -0.5, 0.4, 0.5], TERNARY, levels=[[-0.5, 0.5]]) == [-1, 0, 0, 1]


def test_outputs_scale_each_channel_then_take_the_sources_layout():
    fields = {"layer": "a", "scale": [2, -1], "bias": [0.5, 0], "source_shape": (2, 2)}
    integers = np.array([1, 2, 3, 4]).reshape(1, 2, 1, 2)
    assert Output(**fields).dequantize(integers).tolist() == [[[2.5, 4.5], [-3, -4]]]
    last = Output(**fields, channels_last=True)
    assert last.dequantize(integers).tolist() == [[[2.5, -3], [4.5, -4]]]
    softmax = Output(**fields, activation="softmax").dequantize(integers)
    np.testing.assert_allclose(softmax[0, :, 0], 1 / (1 + np.exp([2, -1])), rtol=1e-6)
