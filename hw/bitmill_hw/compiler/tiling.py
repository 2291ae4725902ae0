"""From placed tensors to instructions, in an order that is right but overlaps nothing yet."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, product

from bitmill_hw import isa
from bitmill_hw.compiler import limits
from bitmill_hw.compiler.instructions import Compute, Instruction, Rows, Transfer
from bitmill_hw.compiler.passes import Pass, reload_weights
from bitmill_hw.compiler.placement import Job, Placement, first_fit
from bitmill_hw.compiler.residency import Residency, Tenancy
from bitmill_hw.compiler.tables import Table
from bitmill_hw.compiler.tensors import Tensor
from bitmill_hw.design import Design, ceil_div
from bitmill_hw.isa import Memory, Opcode, When

_BANDS = 4
"""A stage's first load and last store overlap nothing, so even a small one is cut in several."""

Band = dict[Pass, range]
"""The rows of its target that each pass of a stage makes in one turn."""
Buffer = tuple[Tensor, bool]
"""Part of an off-chip tensor, and whether that is just the rows that a band is making."""


def _rows_read(step: Pass, rows: range) -> range:
    """Less the padding. Past a strip's edges are the rows of its neighbours."""
    reach = step.source_rows(rows)
    if step.source.strip:
        return reach
    return range(max(reach.start, 0), min(reach.stop, step.source.height))


def _stored_runs(rows: range, height: int) -> list[range]:
    """Where some rows lie in a tensor. All strips share their addresses, so a strip wraps round."""
    runs = (
        range(max(rows.start - shift, 0), min(rows.stop - shift, height))
        for shift in (-height, 0, height)
    )
    return [run for run in runs if run]


