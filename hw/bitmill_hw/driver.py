"""One driver for the simulator and every board."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from bitmill import engine
from bitmill.errors import BitmillError, MismatchError
from bitmill.model import INPUT, Model
from bitmill_hw import registers
from bitmill_hw.compiler.program import Program, Segment, compile_model
from bitmill_hw.compiler.tensors import Tensor
from bitmill_hw.design import Design, ceil_div
from bitmill_hw.registers import Register

_CYCLES_AT_ONCE = 1 << 30
"""Keeps a run within the hardware's cycle counter."""
_BYTES_AT_ONCE = 1 << 26
_RESET_POLLS = 10_000


class Transport(Protocol):
    """A way to reach one accelerator's registers and streams."""

    def read(self, register: Register) -> int: ...

    def write(self, register: Register, value: int) -> None: ...

    def exchange(self, command: int, data: bytes, reply_size: int, cycles: int) -> bytes:
        """Write `command`, stream `data` in, and return what has come out by the interrupt.

        `cycles` is the modelled length of the job. Raises `TimeoutError` long after that.
        """


@dataclass(frozen=True)
class Run:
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
        transport = self.transport
        self._check_design(program.design)
        self._end_job()
        if transport.read(Register.MODEL) == program.tag:
            return
        transport.write(Register.MODEL, 0)
        for name, stream in program.streams.items():
            self._obey(stream, 0, f"loading the {name}")
        transport.write(Register.MODEL, program.tag)

    def run(self, program: Program, inputs: Mapping[str, NDArray[Any]]) -> Run:
        """The outputs for any number of samples. Cycles run from first input to last output."""
        self.load(program)
        rows, samples = self.design.batch, len(next(iter(inputs.values())))
        outputs = program.job.outputs
        sizes = [self._size(tensor) for tensor in outputs]
        moved = sum(sizes) + sum(map(self._size, program.job.inputs.values()))
        most = min(_CYCLES_AT_ONCE // program.cycles(), _BYTES_AT_ONCE // moved)
        step = rows * min(max(most, 1), (1 << registers.BATCH_BITS) - 1)
        replies, cycles = [], 0
        for start in range(0, samples, step):
            batches = ceil_div(min(step, samples - start), rows)
            data = _pack(program, inputs, slice(start, start + step), batches)
            replies.append(self._execute(program, None, batches, data, batches * sum(sizes)))
            cycles += self.transport.read(Register.CYCLES)
        by_batch = np.frombuffer(b"".join(replies), np.uint8).reshape(-1, sum(sizes))
        parts = dict(zip(outputs, np.split(by_batch, np.cumsum(sizes)[:-1], axis=1), strict=True))
        tensors = {
            name: tensor.unpack(parts[tensor].tobytes())[:samples]
            for name, tensor in program.job.layers.items()
            if tensor in parts
        }
        return Run(tensors, cycles)

    def step(self, program: Program, inputs: Mapping[str, NDArray[Any]]) -> Iterator[Run]:
        """Run one batch a segment at a time, and read each segment's layers back."""
        self.load(program)
        samples = len(next(iter(inputs.values())))
        arrival, *segments, _ = program.segments
        self._execute(program, arrival, 1, _pack(program, inputs, slice(None), 1), 0)
        for segment in segments:
            self._execute(program, segment, 1, b"", 0)
            cycles, tensors = self.transport.read(Register.CYCLES), {}
            for name in segment.layers:
                tensor, stream = program.job.layers[name], program.read_back(segment, name)
                reply = self._obey(stream, self._size(tensor), f"reading layer '{name}' back")
                tensors[name] = tensor.unpack(reply)[:samples]
            yield Run(tensors, cycles)

    def _end_job(self) -> None:
        """A job that Ctrl-C left running would take the next one's input as its own."""
        if self._in_job and not self._reset():
            raise BitmillError("the accelerator is stuck on its memory bus. Reset the board.")
        self._in_job = False

    def _reset(self) -> bool:
        """A reset waits for any bursts in external memory to end; returns whether it happened."""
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

    def _size(self, tensor: Tensor) -> int:
        return tensor.beats * self.design.bus_bits // 8

    def _obey(self, stream: bytes, reply_size: int, doing: str) -> bytes:
        beats = (len(stream) + reply_size) * 8 // self.design.bus_bits
        try:
            return self._exchange("obey", stream, reply_size, 12 * beats)
        except TimeoutError:
            raise self._hang(f"while {doing}") from None

    def _execute(
        self, program: Program, segment: Segment | None, batches: int, data: bytes, reply_size: int
    ) -> bytes:
        part = segment.instructions if segment else range(len(program.issued))
        self.transport.write(Register.ENTRY, program.addresses[part.start])
        self.transport.write(Register.STOP, program.addresses[part.stop])
        self.transport.write(Register.BATCHES, batches)
        try:
            return self._exchange("run", data, reply_size, program.cycles(batches, segment))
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


def _pack(program: Program, inputs: Mapping[str, NDArray[Any]], part: slice, batches: int) -> bytes:
    streams = [tensor.pack(inputs[name][part]) for name, tensor in program.job.inputs.items()]
    return np.hstack([np.frombuffer(x, np.uint8).reshape(batches, -1) for x in streams]).tobytes()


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
        rows = self.device.design.batch
        parts: dict[str, list[NDArray[np.int32]]] = {name: [] for name in names}
        for start in range(0, len(values), rows):
            for run in self.device.step(self.program, {INPUT: values[start : start + rows]}):
                for name in parts.keys() & run.tensors.keys():
                    parts[name].append(run.tensors[name])
        return {name: np.concatenate(arrays) for name, arrays in parts.items()}
