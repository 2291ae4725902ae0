"""A board as a back end."""

import time
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import ArrayLike

from bitmill.engine import Result
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.support.arguments import checked
from bitmill_boards import identity, links, memories
from bitmill_boards.folder import BoardDesign
from bitmill_hw.driver import Device, DeviceEngine
from bitmill_hw.folder import compile_for_folder


class OtherDesign(BitmillError):
    """The FPGA answers, but holds another design."""


@dataclass(frozen=True)
class Rate:
    """How fast an engine has run, timed from taking inputs to giving outputs."""

    frames_per_second: float
    simulated: bool
    """Whether the seconds are a virtual board's own, in which the host takes no time."""


class Engine(DeviceEngine):
    """Runs a model on a programmed board. The model is loaded unless the board holds it."""

    @checked
    def __init__(self, model: Model, design: str | Path, port: str | Path | None = None) -> None:
        target = BoardDesign.load(design)
        if target.standalone:
            raise BitmillError(
                f"'{design}' is a stand-alone design, which has no link to a host. Check it with "
                "`bitmill simulate`, or generate one without --standalone."
            )
        program, expected = compile_for_folder(model, target.design, design), target.identity
        self._hertz, self._frames, self._seconds = 1e6 * target.board.clock_mhz, 0, 0.0
        place = None if port is None else str(port)
        self.link = links.of(target.board).connect(place, target.folder, target.design)
        try:
            if (held := self.link.read(identity.ADDRESS)) != expected:
                raise OtherDesign(
                    f"the board holds design {held:08x}, and '{design}' is design {expected:08x}: "
                    "their Verilog, clock or link differ. Program the board with `bitmill deploy`."
                )
            self.memory_tested = memories.used_by(target.board, target.design).prepare(self.link)
            super().__init__(model, Device(target.design, self.link), program)
        except BaseException:
            self.close()
            raise

    def __call__(self, x: ArrayLike) -> Result:
        if not self._frames:
            self.device.load(self.program)  # which is no part of the rate
        began = self._now()
        result = super().__call__(x)
        self._seconds += self._now() - began
        self._frames += len(result[0] if isinstance(result, tuple) else result)
        return result

    @property
    def rate(self) -> Rate | None:
        """The frame rate so far, which is None until the engine has been called."""
        simulated = self.link.simulated_cycles is not None
        return Rate(self._frames / self._seconds, simulated) if self._seconds else None

    def close(self) -> None:
        self.link.close()

    def _now(self) -> float:
        cycles = self.link.simulated_cycles
        return time.perf_counter() if cycles is None else cycles / self._hertz
