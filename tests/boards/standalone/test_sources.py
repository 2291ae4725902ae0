"""The camera's front end, and frames and answers on a UART."""

import random
from functools import partial

import numpy as np
import pytest
from PIL import Image

from bitmill import BitmillError, MismatchError
from bitmill_boards.standalone.answers import Answer
from bitmill_boards.standalone.camera import Camera
from bitmill_boards.standalone.gateware.camera import FrontEnd
from bitmill_boards.standalone.gateware.serial import Counter, Printer
from support.classifiers import pixels
from support.gateware import pulse, receive, send, simulate

RNG = random.Random(0)


def watch(camera, shape, frames, *, depth=64, period=1.1e-8, busy=(), stuck=(), frame_valid=False):
    """The frames that a front end gives, and how often it says `abandon` and `broken`.

    It is not idle during the frames `busy`, and nothing is taken from it during those `stuck`.
    """
    unit, got, pulses = FrontEnd(camera, shape, depth), [], np.zeros(2, int)
    pins, out = unit.camera, unit.o

    async def sink(ctx):
        signals = out.valid & out.ready, out.payload, unit.abandon, unit.broken
        async for _, _, moves, sample, *flags in ctx.tick().sample(*signals):
            got.extend([[]] * (moves and sample.first))
            got[-1:] = [[*got[-1], sample.data]] if moves else got[-1:]
            pulses[:] += flags

    async def sensor(ctx):
        async def tick(vsync, href=0, data=0x55):
            for pin, level in (pins.vsync, vsync), (pins.href, href), (pins.data, data):
                ctx.set(pin, level)
            for level in 0, 1:
                ctx.set(pins.pclk, level)
                await ctx.delay(period / 2)

        for index, frame in enumerate(frames):
            ctx.set(unit.idle, index not in busy)
            ctx.set(out.ready, index not in stuck)
            for _ in range(4):
                await tick(not frame_valid)
            for number, line in enumerate(frame):
                for _ in range(2 * bool(number)):
                    await tick(frame_valid)
                for byte in line:
                    await tick(frame_valid, 1, int(byte))
            for _ in range(40):
                await tick(0)

    simulate(unit, sensor, sink)
    return got, *pulses


@pytest.mark.parametrize(
    ("text", "crop", "shape", "frame_valid"),
    [
        ("16x9:grey", None, (2, 3, 1), False),
        ("17x11:rgb565", "14x9+3+2", (4, 3, 3), True),
        ("9x7:rgb565", None, (3, 3, 1), False),
        ("4x3:grey", None, (3, 4, 3), True),
        ("13x5:grey", "13x5+0+0", (1, 3, 1), True),
    ],
)
def test_the_front_end_crops_and_shrinks_as_its_definition_does(text, crop, shape, frame_valid):
    camera = Camera.parse(text, crop, shape)
    frames = pixels(3, camera.height, camera.width * camera.pixel_bytes)
    frames[1] = 255
    expected = camera.shrink(frames, shape).reshape(3, -1).tolist()
    assert watch(camera, shape, frames, frame_valid=frame_valid) == (expected, 0, 0)


def test_frames_are_skipped_whole_or_given_up_and_the_next_is_right():
    camera, shape = Camera.parse("8x8:grey", None, (4, 4, 1)), (4, 4, 1)
    frames = pixels(7, 8, 8)
    whole = camera.shrink(frames, shape).reshape(7, -1).tolist()
    sent = [list(frame) for frame in frames]
    sent[2][5], sent[3] = sent[2][5][:-1], sent[3][:4]
    got, abandoned, broken = watch(camera, shape, sent, depth=2, busy={1}, stuck={5})
    assert [x for x in got if len(x) == 16] == [whole[0], whole[4], whole[6]]
    assert (abandoned, broken) == (3, 1)


def test_too_fast_a_pixel_clock_gives_no_frame():
    camera, shape = Camera.parse("32x8:grey", "32x8+0+0", (4, 4, 1)), (4, 4, 1)
    got, _, broken = watch(camera, shape, pixels(2, 8, 32), period=0.7e-8)
    assert broken and all(len(frame) < 16 for frame in got)


@pytest.mark.parametrize("colours", [1, 3])
def test_the_definition_is_near_to_what_pillow_makes_of_a_smooth_picture(colours):
    picture = Image.fromarray(pixels(4, 5, 3)).resize((320, 240), Image.Resampling.BICUBIC)
    camera = Camera.parse("320x240:RGB565", None, shape := (28, 28, colours))
    assert camera.crop == (240, 240, 40, 0)
    ours = camera.shrink(camera.encode(np.asarray(picture)[None]), shape)[0]
    theirs = picture.resize((28, 28), Image.Resampling.BOX, (40, 0, 280, 240))
    theirs = np.atleast_3d(theirs.convert("L") if colours == 1 else theirs)
    assert np.abs(ours.astype(int) - theirs).mean() < 2.5


@pytest.mark.parametrize(
    ("text", "crop", "message"),
    [
        ("640x480", None, "640x480:grey"),
        ("20x480:grey", None, "larger --camera"),
        ("64x48:grey", "27x28+0+0", "larger --crop"),
        ("64x48:grey", "28x28+40+0", "reaches past"),
        ("64x48:grey", "28,28", "WIDTHxHEIGHT"),
    ],
)
def test_cameras_that_cannot_be(text, crop, message):
    with pytest.raises(BitmillError, match=message):
        Camera.parse(text, crop, (28, 28, 1))


def test_a_serial_frame_begins_after_a_pause_or_an_answer():
    unit = Counter(3, pause=10)

    async def bench(ctx):
        marks = ""
        for event in "bb.bbbb!bbb":
            if event == "b":
                marks += (
                    "f" if ctx.get(unit.o.payload.first) else "-l"[ctx.get(unit.o.payload.last)]
                )
            await (ctx.tick().repeat(9) if event == "." else ctx.tick())
            if event != ".":
                await pulse(ctx, unit.i.valid if event == "b" else unit.again)
            await ctx.tick().repeat(4)
        return marks

    assert simulate(unit, bench) == "f-f-l-f-l"


@pytest.mark.parametrize(
    ("digits", "classes", "best", "line"),
    [
        (4, 10, 7, b"002a fffe >7\r\n"),
        (8, 1000, 109, b"0000002a fffffffe >109\r\n"),
        (4, 0, 0, b"002a fffe \r\n"),
    ],
)
def test_an_answer_is_a_line_that_ends_once_another_frame_may_come(digits, classes, best, line):
    unit = Printer(digits, classes)
    items = [{"value": 42}, {"value": (1 << 4 * digits) - 2, "best": best, "last": 1}]

    async def bench(ctx):
        for _ in range(2):
            text = await receive(ctx, unit.o, len(line) - 1, RNG)
            await ctx.tick().repeat(9)
            assert not ctx.get(unit.o.valid)
            await pulse(ctx, unit.idle)
            assert bytes(text + await receive(ctx, unit.o, 1, RNG)) == line

    simulate(unit, bench, partial(send, stream=unit.i, payloads=items * 2, rng=RNG))
    assert Answer.parse(line) == Answer((42, -2), best if classes else None)
    with pytest.raises(MismatchError, match="not an answer"):
        Answer.parse(line[1:])
