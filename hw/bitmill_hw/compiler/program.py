"""A model compiled for a design: its schedule, and the streams that load it."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, product

from bitmill.arguments import checked
from bitmill.model import INPUT, Model
from bitmill_hw import isa
from bitmill_hw.compiler import instructions, limits, schedule
from bitmill_hw.compiler.instructions import Compute, Instruction, Transfer
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.lowering import Lowered, lowerings
from bitmill_hw.compiler.placement import Job, Placement
from bitmill_hw.compiler.residency import Residency, whole_words
from bitmill_hw.compiler.tiling import Tiler, shuttle
from bitmill_hw.design import Design
from bitmill_hw.isa import Memory, Opcode

STREAMS = {
    "weights": (Memory.WEIGHTS,),
    "thresholds": (Memory.PARAMETERS,),
    "program": (Memory.STEPS, Memory.PROGRAM),
}
"""The streams that load a model, and the memories that each fills."""

_PLACEMENTS_TRIED = 3


@dataclass(frozen=True)
class Segment:
    """A stretch of the program that can run alone, after those before it."""

    layers: tuple[str, ...]
    """Those that are whole at its end."""
    section: int
    instructions: range


class Program:
    def __init__(self, job: Job, residency: Residency, placement: Placement) -> None:
        self.design = design = residency.design
        self.job, self.residency, self.placement = job, residency, placement
        self._tiler = Tiler(job, placement, residency)
        self.issued, self._ends = schedule.schedule(design, self._tiler.sections())
        tensors_end = max((beats.stop for beats in placement.off_chip.values()), default=0)
        sizes = (isa.instruction_words(design, x.opcode) for x, _ in self.issued)
        self.addresses = list(accumulate(sizes, initial=residency.backing_end + tensors_end))
        """Of each instruction, and of the end. In a backing store the program comes last."""
        last = job.passes[-1].layer
        if design.backing and self.backing_beats > design.backing.words:
            raise limits.short_of_backing(design, last, self.backing_beats)
        if self.addresses[-1] > design.program_limit:
            layer = self.layer_at(design.program_limit)
            raise limits.short_of(
                design, Memory.PROGRAM, layer, self.addresses[-1], ", with the rest"
            )

    @property
    def backing_beats(self) -> int:
        """The last page of the program is read whole, even past its end."""
        return whole_words(self.design, self.addresses[-1]) + self.design.program_words

    def words_used(self, memory: Memory) -> int:
        if memory == Memory.PROGRAM:
            return self.addresses[-1] - self.addresses[0]
        return max(
            span.stop
            for instruction, _ in self.issued
            for space, span in (*instruction.reads, *instruction.writes)
            if space == memory
        )

    def cycles(self, batches: int = 1, segment: Segment | None = None) -> int:
        """Modelled, for a run of the whole program or of one segment."""
        part = segment.instructions if segment else range(len(self.issued))
        return schedule.cycles(self.design, self.issued[part.start : part.stop], batches)

    @cached_property
    def frame_cycles(self) -> float:
        """Modelled, for each sample of a long run."""
        return schedule.steady_cycles(self.design, self.issued) / self.design.batch

    @cached_property
    def segments(self) -> list[Segment]:
        """The input's arrival, each layer or group of fused layers, and the output's departure."""
        last_passes = {step.layer: step for step in self.job.passes}
        segments = [Segment((), -1, range(self._ends[0]))]
        for index, stage in enumerate(self.placement.stages):
            layers = tuple(step.layer for step in stage if last_passes[step.layer] is step)
            if layers:
                start = segments[-1].instructions.stop
                segments.append(Segment(layers, index, range(start, self._ends[index + 1])))
        rest = range(segments[-1].instructions.stop, len(self.issued))
        return [*segments, Segment((), len(self.placement.stages), rest)]

    def layer_at(self, address: int) -> str:
        """The layer that the program is working on when it has issued up to an address."""
        reached = (x for (x, _), start in zip(self.issued, self.addresses) if start < address)  # noqa: B905
        layers = [x.step.layer for x in reached if isinstance(x, Compute)]
        return layers[-1] if layers else self.job.passes[0].layer

    def read_back(self, segment: Segment, layer: str) -> bytes:
        """A stream that makes the accelerator send a layer out, right after its segment."""
        moves = self._tiler.move(Opcode.STORE, self.job.layers[layer], segment.section)
        return self._sequence(moves, b"")

    @cached_property
    def streams(self) -> dict[str, bytes]:
        """Each is a sequence of instructions with their data, for the accelerator to obey."""
        streams = {}
        for name, memories in STREAMS.items():
            transfers, images = zip(*map(self._fill, memories), strict=True)
            streams[name] = self._sequence(list(chain(*transfers)), b"".join(images))
        return streams

    @cached_property
    def tag(self) -> int:
        """32 bits, never 0, by which a device says that it holds these streams."""
        digest = hashlib.sha256(b"".join(self.streams.values())).digest()
        return int.from_bytes(digest[:4]) or 1

    def _fill(self, memory: Memory) -> tuple[list[Transfer], bytes]:
        design = self.design
        if memory == Memory.PROGRAM:
            image = b"".join(instructions.encode(design, *issued) for issued in self.issued)
            start, backed = self.addresses[0], design.backing is not None
        else:
            homes = self.residency.homes[memory]
            image = b"".join(table.contents() for table in homes)
            start, backed = next(iter(homes.values())).start, memory in self.residency.streamed
        beats = len(image) * 8 // design.bus_bits
        if not backed:
            words = range(beats // isa.word_beats(design, memory))
            return [Transfer(Opcode.LOAD, memory, words)], image
        span = range(start, start + whole_words(design, beats))
        padded = image.ljust(len(span) * design.bus_bits // 8, b"\0")
        return shuttle(design, Opcode.LOAD, span, []), padded

    def _sequence(self, transfers: Sequence[Instruction], data: bytes) -> bytes:
        """Each LOAD from the stream is followed by its share of `data`."""
        design, parts, sent = self.design, [], 0
        for transfer, wait in schedule.with_waits(transfers):
            assert isinstance(transfer, Transfer)
            parts.append(instructions.encode(design, transfer, wait))
            if transfer.opcode == Opcode.LOAD and not transfer.backing:
                beats = len(transfer.words) * isa.word_beats(design, transfer.memory)
                parts.append(data[sent : (sent := sent + beats * design.bus_bits // 8)])
        return b"".join([*parts, instructions.end(design)])


def _job(model: Model, lowered: Lowered, layer: str | None) -> Job:
    """The whole model, or one layer between the tensors that it reads and its own."""
    tensors = lowered.tensors
    if layer is None:
        outputs = dict.fromkeys(tensors[output.layer] for output in model.outputs)
        layers = {layer.name: tensors[layer.name] for layer in model.layers}
        return Job(lowered.passes, {INPUT: tensors[INPUT]}, list(outputs), layers)
    inputs = {name: tensors[name] for name in model.layer(layer).reads}
    passes = [step for step in lowered.passes if step.layer == layer]
    return Job(passes, inputs, [tensors[layer]], {layer: tensors[layer]})


def _placements(job: Job, design: Design) -> Iterator[list[Placement]]:
    """Everything on chip first, and then with ever smaller tensors sent to the backing store.

    Each list goes from the fastest way to the one that needs the least memory.
    """
    sizes = {tensor.words for step in job.passes for tensor in (*step.reads, step.target)}
    smaller = sorted({0} | {size for size in sizes if size < design.activation_words}, reverse=True)
    for limit in [math.inf, *smaller] if design.backing else [math.inf]:
        ways = (Placement(job, limit, *options) for options in product((True, False), repeat=2))
        yield list({(way.prefetch_after, len(way.stages)): way for way in ways}.values())


def _residency(job: Job, design: Design) -> Residency:
    for step in job.passes:
        limits.check_units(step)
    return Residency(design, job.passes)


def _compile(job: Job, design: Design) -> Program:
    residency = _residency(job, design)
    programs: list[Program] = []
    for ways in _placements(job, design):
        for placement in ways:
            try:
                programs.append(Program(job, residency, placement))
                break
            except DoesNotFit as error:
                refusal = error
        if len(programs) == _PLACEMENTS_TRIED or (programs and not programs[0].placement.off_chip):
            break
    if not programs:
        raise refusal
    return min(programs, key=lambda program: program.frame_cycles) if programs[1:] else programs[0]


def smallest_program(model: Model, design: Design) -> Program:
    """The plan that takes the fewest bits of a design's memories, which must have room to spare."""

    def bits(program: Program) -> int:
        return sum(program.words_used(m) * isa.word_beats(design, m) for m in Memory)

    programs = []
    for lowered in lowerings(model, design):
        job = _job(model, lowered, None)
        with suppress(DoesNotFit):
            placement = Placement(job, math.inf, prefetch=False, trailing=False)
            programs.append(Program(job, _residency(job, design), placement))
    return min(programs, key=bits)


@checked
def compile_model(model: Model, design: Design, layer: str | None = None) -> Program:
    """Plan a model, or one of its layers, for a design. Raises `DoesNotFit` if it cannot run."""
    *faster, last = lowerings(model, design)
    for lowered in faster:
        with suppress(DoesNotFit):
            return _compile(_job(model, lowered, layer), design)
    return _compile(_job(model, last, layer), design)
