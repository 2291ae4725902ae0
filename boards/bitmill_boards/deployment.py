"""Putting a model on a board, and checking that it gives golden's integers there."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitmill import golden
from bitmill.batches import random_values
from bitmill.errors import BitmillError, MismatchError
from bitmill.model import INPUT, Model
from bitmill.support.arguments import checked
from bitmill_boards import flashing, links, serial_check
from bitmill_boards.engine import Engine, OtherDesign
from bitmill_boards.folder import BoardDesign
from bitmill_boards.links.ports import PortError
from bitmill_boards.links.session import PROGRAMMING_ADVICE, Silent
from bitmill_boards.programming import mentioning, program_fpga
from bitmill_boards.standalone.design import StandaloneDesign
from bitmill_hw.registers import Register

_SELF_TEST_BATCHES = 2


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
    """Packets that the link sent again."""
    flash_backup: Path | None = None
    """The file with what the board's flash held, if programming overwrote that."""
    memory_tested: bool = False
    """Whether the design uses SDRAM, whose data and address lines have then passed a test."""
    model_backup: Path | None = None
    """The file with what the flash held where a stand-alone design's model now is."""


@checked
def deploy(
    model: Model,
    design: str | Path,
    port: str | Path | None = None,
    progress: Callable[[str], None] = lambda step: None,
    *,
    cable: str | None = None,
) -> Deployment:
    """Program the FPGA unless it holds the design, load the model, and test it against golden.

    The bitstream is built if need be. `progress` is told each step. `cable` is openFPGALoader's
    name for a programmer that is not part of the board. A stand-alone design and its model are
    written to the board's flash, and tested if the design takes its frames from `port`.
    """
    target = BoardDesign.load(design)
    if target.standalone:
        return _deploy_standalone(model, target, (port and str(port)) or None, progress, cable)
    link, backup = links.of(target.board), None
    programmed = link.loads_the_bitstream
    if cable and programmed:
        raise BitmillError(f"board '{target.board.name}' programs itself. Leave --cable out.")
    try:
        engine = Engine(model, design, port)
    except (Silent, OtherDesign) as absence:
        if programmed:
            raise _stale(target) from None
        if link.is_virtual(str(port)):
            raise BitmillError(
                f"'{port}' is on this computer, with no virtual board for '{design}' behind it. "
                "Start one with `bitmill virtual-board DESIGN`, and use the port that it prints."
            ) from absence
        backup = program_fpga(target, str(port), progress, cable)
        with mentioning(backup):
            engine, programmed = _reconnect(model, target, str(port), link.start_seconds), True
    with engine, mentioning(backup):
        loaded = engine.link.read(Register.MODEL) != engine.program.tag
        if loaded:
            progress(f"Loading {sum(map(len, engine.program.streams.values())):,} bytes")
            engine.device.load(engine.program)
        progress("Testing against the golden model")
        samples = _self_test(engine)
        retries = engine.link.retries
        return Deployment(programmed, loaded, samples, retries, backup, engine.memory_tested)


def _deploy_standalone(
    model: Model,
    target: BoardDesign,
    port: str | None,
    progress: Callable[[str], None],
    cable: str | None,
) -> Deployment:
    alone = StandaloneDesign.load(target.folder)
    image = alone.image_of(model)
    if port and "://" in port:
        raise BitmillError("a stand-alone design has no network. Give its serial port as --port.")
    bitstream, weights = flashing.install(target, image, port, progress, cable)
    samples = 0
    if port and not alone.standalone.camera:
        progress("Testing against the golden model")
        with mentioning(bitstream.backup), mentioning(weights.backup):
            samples = serial_check.run(model, target, alone, port)
    return Deployment(
        bitstream.written, weights.written, samples, 0, bitstream.backup,
        memory_tested=bool(samples) and target.design.has_axi_master, model_backup=weights.backup,
    )  # fmt: skip


def _reconnect(model: Model, target: BoardDesign, port: str, seconds: float) -> Engine:
    """Connect again.

    A bridge that has done the programming loses its port for a moment, and a PHY its link.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            return Engine(model, target.folder, port)
        except OtherDesign:
            raise _stale(target) from None
        except (Silent, PortError) as absence:
            if time.monotonic() > deadline:
                problem = str(absence).replace(PROGRAMMING_ADVICE, "")
                raise BitmillError(f"the FPGA was programmed, but {problem}") from None
            time.sleep(0.1)


def _stale(target: BoardDesign) -> BitmillError:
    return BitmillError(
        f"the FPGA was programmed, but '{target.bitstream}' was not built from the files that are "
        "in its folder now. Run `bitmill build`."
    )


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
