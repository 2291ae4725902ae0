"""Python callers' mistakes are named, and what they hold is taken as it is."""

import inspect
import typing
from collections.abc import Sequence
from types import UnionType
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import bitmill
import bitmill_hw
import reference
from bitmill import BitmillError, cpu, golden
from bitmill.model import BIPOLAR, unsigned
from bitmill.nn import QuantLinear, SignInput
from support.classifiers import COLOURS, channel_sums, flattened, pixels

# Their arguments are arrays, indices or fields, which have checks and tests of their own.
BY_VALUE = {
    "bitmill.Model.replace", "bitmill.engine.Engine.__call__", "bitmill.engine.Engine.trace",
    "bitmill.data.Split.read", "bitmill.data.Split.batches",
}  # fmt: skip


def public_functions():
    for name in sorted(set(reference.PUBLIC) - BY_VALUE):
        thing = reference.resolve(name)
        if isinstance(thing, type):
            thing = thing.__init__
        source = inspect.unwrap(thing)
        written = inspect.isfunction(source) and source.__code__.co_filename.endswith(".py")
        if written and source.__module__.startswith("bitmill"):
            yield name, thing


def stand_in(hint):
    """Something of the right type. It is never used, as another argument is refused first."""
    kinds = [typing.get_origin(x) or x for x in (hint, *typing.get_args(hint))]
    if Sequence in kinds[:1]:
        return []
    return mock.Mock(
        spec=next((x for x in kinds if isinstance(x, type) and x is not UnionType), None)
    )


def test_every_public_function_names_an_argument_of_the_wrong_type():
    tried = 0
    for name, function in public_functions():
        signature, hints = inspect.signature(function), typing.get_type_hints(function)
        plain = [p for p in signature.parameters.values() if "VAR" not in p.kind.name]
        required = {p.name: stand_in(hints.get(p.name)) for p in plain if p.default is p.empty}
        for parameter in plain:
            if "_SupportsArray" in str(hints.get(parameter.name, "_SupportsArray")):
                continue
            with pytest.raises(BitmillError, match="and was given object") as refusal:
                function(**required | {parameter.name: object()}).__enter__()
            assert f"'{parameter.name}'" in str(refusal.value), name
            tried += 1
    assert tried > 120


def convert(**options):
    return bitmill.convert(nn.Linear(4, 3), torch.eye(4), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cpu.Engine("net.bml"), r"Model as 'model'.*the str 'net.bml'.*bitmill.load"),
        (lambda: bitmill_hw.size_design(channel_sums()), "Put it in a list"),
        (lambda: cpu.Engine(channel_sums(), "2"), "int or None as 'threads'"),
        (lambda: cpu.Engine(channel_sums())("a.png"), "prediction.predict"),
        (lambda: cpu.Engine(flattened(12))(Image.new("L", (4, 3))), "no one grey or RGB image"),
        (lambda: convert(preprocessing={"mean": 0}), r"given dict. Write bitmill.Preprocessing"),
        (lambda: convert(classes="cat"), "the str 'cat'"),
        (lambda: convert(classes={"a", "b", "c"}), "given set"),
        (lambda: convert(classes=dict(enumerate("abc"))), "given dict"),
        (lambda: bitmill.tracing.check(nn.Linear(4, 3), (0,)), "1 to 3 axes"),
        (lambda: bitmill.data.load("digits", size=16), r"tuple\[int, int\]"),
        (lambda: bitmill.data.load("digits", size=(8, 8, 1)), "tuple of 3 int"),
        (lambda: bitmill.data.load("digits", size=(10**5, 10**5)), r"2\^28"),
        (lambda: bitmill.train.fit("mlp", np.ones((3, 2))), r"arrays as \(x, y\)"),
        (lambda: bitmill.evaluation.evaluate(channel_sums(), "digits"), "bitmill.cpu.Engine"),
        (lambda: bitmill.evaluation.evaluate(golden.Engine(channel_sums()), "x", split="val"),
         "'train' or 'test' or None"),
        (lambda: QuantLinear(2, 2, input_quantizer=SignInput), "the class SignInput itself"),
    ],
)  # fmt: skip
def test_common_mistakes_are_told_the_way_out(call, message):
    with pytest.raises(BitmillError, match=message):
        call()


def test_numpys_and_torchs_values_do_for_pythons():
    assert convert(classes=np.array(COLOURS)).classes == COLOURS
    assert convert(classes=range(3)).classes == ("0", "1", "2")
    assert bitmill.data.load("digits", size=[np.int64(4), 6]).test.shape == (4, 6, 1)
    measured = bitmill.Preprocessing(mean=torch.tensor(0.5), std=torch.tensor([1.0, 2.0]))
    assert (measured.mean, measured.std) == ((0.5,), (1.0, 2.0))


@pytest.mark.parametrize("kind", [golden.Engine, cpu.Engine])
def test_tensors_give_what_their_arrays_give(kind):
    engine = kind(channel_sums())
    x = torch.tensor(pixels(2, 3, 4, 6) // 2 / 128, dtype=torch.float32)
    learned = x.clone().requires_grad_()
    for given in learned, list(learned), x.bfloat16(), x.double(), learned.permute(0, 2, 3, 1):
        np.testing.assert_array_equal(engine(given), engine(x.numpy()))
    ones = torch.ones(3, 1, requires_grad=True)
    assert cpu.matmul([[0, 3, 2]], ones, unsigned(2), BIPOLAR).tolist() == [[5]]


def test_pillows_images_give_what_their_files_give(tmp_path):
    engine, upright = golden.Engine(channel_sums()), Image.fromarray(pixels(8, 6, 3))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.save(tmp_path / "turned.png", exif=exif)
    for mode in "P", "L", "RGBA", "CMYK":
        upright.convert(mode).save(tmp_path / f"{mode}.tif")
    paths = sorted(tmp_path.iterdir())
    (expected,) = bitmill.prediction.predict(engine, iter(paths)).outputs
    np.testing.assert_array_equal(engine([Image.open(path) for path in paths]), expected)
    np.testing.assert_array_equal(engine(Image.open(tmp_path / "P.tif")), expected[2:3])
