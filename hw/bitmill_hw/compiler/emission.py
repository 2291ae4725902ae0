"""Turning a plan's stages into instructions, in an order that is right but not yet quick."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from bitmill_hw import isa
from bitmill_hw.compiler.instructions import Compute, Instruction, TensorTransfer, Transfer
from bitmill_hw.compiler.plans import Buffer, Plan
from bitmill_hw.compiler.stages import Stage
from bitmill_hw.compiler.steps import Held, Passage, Step
from bitmill_hw.compiler.tables import Turns
from bitmill_hw.compiler.tasks import Table
from bitmill_hw.compiler.tensors import Packed
from bitmill_hw.frame import Memory
from bitmill_hw.units.sequencer import Engine, When

_LONGEST_TURN = 6000


class Made(NamedTuple):
    """Marks the point at which some rows of a tensor are whole in their buffer."""

    held: Held
    rows: range
    buffer: Buffer


def _unwrapped(rows: range, buffers: Sequence[Buffer]) -> list[range]:
    """Cut rows wherever a ring starts again."""
    cuts = {
        cut
        for x in buffers
        for cut in range(rows.start - rows.start % x.lines + x.lines, rows.stop, x.lines)
    }
    return (
        [range(*ends) for ends in pairwise([rows.start, *sorted(cuts), rows.stop])] if rows else []
    )


def tensor_transfers(
    machine: isa.Machine, layer: str, packed: Packed, rows: range, buffer: Buffer, outward: bool,
    backing: int | None = None,
) -> Iterator[TensorTransfer]:  # fmt: skip
    """Return the instructions that move a tensor's rows.

    `backing` is the address of the tensor's first row there.
    """
    for part in _unwrapped(rows, [buffer]):
        spans = buffer.spans(part)
        yield TensorTransfer(
            layer=layer, engine=machine.store_engine if outward else Engine.TRANSFER,
            memory=buffer.memory, address=buffer.address(part.start), beats=packed.beats(len(part)),
            backing=None if backing is None else backing + packed.beats(part.start), rows=part,
            outward=outward, packed=packed, reads=spans * outward, writes=spans * (not outward),
        )  # fmt: skip


class Emission:
    """A plan's instructions and marks, stage by stage, the head first."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._stager = plan, plan.stager
        self._machine, self._turns = isa.machine(plan.stager.design), Turns(plan.allocation)
        self._backing = self._back_tensors()
        # Work that goes on a batch ahead needs turns on the engine that the rest has too.
        ahead = plan.stager.work[: len(plan.head.steps)] if plan.head else []
        shares = any(
            isinstance(x, Step) and plan.stager.tasks[x].engine == Engine.COMPUTE for x in ahead
        )
        self._longest = _LONGEST_TURN if shares else 1 << 60
        self.stages = []
        for stage in [plan.head, *plan.body] if plan.head else plan.body:
            self.stages.append(list(self._stage(stage)))
            for instruction in self.stages[-1]:
                if isinstance(instruction, Instruction):
                    instruction.when = When.AHEAD if stage is plan.head else When.BEHIND
        departures = (
            x
            for stage in self.stages
            for x in stage
            if isinstance(x, TensorTransfer) and x.outward and x.backing is None
        )
        *_, last = departures
        last.ends = True

    def _back_tensors(self) -> dict[Held, int]:
        """Give each tensor that leaves the chip the lowest place that is free for all its life."""
        plan, stager = self._plan, self._stager
        stages = [plan.head, *plan.body] if plan.head else plan.body
        first = self.backing_end = plan.allocation.used[Memory.BACKING]
        taken: dict[Held, range] = {}
        for stage in stages:
            handed = plan.head.stores if plan.head else ()
            alive = [
                x
                for held, x in taken.items()
                if held in handed or stager.life[held].stop > stage.steps.start
            ]
            for held in stage.stores:
                start, size = first, stager.stored(held).beats(held.tensor.height)
                for other in sorted(alive, key=lambda other: other.start):
                    start = max(start, other.stop) if other.start < start + size else start
                taken[held] = range(start, start + size)
                alive.append(taken[held])
                self.backing_end = max(self.backing_end, start + size)
        return {held: beats.start for held, beats in taken.items()}

    def _stage(self, stage: Stage) -> Iterator[Instruction | Made]:
        stager, progress = self._stager, stage.bands.progress
        buffers = {held: self._plan.buffer(held, stage) for held in stage.bands.lines}
        measuring: list[Compute] = []
        if stage.count > 1:
            steps = stager.work[stage.steps.start : stage.steps.stop]
            self._turns.keep_together(stager.tasks[x] for x in steps if isinstance(x, Step))

        def moved(held: Held, layer: str, rows: range, outward: bool) -> Iterator[TensorTransfer]:
            return tensor_transfers(
                self._machine,
                layer,
                stager.stored(held),
                rows,
                buffers[held],
                outward,
                self._backing[held],
            )

        for band in range(stage.count):
            waiting = set(stage.loads)
            for index in stage.steps:
                work = stager.work[index]
                for held in work.reads:
                    if held in waiting:
                        waiting.remove(held)
                        yield from moved(
                            held, work.layer, range(*progress[held][band : band + 2]), False
                        )
                rows = range(*progress[work][band : band + 2].tolist())
                if isinstance(work, Passage):
                    yield from tensor_transfers(
                        self._machine,
                        work.layer,
                        stager.streams[work],
                        rows,
                        buffers[work.held],
                        work.outward,
                    )
                    continue
                for instruction in self._computes(work, rows, buffers):
                    measuring += (
                        [instruction] if isinstance(instruction, Compute) and work.measures else []
                    )
                    yield instruction
                if work.measures and band == stage.count - 1:
                    measuring[0].clears = measuring[-1].settles = True
                    measuring = []
                yield from (
                    Made(held, rows, buffers[held])
                    for held in work.writes
                    if rows and stager.writers[held][-1] == index
                )
            for held in stage.stores:
                writer = stager.work[stager.writers[held][-1]]
                yield from moved(
                    held, writer.layer, range(*progress[writer][band : band + 2].tolist()), True
                )

    def _computes(
        self, step: Step, rows: range, buffers: dict[Held, Buffer]
    ) -> Iterator[Instruction]:
        task = self._stager.tasks[step]
        alike = [buffers[held] for held in (*step.writes, *step.reads[1:] * (not step.broadcasts))]
        for tiles in self._plan.allocation.chunks(task):
            for piece in task.pieces:
                each = task.work[2] * len(tiles) / task.kernel.tiles / step.result.height
                most = max(1, int(self._longest / each))
                runs = [piece.rows.within(part) for part in _unwrapped(rows, alike)]
                parts = [run[k : k + most] for run in runs for k in range(0, len(run), most)]
                tables: dict[Memory, range] = {}
                for table, start in (
                    self._plan.allocation.reads(task, piece, tiles) if parts else ()
                ):
                    address, absent = self._turns.place(table)
                    tables[table.memory] = range(address + start, address + table.words)
                    if absent:
                        yield self._load(step.layer, table, address)
                for numbers in parts:
                    yield Compute(
                        layer=step.layer, engine=task.engine, task=task, piece=piece,
                        numbers=numbers, tiles=tiles, buffers=buffers, tables=tables,
                    )  # fmt: skip

    def _load(self, layer: str, table: Table, address: int) -> Transfer:
        return Transfer(
            layer=layer, engine=Engine.TRANSFER, memory=table.memory, address=address,
            beats=table.words * self._machine.word_beats[table.memory],
            backing=self._plan.allocation.backed[table],
            writes=[(table.memory, address, address + table.words)],
        )  # fmt: skip
