"""Streams that run a batch a stage at a time, and send every layer out as it is made."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill_hw.compiler import limits, schedule
from bitmill_hw.compiler.emission import Made, tensor_transfers
from bitmill_hw.compiler.instructions import Compute, Instruction, TensorTransfer
from bitmill_hw.compiler.program import Program
from bitmill_hw.compiler.steps import Held, Job
from bitmill_hw.compiler.tensors import Packed, private_formats
from bitmill_hw.units.transfer import Flush


def checked_tensors(job: Job) -> dict[Held, str]:
    """Return one form of each layer's result, with the layer's name."""
    names = {tensor: name for name, tensor in job.layers.items()}
    forms = {held.tensor: held for step in reversed(job.steps) for held in step.writes}
    return {forms[tensor]: name for tensor, name in names.items()}


class Check(NamedTuple):
    """A stage's instructions, with stores among them."""

    issued: list[schedule.Issued]
    stores: list[TensorTransfer]

    @property
    def title(self) -> str:
        """How a message names it."""
        layers = dict.fromkeys(x.layer for x, _ in self.issued if isinstance(x, Compute)) or [
            self.issued[0][0].layer
        ]
        return "layer " + " or ".join(f"'{layer}'" for layer in layers)

    def stream(self, program: Program, inputs: dict[str, bytes]) -> bytes:
        """Return the stream that runs the check. `inputs` are as they go on the input stream."""
        size = program.design.bus_bits // 8
        loads = (
            x
            for x, _ in self.issued
            if isinstance(x, TensorTransfer) and not x.outward and x.backing is None
        )
        data = (
            inputs[x.layer][x.packed.beats(x.rows.start) * size :][: x.beats * size] for x in loads
        )
        return program.sequence(self.issued, data)

    def tensors(self, reply: bytes, size: int) -> dict[str, NDArray[Any]]:
        """Return each layer's integers, from the accelerator's reply.

        `size` is the bytes of a beat.
        """
        parts: dict[str, list[NDArray[np.int32]]] = {}
        data, start = np.frombuffer(reply, np.uint8), 0
        for store in self.stores:
            part = data[None, start : (start := start + store.beats * size)]
            parts.setdefault(store.layer, []).append(store.packed.unpack(part, len(store.rows)))
        return {name: np.concatenate(rows, axis=2) for name, rows in parts.items()}


def checks(program: Program) -> list[Check]:
    design, names, found = program.design, checked_tensors(program.job), []
    for stage in program.stages:
        instructions: list[Instruction] = []
        stores: list[TensorTransfer] = []
        for entry in stage:
            if not isinstance(entry, Made):
                leaves = (
                    isinstance(entry, TensorTransfer) and entry.outward and entry.backing is None
                )
                instructions += [entry] * (not leaves)
            elif name := names.get(entry.held):
                kind = limits.first_format(
                    name, private_formats(design, entry.held), design.transfers.stores
                )
                packed = Packed(entry.held, kind, Flush.LINE, design.bus_bits)
                moves = list(
                    tensor_transfers(program.machine, name, packed, entry.rows, entry.buffer, True)
                )
                instructions += moves
                stores += moves
        if instructions:
            found.append(Check(schedule.with_waits(instructions), stores))
    return found