def _bands(stage: list[Pass], rows: int) -> list[Band]:
    """A trailing pass works on what earlier turns have stored, so that nothing waits for it."""
    made = {step.target: 0 for step in stage}
    bands = []
    while any(made[step.target] < step.target.height for step in stage):
        stored, band = dict(made), {}
        for step in stage:
            start = stop = stored[step.target]
            if step is stage[0]:
                stop = min(start + rows, step.target.height)
                if step.joins_strips:
                    stop = min(stop, (start // step.source.height + 1) * step.source.height)
            elif step.row_wise:
                stop = min(made[tensor] for tensor in step.reads if tensor in made)
            else:
                while (
                    stop < step.target.height
                    and _rows_read(step, range(stop, stop + 1)).stop <= stored[step.source]
                ):
                    stop += 1
            made[step.target] = stop
            if stop > start:
                band[step] = range(start, stop)
        bands.append(band)
    return bands


def shuttle(design: Design, opcode: Opcode, beats: range, taken: Sequence[range]) -> list[Transfer]:
    """Move beats from the input stream to the backing store (LOAD), or from there to the output
    stream (STORE), by way of the activation words that are not `taken`."""
    word = isa.word_beats(design, Memory.ACTIVATIONS)
    gaps = (
        range(start, min([t.start for t in taken if t.start >= start] + [design.activation_words]))
        for start in [0, *(span.stop for span in taken)]
    )
    gap = max(gaps, key=len)
    half = max(1, len(gap) // 2)
    transfers = []
    for start, buffer in zip(beats[:: half * word], cycle([gap[:half], gap[-half:]])):
        part = range(start, min(start + half * word, beats.stop))
        words = buffer[: len(part) // word]
        transfers += [
            Transfer(move, Memory.ACTIVATIONS, words, None if move == opcode else part)
            for move in (Opcode.LOAD, Opcode.STORE)
        ]
    return transfers


class Tiler:
    """Makes a job's instructions, as one list for the input, each stage, and the output."""

    def __init__(self, job: Job, placement: Placement, residency: Residency) -> None:
        self._job, self._placement, self._residency = job, placement, residency
        self._design = residency.design
        self._tenancy = Tenancy(residency)

    def backing(self, tensor: Tensor) -> range:
        """An off-chip tensor's beats. They come after the tables."""
        beats, base = self._placement.off_chip[tensor.storage], self._residency.backing_end
        return range(base + beats.start, base + beats.stop)

    def sections(self) -> list[list[Instruction]]:
        job, placement = self._job, self._placement
        stages = placement.stages
        arrivals = [move for x in job.inputs.values() for move in self.move(Opcode.LOAD, x, -1)]
        departures = [move for y in job.outputs for move in self.move(Opcode.STORE, y, len(stages))]
        departures[-1] = replace(departures[-1], ends=True)
        sections: list[list[Instruction]] = [
            list(arrivals),
            *(list(self._stage(index, stage)) for index, stage in enumerate(stages)),
            list(departures),
        ]
        if placement.prefetch_after is not None:
            sections[0] = [replace(move, when=When.FIRST) for move in arrivals]
            following = sections[min(placement.prefetch_after + 2, len(sections) - 1)]
            following += [replace(move, when=When.NOT_LAST) for move in arrivals]
        return sections

    def move(self, opcode: Opcode, tensor: Tensor, stage: int) -> list[Transfer]:
        """Take a whole tensor from the host, or give it, between stages."""
        placement = self._placement
        if tensor in placement.on_chip:
            return [Transfer(opcode, Memory.ACTIVATIONS, placement.on_chip[tensor])]
        taken = placement.taken(stage)
        self._room(self._job.passes[0 if stage < 0 else -1], first_fit(1, taken))
        return shuttle(self._design, opcode, self.backing(tensor), taken)

    def _room(self, step: Pass, *spans: range) -> None:
        words = max((span.stop for span in spans), default=0)
        if words > self._design.activation_words:
            raise limits.short_of(self._design, Memory.ACTIVATIONS, step.layer, words)

    def _buffers(self, index: int, bands: list[Band], copies: int) -> dict[Buffer, list[range]]:
        """Room for the bands. What moves on or off chip has `copies`, to move meanwhile."""
        sizes: dict[Buffer, int] = defaultdict(int)
        for step, rows in (entry for band in bands for entry in band.items()):
            uses = {(tensor, step.row_wise): _rows_read(step, rows) for tensor in step.reads}
            for buffer, used in (
                uses | ({(step.target, True): rows} if step.writes else {})
            ).items():
                sizes[buffer] = max(sizes[buffer], len(used) * buffer[0].row_words)
        placement = self._placement
        taken, buffers = placement.taken(index), {}
        for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
            storage = buffer[0].storage
            if storage not in placement.on_chip:
                count = min(copies, len(bands)) if storage in placement.off_chip else 1
                for _ in range(count):
                    taken.append(first_fit(sizes[buffer], taken))
                buffers[buffer] = taken[-count:]
        return buffers

    def _cut(self, index: int, stage: list[Pass]) -> tuple[list[Band], dict[Buffer, list[range]]]:
        """The tallest bands that fit."""
        design, height = self._design, stage[0].target.height
        self._room(stage[0], *self._placement.taken(index))
        whole = _bands(stage, height)
        if not self._buffers(index, whole, 1):
            return whole, {}
        fewest = 1 if reload_weights(stage) else min(_BANDS, height)
        heights = dict.fromkeys(ceil_div(height, bands) for bands in range(fewest, height + 1))
        for copies, rows in product((2, 1), heights):
            bands = _bands(stage, rows)
            buffers = self._buffers(index, bands, copies)
            words = max(span.stop for spans in buffers.values() for span in spans)
            if words <= design.activation_words:
                return bands, buffers
        raise limits.short_of(design, Memory.ACTIVATIONS, stage[0].layer, words)

    def _stage(self, index: int, stage: list[Pass]) -> Iterator[Instruction]:
        bands, buffers = self._cut(index, stage)
        tables = {t for step in stage for _, needed in self._residency.chunks[step] for t in needed}
        turns = {buffer: cycle(spans) for buffer, spans in buffers.items()}
        for band in bands:
            yield from self._band(band, turns, set() if band is bands[-1] else tables)

    def _band(
        self, band: Band, turns: Mapping[Buffer, Iterator[range]], wanted: set[Table]
    ) -> Iterator[Instruction]:
        located: dict[tuple[Buffer, range], Rows] = {}

        def locate(buffer: Buffer, rows: range) -> Rows:
            tensor, size = buffer[0], buffer[0].row_words
            if buffer in turns:
                start = next(turns[buffer]).start
                place = Rows(start - rows.start * size, range(start, start + len(rows) * size))
            else:
                whole = self._placement.on_chip[tensor.storage]
                wraps = rows.start < 0 or rows.stop > tensor.height
                words = whole if wraps else whole[rows.start * size : rows.stop * size]
                place = Rows(whole.start, words, len(whole) if wraps else 0)
            located[buffer, rows] = place
            return place

        def moves(opcode: Opcode, tensor: Tensor, rows: range, place: Rows) -> Iterator[Transfer]:
            if tensor.storage in self._placement.off_chip:
                size, words = tensor.beats // tensor.height, place.words
                for run in _stored_runs(rows, tensor.height):
                    count = len(run) * tensor.row_words
                    beats = self.backing(tensor)[run.start * size : run.stop * size]
                    yield Transfer(opcode, Memory.ACTIVATIONS, words[:count], beats)
                    words = words[count:]

        for step, rows in band.items():
            needed = _rows_read(step, rows)
            for tensor in step.reads:
                if (buffer := (tensor, step.row_wise), needed) not in located:
                    yield from moves(Opcode.LOAD, tensor, needed, locate(buffer, needed))
            sources = tuple(located[(tensor, step.row_wise), needed] for tensor in step.reads)
            target = locate((step.target, True), rows) if step.writes else None
            for tiles, tables in self._residency.chunks[step]:
                places = {}
                for table in tables:
                    places[table.memory], loads = self._tenancy.fetch(table, wanted)
                    yield from loads
                for piece in range(step.pieces):
                    yield Compute(step, rows, tiles, sources, target, places, piece)
            if target:
                yield from moves(Opcode.STORE, step.target, rows, target)
