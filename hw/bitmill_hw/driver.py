"""One driver for the simulator and every board."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from bitmill import engine
from bitmill.errors import BitmillError, MismatchError
from bitmill.model import INPUT, Model
from bitmill_hw import registers
from bitmill_hw.compiler.checks import checks
from bitmill_hw.compiler.program import Program, compile_model
from bitmill_hw.compiler.schedule import obeyed_cycles
from bitmill_hw.design import Design
from bitmill_hw.registers import Register

_CYCLES_AT_ONCE = 1 << 30
"""The most cycles in one run, which keeps it within the hardware's cycle counter."""
_BYTES_AT_ONCE = 1 << 26
_RESET_POLLS = 10_000
_CYCLES_A_BYTE = 3
"""An upper bound on the cycles that loading a byte of a model takes."""


def cycle_limit(modelled: int) -> int:
    """Return the cycles after which a job counts as hung, given those that it should take."""
    return 4 * modelled + 5_000


class Transport(Protocol):
    """A way to reach one accelerator's registers and streams."""

    def read(self, register: Register) -> int: ...

    def write(self, register: Register, value: int) -> None: ...

    def exchange(self, command: int, data: bytes, reply_size: int, cycles: int) -> bytes:
        """Write `command`, stream `data` in, and return what has come out by the interrupt.

        `cycles` is the modelled length of the job. Raises `TimeoutError` if the job hangs,
        which is not before its `cycle_limit`.
        """


@dataclass(frozen=True)
class Run:
    """The tensors that a job sent out, by the names of their layers, and how long it took."""

    tensors: dict[str, NDArray[np.int32]]
    cycles: int
    """The hardware's own count."""


