"""Testing a stand-alone board that takes its frames from the UART."""

import time

import numpy as np

from bitmill.errors import BitmillError, MismatchError
from bitmill.model import Model
from bitmill_boards.folder import BoardDesign
from bitmill_boards.links.ports import PortError, open_port
from bitmill_boards.standalone.answers import Answer, Expectation
from bitmill_boards.standalone.design import StandaloneDesign
from bitmill_boards.standalone.shell import SerialSource, StandaloneShell

START_SECONDS = 10.0
"""For the port to come back, and the FPGA to read its bitstream."""
_FRAMES = 2
_SECONDS_A_BYTE = 3e-6
"""More than the two readings of a model take."""
_SLACK_SECONDS = 0.2


def run(model: Model, target: BoardDesign, alone: StandaloneDesign, port: str) -> int:
    """Compare the answers to some random frames with golden's. Returns how many there were."""
    board, standalone = target.board, alone.standalone
    shape = _FRAMES, *standalone.format.shape
    frames = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    expected = Expectation(model, frames)
    seconds = StandaloneShell(board, standalone).seconds_to_move(0, 0)
    seconds += 2 * standalone.pace.latency / (1e6 * board.clock_mhz)
    wait = 2 * seconds + SerialSource(board, standalone).pause_seconds + _SLACK_SECONDS
    deadline = time.monotonic() + START_SECONDS + _SECONDS_A_BYTE * standalone.image_bytes
    for index, frame in enumerate(frames):
        # The board ignores a frame that comes before it has loaded its model.
        while not (line := _ask(port, board.baud, frame.tobytes(), wait)):
            if time.monotonic() > deadline:
                raise BitmillError(
                    f"the board was programmed, but gives no answer on '{port}'. If it has two "
                    "ports, the UART is usually the second. If its first LED is lit, it could not "
                    "read its model, or its SDRAM failed."
                )
        if problem := expected.problem(index, Answer.parse(line)):
            raise MismatchError(f"on the board, {problem} Try a lower --clock.")
    return _FRAMES


def _ask(port: str, baud: int, frame: bytes, seconds: float) -> bytes:
    try:
        with open_port(port, baud) as serial:
            serial.timeout = serial.write_timeout = seconds
            serial.reset_input_buffer()
            serial.write(frame)
            return bytes(serial.readline())
    except (PortError, OSError):  # a bridge that has done the programming is gone for a moment
        time.sleep(_SLACK_SECONDS)
        return b""
