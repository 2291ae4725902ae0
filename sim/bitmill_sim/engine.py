"""The simulator as a back end."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from bitmill import engine
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.support.arguments import checked
from bitmill_hw.driver import Device, DeviceEngine
from bitmill_hw.fabric import ceil_div
from bitmill_sim.simulator import Simulator
from bitmill_sim.target import DesignSource, prepare


class Engine(engine.Engine):
    """Runs a model on a design's Verilog. A large batch is shared among `processes` simulators."""

    @checked
    def __init__(
        self, model: Model, design: DesignSource = None, processes: int | None = None
    ) -> None:
        super().__init__(model)
        if processes is not None and processes < 1:
            raise BitmillError(f"the number of processes must be 1 or more, not {processes}.")
        self.program, self._verilog = prepare(model, design)
        self._processes = processes or os.cpu_count() or 1
        self._simulators = ExitStack()
        self._workers: list[DeviceEngine] = []

    def compute(self, values: NDArray[np.int32], names: Sequence[str]) -> engine.Tensors:
        design, batch = self.program.design, self.program.batch
        share = batch * ceil_div(len(values), batch * self._processes)
        shares = [values[start : start + share] for start in range(0, len(values), share)]
        while len(self._workers) < len(shares):
            simulator = self._simulators.enter_context(Simulator(design, self._verilog))
            self._workers.append(DeviceEngine(self.model, Device(design, simulator), self.program))
        with ThreadPoolExecutor(len(shares)) as pool:
            try:
                parts = list(pool.map(lambda w, x: w.compute(x, names), self._workers, shares))
            except BaseException:
                self.close()  # or an interruption would wait for the other shares
                raise
        return {name: np.concatenate([part[name] for part in parts]) for name in names}

    def close(self) -> None:
        self._simulators.close()
        self._workers.clear()
