"""The engine: programs are generated on first use, and batches are shared among threads."""

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill import engine
from bitmill.batches import as_batch
from bitmill.cpu import lowering
from bitmill.cpu.codegen.memory import address
from bitmill.cpu.runtime import native
from bitmill.cpu.runtime.helpers import Helpers
from bitmill.cpu.workload import CYCLES_WORTH_A_THREAD, Workload
from bitmill.errors import BitmillError
from bitmill.model import Input, Model
from bitmill.scaling import ScaleCheck
from bitmill.support.arguments import checked

_GROUP = 8
"""Samples that share each load of a dense layer's weights."""
_MOST_ARGUMENTS = 1000
"""ctypes passes at most 1,024."""
_LARGEST_TEAM = 16
_CYCLES_PER_CALL = 10**9
"""Python sees Ctrl-C only between native calls."""


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _identity(edge: Input) -> Input:
    """Return the quantizer that leaves quantized NCHW values as they are."""
    encoding, channels = edge.encoding, edge.shape[0]
    table: dict[str, Any] = {"multiplier": np.ones(channels)}
    if encoding.step > 1:
        levels = np.arange(encoding.low + 1, encoding.high, encoding.step)
        table = {"levels": np.tile(levels, (channels, 1))}
    return Input(source_shape=edge.shape, shape=edge.shape, encoding=encoding, **table)


class Engine(engine.Engine):
    """Runs a model as native code made for it and for this processor.

    Work is shared among up to `threads` threads; by default, one for each core. They take a
    batch's samples, or parts of each layer of one large sample. `instruction_set` forces one of
    `bitmill.cpu.supported()`. Several threads may call one engine at once.
    """

    @checked
    def __init__(
        self, model: Model, threads: int | None = None, instruction_set: str | None = None
    ) -> None:
        super().__init__(model)
        if threads is not None and threads < 1:
            raise BitmillError(f"the number of threads must be 1 or more, not {threads}.")
        self.threads = threads or _cores()
        self._isa = native.instruction_set(instruction_set)
        self.instruction_set = self._isa.name
        self._executables: dict[tuple[tuple[str, ...] | None, int], native.Executable] = {}
        self._lock = threading.Lock()
        self._helpers = Helpers(self.threads - 1)
        self._shape = model.input.source_shape
        self._check_scale = ScaleCheck(model).check
        self._output_shapes = [output.source_shape for output in model.outputs]
        self._activates = any(not output.linear for output in model.outputs)

        workload = Workload.of(model, self._isa)
        self._cycles = workload.cycles
        self._team = workload.threads(min(self.threads, _LARGEST_TEAM))
        self._group = _GROUP if workload.dense_cycles > 0.15 * workload.cycles else 1

    def __call__(self, x: ArrayLike) -> engine.Result:
        ready = (
            type(x) is np.ndarray
            and x.dtype == np.float32
            and x.shape[1:] == self._shape
            and x.size
        )
        batch: Any = x if ready else as_batch(self.model, x)
        self._check_scale(batch)
        count = len(batch)
        results = [np.empty((count, *shape), np.float32) for shape in self._output_shapes]
        if not self._run(None, batch, results):
            as_batch(self.model, batch)  # raises, naming the fault
        if self._activates:
            results = [
                edge.activate(y) for edge, y in zip(self.model.outputs, results, strict=True)
            ]
        return results[0] if len(results) == 1 else tuple(results)

    def compute(self, values: NDArray[np.int32], names: Sequence[str]) -> engine.Tensors:
        shape = self.model.input.shape
        if values.shape[1:] != shape:
            raise BitmillError(
                f"the model takes integers of shape {shape}, not {values.shape[1:]}."
            )
        types = {name: self.model.types[self.model.layer(name).name] for name in names}
        tensors = {name: np.empty((len(values), *x.shape), np.int32) for name, x in types.items()}
        for start in range(0, len(tensors) if len(values) else 0, _MOST_ARGUMENTS):
            some = tuple(tensors)[start : start + _MOST_ARGUMENTS]
            self._run(some, values.astype(np.float32), [tensors[name] for name in some])
        return tensors

    def close(self) -> None:
        self._helpers.close()

    def _executable(self, names: tuple[str, ...] | None, samples: int) -> native.Executable:
        """Return the program that gives the named layers' integers, or else the model's outputs."""
        key = names, samples
        if key not in self._executables:
            with self._lock:
                if key not in self._executables:
                    edge = _identity(self.model.input) if names else None
                    results = names or self.model.outputs
                    program = lowering.generate(
                        self.model, self._isa, results, edge=edge, samples=samples
                    )
                    self._executables[key] = native.Executable(program, self._team)
        return self._executables[key]

    def _run(
        self, names: tuple[str, ...] | None, batch: NDArray[Any], results: list[NDArray[Any]]
    ) -> bool:
        """Fill `results`. Returns whether the batch was finite."""
        flags = batch.flags
        arrays = [batch if flags.c_contiguous and flags.aligned else batch.copy(), *results]
        count = len(batch)
        if count == 1 and self._team > 1:
            return self._executable(names, 1).run_together(self._helpers, arrays)
        if count == 1:
            return self._executable(names, 1).run(1, *map(address, arrays))

        group = self._group if count >= 2 * self._group else 1
        cycles = int(count * self._cycles)
        # Several shares a thread, so that one that is held up does not hold up the batch.
        shares = min(16 * self.threads, cycles // CYCLES_WORTH_A_THREAD) if self.threads > 1 else 1
        shares = max(shares, 1 + cycles // _CYCLES_PER_CALL)
        passes, rest = divmod(count, group)
        share = -(-passes // shares)
        jobs = [(group, at * group, min(share, passes - at)) for at in range(0, passes, share)]
        jobs += [(1, count - rest, rest)] * bool(rest)
        places = [(array.ctypes.data, array.nbytes // count) for array in arrays]
        calls = [
            (self._executable(names, samples), length, [at + first * size for at, size in places])
            for samples, first, length in reversed(jobs)
        ]

        # It holds the arrays, in case Ctrl-C ends the caller while a helper is still writing.
        def work(arrays: object = arrays) -> bool:
            finite = True
            while True:
                try:
                    executable, length, addresses = calls.pop()
                except IndexError:
                    return finite
                finite &= executable.run(length, *addresses)

        helpers = self._helpers.ask([work] * (min(self.threads, shares) - 1))
        try:
            finite = work()
        finally:
            calls.clear()
        return all([finite, *(helper.result() for helper in helpers if not helper.cancel())])
