"""A stand-alone board from power-up, seen only at its pins."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.data import images
from bitmill.errors import BitmillError
from bitmill.support.arguments import checked
from bitmill_boards import pll, sources
from bitmill_boards.folder import BoardDesign
from bitmill_boards.standalone.answers import Answer
from bitmill_boards.standalone.design import StandaloneDesign
from bitmill_boards.standalone.parameters import Standalone
from bitmill_boards.standalone.shell import StandaloneShell
from bitmill_sim import netlist as synthesized
from bitmill_sim.executable import verilate
from bitmill_sim.standalone import running
from bitmill_sim.virtual_board import memory_model

_PIXEL_CLOCK_SHARE = 0.8
_LINE_GAP, _FRAME_GAP = 24, 10
"""The camera's blanking, as in powered.cpp."""
_MEMORY_START_SECONDS = 5e-4


class Said(NamedTuple):
    """An answer on the UART."""

    seconds: float
    """From power-up to the end of its line. The FPGA's own configuration is not simulated."""
    answer: Answer
    leds: tuple[bool, ...]
    """Which were lit then."""


@dataclass(frozen=True)
class Watched:
    """What a board did."""

    answers: list[Said]
    leds: tuple[bool, ...]
    """Which were lit at the end. The first shows an error."""


@checked
def power_up(
    design: str | Path,
    frames: NDArray[np.uint8],
    *,
    flash: bytes | None = None,
    free_running: bool = False,
    pixel_mhz: float | None = None,
    seed: int = 0,
    netlist: bool = False,
    stuck_bits: int = 0,
) -> Watched:
    """Simulate a stand-alone design's top level, with its flash and its source on its pins.

    The frames come from its camera, or else on its UART. The first comes once the model has had
    time to load, and each other after an answer.

    Parameters
    ----------
    frames
        NHWC, of the camera's size and grey or RGB as it is; without a camera, of the model's.
    flash
        What the flash holds at the model's address. By default, the folder's own model.
    free_running
        The camera waits for nothing. It repeats the first frame from power-up until an answer
        begins, and then shows each other frame once.
    pixel_mhz
        The camera's clock. By default, 80% of the design's.
    seed, netlist, stuck_bits
        As for `VirtualBoard`.
    """
    target, alone = BoardDesign.load(design), StandaloneDesign.load(design)
    board, standalone = target.board, alone.standalone
    shell, camera, shape = StandaloneShell(board, standalone), standalone.camera, _shape(standalone)
    frames = frames[..., None] if frames.ndim == 3 and shape[2] == 1 else frames
    if frames.dtype != np.uint8 or frames.shape[1:] != shape or not len(frames):
        raise BitmillError(
            f"design '{design}' takes a batch of uint8 frames of shape {shape}, and was given "
            f"{frames.dtype} of shape {frames.shape}."
        )
    pixel_mhz = _PIXEL_CLOCK_SHARE * board.clock_mhz if pixel_mhz is None else pixel_mhz
    if not 0 < pixel_mhz <= 1000:
        raise BitmillError(f"a pixel clock is above 0 and up to 1000 MHz, not {pixel_mhz:g}.")
    flash = alone.read_image() if flash is None else flash
    data = camera.encode(frames) if camera else frames

    verilog = target.read(sources.MODULE_FILE, sources.TOP_FILE)
    verilog[sources.PLL_FILE] = pll.NO_PLL.encode()
    memory = memory_model(target, stuck_bits)
    wired = [name.upper() for name in shell.ports() if name.startswith(("flash", "leds"))]
    wired += ["CAMERA"] * bool(camera)
    options = [*memory.options, *(x for name in wired for x in ("-CFLAGS", f"-D{name}"))]
    if netlist:
        verilog, more = synthesized.with_cell_models(target, verilog)
        options += [*more, "-DNETLIST"]
    executable = verilate(sources.TOP, verilog | running.models("cells.v", "powered.cpp"), options)

    hertz, line_bytes = 1e6 * board.clock_mhz, data[0, 0].size
    a_frame = (line_bytes + _LINE_GAP) * (shape[0] + _FRAME_GAP) / (1e6 * pixel_mhz)
    settling = 2 * (standalone.pace.latency + standalone.pace.startup) / hertz
    settling += 40 / board.baud + standalone.format.classes / hertz
    seconds = {
        "load": running.load_cycles(standalone, len(flash)) / hertz + _MEMORY_START_SECONDS,
        "settling": settling,
        "patience": settling + (3 * a_frame if camera else 2 * shell.source.seconds_a_frame()),
    }
    settings = {name: 1e9 * x for name, x in seconds.items()} | memory.settings | {
        "mhz": board.clock_mhz, "pixel_mhz": pixel_mhz, "seed": seed % 2**30,
        "baud": board.bridge.nearest_baud(board.baud) if board.bridge else board.baud,
        "address": running.flash_address(standalone),
        "frame_bytes": data[0].size, "line_bytes": line_bytes, "free_running": int(free_running),
    }  # fmt: skip
    contents = {"flash.bin": flash, "frames.bin": data.tobytes()}
    answers, line = [], b""
    lit: tuple[bool, ...] = ()
    with tempfile.TemporaryDirectory(prefix="bitmill-") as folder:
        for event, (time, value) in running.events(executable, Path(folder), contents, settings):
            if event == "leds":
                lit = tuple(bool(value >> k & 1) != x.active_low for k, x in enumerate(board.leds))
            elif (line := line + bytes([value])).endswith(b"\n"):
                answers.append(Said(time / 1e9, Answer.parse(line), lit))
                line = b""
    return Watched(answers, lit)


def frames_showing(
    design: str | Path, paths: Sequence[Path]
) -> tuple[list[str], NDArray[np.uint8]]:
    """Return the images in some files and folders, and frames whose windows they fill, for
    `power_up`.
    """
    standalone = StandaloneDesign.load(design).standalone
    if missing := [path for path in paths if not path.exists()]:
        raise BitmillError(f"'{missing[0]}' does not exist. Give an image, or a folder of them.")
    names = [x for path in paths for x in (images.find(path) if path.is_dir() else [str(path)])]
    height, width, colours = _shape(standalone)
    if not names or colours not in (1, 3):
        raise BitmillError("a virtual stand-alone board needs images, and a model that takes them.")
    across, down, left, top = standalone.camera.crop if standalone.camera else (width, height, 0, 0)
    frames = np.zeros((len(names), height, width, colours), np.uint8)
    frames[:, top : top + down, left : left + across] = images.read(names, (down, across, colours))
    return list(map(images.readable, names)), frames


def _shape(standalone: Standalone) -> tuple[int, int, int]:
    if camera := standalone.camera:
        return camera.height, camera.width, 1 if camera.format == "grey" else 3
    return standalone.format.shape
