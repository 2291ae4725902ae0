"""Stand-alone designs against their targets. It exits 1 if one is missed.

    python bench/standalone.py camera [--build]   an iCEBreaker from power-up, on MNIST digits
    python bench/standalone.py ulx3s [MODEL] [--array RxCxL] [--no-area]   beside the hosted design

`camera` reads mnist.npz in $BITMILL_DATA, or downloads MNIST. docs/standalone.md has the results.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import bitmill
import bitmill_boards
import bitmill_sim
from bitmill import golden
from boards import measure

FIRST_ANSWER_SECONDS = 1
MOST_EXTRA = 0.1
FRAMES = 16


def camera(arguments, folder):
    model = bitmill.load("pretrained:lenet5-tbn")
    made = bitmill_boards.generate_standalone(folder, "icebreaker", model, camera=arguments.camera)
    sensor = made.standalone.camera
    print(f"array {made.design.array}; camera {sensor}", flush=True)
    local = Path(os.environ.get("BITMILL_DATA", ""), "mnist.npz")
    test = bitmill.data.load(local if local.exists() else "mnist").test
    digits, labels = test.read(np.arange(arguments.digits)), test.labels[: arguments.digits]

    # Each digit fills the window, in a frame of noise.
    shape = len(digits), sensor.height, sensor.width, 1 if sensor.format == "grey" else 3
    frames = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    across, down, left, top = sensor.crop
    for frame, digit in zip(frames, digits, strict=True):
        large = Image.fromarray(digit[..., 0]).resize((across, down), Image.Resampling.BICUBIC)
        frame[top : top + down, left : left + across] = np.asarray(large)[..., None]
    pixels = sensor.shrink(sensor.encode(frames), made.standalone.format.shape)
    engine = golden.Engine(model)
    values = engine.trace(pixels)[model.outputs[0].layer].reshape(len(pixels), -1).tolist()
    expected = list(zip(map(tuple, values), engine(pixels).argmax(1).tolist(), strict=True))

    # The frame after one that is taken begins while the core is busy, so each digit stays for two.
    options = {"free_running": True, "pixel_mhz": arguments.pixel_mhz}
    said = bitmill_sim.power_up(folder, frames.repeat(2, axis=0), **options).answers
    answers = list(dict.fromkeys((x.answer.values, x.answer.best) for x in said))
    right = sum(best == label for (_, best), label in zip(answers, labels, strict=False))
    print(
        f"simulated: the first answer after {said[0].seconds:.3f} s; {len(answers)} of "
        f"{len(digits)} digits answered, {sum(x in expected for x in answers)} as golden does, "
        f"{right} with their label",
        flush=True,
    )
    if arguments.build:
        print(f"post-route: {bitmill_boards.build(folder)}")
    return answers == expected and said[0].seconds < FIRST_ANSWER_SECONDS


def ulx3s(arguments, folder):
    model = bitmill.load(arguments.model)
    hosted = bitmill_boards.generate(folder / "hosted", "ulx3s-85f", [model], arguments.array)
    array = hosted.design.array
    alone = bitmill_boards.generate_standalone(folder / "alone", "ulx3s-85f", model, array).folder
    reports = (
        bitmill_sim.simulate(model, hosted.folder, samples=FRAMES),
        bitmill_sim.simulate_standalone(model, alone, samples=FRAMES),
    )
    print(f"| {arguments.model}, {array} | hosted | stand-alone | |\n|---|--:|--:|--:|")
    within = [
        compare("cycles a frame, simulated", *(x.cycles_per_frame for x in reports)),
        compare("latency, simulated", *(x.latency_cycles for x in reports)),
    ]
    if arguments.area:
        targets = hosted, bitmill_boards.BoardDesign.load(alone)
        within.append(compare("LUTs, packed", *(measure(target)[0] for target in targets)))
    return all(within) and all(report.bit_exact for report in reports)


def compare(name, hosted, alone):
    print(f"| {name} | {hosted:,.0f} | {alone:,.0f} | {alone / hosted - 1:+.1%} |", flush=True)
    return alone <= (1 + MOST_EXTRA) * hosted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    for_camera, for_ulx3s = commands.add_parser("camera"), commands.add_parser("ulx3s")
    for_camera.add_argument("--camera", default="640x480:grey")
    for_camera.add_argument("--pixel-mhz", type=float, default=24)
    for_camera.add_argument("--digits", type=int, default=20)
    for_camera.add_argument("--build", action="store_true")
    for_camera.set_defaults(run=camera)
    for_ulx3s.add_argument("model", nargs="?", default="pretrained:resnet20-bireal")
    for_ulx3s.add_argument("--array")
    for_ulx3s.add_argument("--area", action=argparse.BooleanOptionalAction, default=True)
    for_ulx3s.set_defaults(run=ulx3s)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not arguments.run(arguments, Path(scratch)))