class Device:
    """An accelerator at the other end of a transport. It loads a model unless it holds it."""

    def __init__(self, design: Design, transport: Transport) -> None:
        self.design, self.transport = design, transport
        if transport.read(Register.IDENTITY) != registers.IDENTITY:
            raise BitmillError("the device does not answer as a bitmill accelerator.")
        self._check_design(design)
        self._in_job = True  # someone else's may have been cut short
        self._end_job()

    def load(self, program: Program) -> None:
        """Send a program's tables and instructions, unless the device holds them already."""
        transport = self.transport
        self._check_design(program.design)
        self._end_job()
        if transport.read(Register.MODEL) == program.tag:
            return
        transport.write(Register.MODEL, 0)
        for name, stream in program.streams.items():
            self._obey(stream, 0, f"while loading the {name}", _CYCLES_A_BYTE * len(stream))
        transport.write(Register.MODEL, program.tag)

    def run(self, program: Program, inputs: Mapping[str, NDArray[Any]]) -> Run:
        """Return the outputs for any number of samples.

        Cycles run from first input to last output.
        """
        self.load(program)
        batch, samples = program.batch, len(next(iter(inputs.values())))
        sizes = [packed.size for packed in program.outputs.values()]
        moved = sum(sizes) + sum(packed.size for packed in program.inputs.values())
        most = min(_CYCLES_AT_ONCE // program.cycles(), _BYTES_AT_ONCE // moved)
        step = batch * min(max(most, 1), (1 << registers.BATCH_BITS) - 1)
        replies, cycles = [], 0
        for start in range(0, samples, step):
            packed = _pack(program, inputs, slice(start, start + step))
            data = np.hstack(list(packed.values()))
            replies.append(
                self._execute(program, len(data), data.tobytes(), len(data) * sum(sizes))
            )
            cycles += self.transport.read(Register.CYCLES)
        by_batch = np.frombuffer(b"".join(replies), np.uint8).reshape(-1, sum(sizes))
        parts = np.split(by_batch, np.cumsum(sizes)[:-1], axis=1)
        tensors = {
            name: _by_sample(program, form.unpack(part, form.held.tensor.height))[:samples]
            for (name, form), part in zip(program.outputs.items(), parts, strict=True)
        }
        return Run(tensors, cycles)

    def step(
        self,
        program: Program,
        inputs: Mapping[str, NDArray[Any]],
        before_stage: Callable[[set[str]], None] = lambda layers: None,
    ) -> Iterator[Run]:
        """Run one batch a stage at a time, and read each stage's layers back as they are made.

        `before_stage` is called with the names of the layers that the next stage makes.
        """
        self.load(program)
        samples, size = len(next(iter(inputs.values()))), self.design.bus_bits // 8
        data = {name: x.tobytes() for name, x in _pack(program, inputs, slice(None)).items()}
        for check in checks(program):
            before_stage({store.layer for store in check.stores})
            reply_size = size * sum(store.beats for store in check.stores)
            cycles, doing = obeyed_cycles(program.machine, check.issued), f"in {check.title}"
            tensors = check.tensors(
                self._obey(check.stream(program, data), reply_size, doing, cycles), size
            )
            named = {name: _by_sample(program, x)[:samples] for name, x in tensors.items()}
            yield Run(named, self.transport.read(Register.CYCLES))

    def time_layers(
        self, program: Program, layers: Iterable[str] = ()
    ) -> Iterator[tuple[str, int]]:
        """Run these layers, or all, alone on whatever the memories hold, and yield their cycles."""
        self.load(program)
        for layer in layers or program.by_layer:
            issued = program.by_layer[layer]
            cycles = obeyed_cycles(program.machine, issued)
            self._obey(program.sequence(issued), 0, f"in layer '{layer}'", cycles)
            yield layer, self.transport.read(Register.CYCLES)

    def _end_job(self) -> None:
        """Reset a job that Ctrl-C left running, which would take the next one's input."""
        if self._in_job and not self._reset():
            raise BitmillError("the accelerator is stuck on its memory bus. Reset the board.")
        self._in_job = False

    def _reset(self) -> bool:
        """Reset the core, which first ends its bursts in memory. Returns whether it is idle."""
        self.transport.write(Register.COMMAND, registers.command("reset"))
        statuses = (self.transport.read(Register.STATUS) for _ in range(_RESET_POLLS))
        return any(not registers.STATUS.from_bits(status).busy for status in statuses)

    def _check_design(self, design: Design) -> None:
        held = self.transport.read(Register.DESIGN)
        if held != design.hash:
            raise BitmillError(
                f"the device holds design {held:08x}, and the model is compiled for design "
                f"{design.hash:08x}. Give the design folder that the device was built from."
            )

    def _obey(self, stream: bytes, reply_size: int, where: str, cycles: int) -> bytes:
        try:
            return self._exchange("obey", stream, reply_size, cycles)
        except TimeoutError:
            raise self._hang(where) from None

    def _execute(self, program: Program, batches: int, data: bytes, reply_size: int) -> bytes:
        self.transport.write(Register.ENTRY, program.addresses[0])
        self.transport.write(Register.STOP, program.addresses[-1])
        self.transport.write(Register.BATCHES, batches)
        try:
            return self._exchange("run", data, reply_size, program.cycles(batches))
        except TimeoutError:
            layer = program.layer_at(self.transport.read(Register.POSITION))
            raise self._hang(f"in layer '{layer}'") from None

    def _exchange(self, command: str, data: bytes, reply_size: int, cycles: int) -> bytes:
        self._in_job = True
        reply = self.transport.exchange(registers.command(command), data, reply_size, cycles)
        self._in_job = False
        if registers.STATUS.from_bits(self.transport.read(Register.STATUS)).bus_error:
            self.transport.write(Register.MODEL, 0)
            raise BitmillError(
                "the run was stopped by a bus error in external memory. Check that MEMORY_BASE "
                "was set, and points at memory that the accelerator may read and write."
            )
        if len(reply) != reply_size:
            raise MismatchError(f"the accelerator sent {len(reply)} bytes, not {reply_size}.")
        return reply

    def _hang(self, where: str) -> MismatchError:
        self._reset()
        self.transport.write(Register.MODEL, 0)
        return MismatchError(f"the accelerator timed out {where}.")


def _pack(
    program: Program, inputs: Mapping[str, NDArray[Any]], part: slice
) -> dict[str, NDArray[np.uint8]]:
    """Pack some samples of each input for the stream, as a row of bytes for each batch."""
    packed = {}
    for name, form in program.inputs.items():
        values, kind = inputs[name][part], form.held.tensor.type
        if values.shape[1:] != kind.shape:
            # Dense layers take a sample as one pixel, and a batch as a line of them.
            pixels = np.moveaxis(values, 1, 3).reshape(len(values), -1)
            spare = (0, -len(values) % program.batch), (0, 0)
            pixels = np.pad(pixels, spare, constant_values=kind.encoding.low)
            values = np.moveaxis(pixels.reshape(-1, 1, program.batch, kind.channels), 3, 1)
        packed[name] = form.pack(values)
    return packed


def _by_sample(program: Program, batches: NDArray[np.int32]) -> NDArray[np.int32]:
    if program.batch == 1:
        return batches
    return np.moveaxis(batches, 3, 1).reshape(-1, batches.shape[1], 1, 1)


class DeviceEngine(engine.Engine):
    """Runs a model on a device, which other engines may share."""

    def __init__(self, model: Model, device: Device, program: Program | None = None) -> None:
        super().__init__(model)
        self.device = device
        self.program = program or compile_model(model, device.design)

    def compute(self, values: NDArray[np.int32], names: Sequence[str]) -> engine.Tensors:
        if set(names) <= {output.layer for output in self.model.outputs}:
            tensors = self.device.run(self.program, {INPUT: values}).tensors
            return {name: tensors[name] for name in names}
        rows = self.program.batch
        parts: dict[str, list[NDArray[np.int32]]] = {name: [] for name in names}
        for start in range(0, len(values), rows):
            for run in self.device.step(self.program, {INPUT: values[start : start + rows]}):
                for name in parts.keys() & run.tensors.keys():
                    parts[name].append(run.tensors[name])
        return {name: np.concatenate(arrays) for name, arrays in parts.items()}
