"""Putting a model on a board, and checking that it gives golden's integers there."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitmill import golden
from bitmill.arguments import checked
from bitmill.batches import random_values
from bitmill.errors import BitmillError, MismatchError
from bitmill.model import INPUT, Model
from bitmill_boards.engine import Engine, OtherDesign
from bitmill_boards.folder import BoardDesign
from bitmill_boards.link import Silent
from bitmill_boards.programming import mentioning, program_fpga
from bitmill_hw.registers import Register

_SELF_TEST_BATCHES = 2
_REAPPEAR_SECONDS = 5


@dataclass(frozen=True)
class Deployment:
    """What `deploy` had to do."""

    programmed: bool
    """Whether the FPGA had to be given the bitstream."""
    loaded: bool
    """Whether it had to be given the model."""
    samples: int
    """Random inputs on which the outputs equalled golden's."""
    retries: int
    """Frames that the link sent again."""
    flash_backup: Path | None = None
    """The file with what the board's flash held, if programming overwrote that."""


@checked
def deploy(
    model: Model,
    design: str | Path,
    port: str | Path | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> Deployment:
    """Program the FPGA unless it holds the design, load the model, and test it against golden.

    The bitstream is built if need be. `progress` is told each step.
    """
    target = BoardDesign.load(design)
    programmed, backup = target.board.host == "pynq", None
    try:
        engine = Engine(model, design, port)
    except (Silent, OtherDesign) as absence:
        if is_virtual(Path(port or "")):
            raise BitmillError(
                f"'{port}' is a pseudo-terminal with no virtual board for '{design}' behind it. "
                "Start one with `bitmill virtual-board DESIGN`, and use the port that it prints."
            ) from absence
        backup = program_fpga(target, str(port), progress)
        with mentioning(backup):
            engine, programmed = _reconnect(model, target, Path(port or "")), True
    with engine, mentioning(backup):
        loaded = engine.link.read(Register.MODEL) != engine.program.tag
        if loaded:
            progress(f"Loading {sum(map(len, engine.program.streams.values())):,} bytes")
            engine.device.load(engine.program)
        progress("Testing against the golden model")
        samples = _self_test(engine)
        return Deployment(programmed, loaded, samples, engine.link.retries, backup)


def is_virtual(port: Path) -> bool:
    """Programming whatever is on USB cannot help a pseudo-terminal, and might do harm."""
    return str(port.resolve()).startswith(("/dev/pts/", "/dev/ttys"))


def _reconnect(model: Model, target: BoardDesign, port: Path) -> Engine:
    """A bridge that also does the programming loses its port for a moment."""
    deadline = time.monotonic() + _REAPPEAR_SECONDS
    while port.is_absolute() and not port.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    try:
        return Engine(model, target.folder, port)
    except OtherDesign:
        raise BitmillError(
            f"the FPGA was programmed, but '{target.bitstream}' was not built from the files "
            "that are in its folder now. Run `bitmill build`."
        ) from None
    except Silent:
        raise BitmillError(
            f"the FPGA was programmed, but the design does not answer on '{port}'. If the board "
            "has two ports, the UART is usually the second. If the port is right, generate the "
            "design with a lower --baud."
        ) from None


def _self_test(engine: Engine) -> int:
    model, samples = engine.model, _SELF_TEST_BATCHES * engine.program.batch
    values = random_values(model, samples, seed=0)
    names = [output.layer for output in model.outputs]
    got = engine.device.run(engine.program, {INPUT: values}).tensors
    for name, expected in golden.Engine(model).compute(values, names).items():
        if not np.array_equal(got[name], expected):
            engine.link.write(Register.MODEL, 0)
            raise MismatchError(
                f"the board's layer '{name}' differs from the golden model in "
                f"{np.count_nonzero(got[name] != expected)} of {expected.size} values. Deploy "
                "again to reload the model. If that fails, try a lower --clock."
            )
    return samples
