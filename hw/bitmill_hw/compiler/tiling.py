"""From placed tensors to instructions, in an order that is right but overlaps nothing yet."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle

from bitmill_hw import isa
from bitmill_hw.compiler import limits
from bitmill_hw.compiler.instructions import Compute, Instruction, Rows, Transfer
from bitmill_hw.compiler.passes import Pass
from bitmill_hw.compiler.placement import Job, Placement, first_fit
from bitmill_hw.compiler.residency import Residency, Tenancy
from bitmill_hw.compiler.tensors import Tensor
from bitmill_hw.design import Design, ceil_div
from bitmill_hw.isa import Memory, Opcode, When

_BANDS = 4
"""A stage's first load and last store overlap nothing, so even a small one is cut in several."""

Buffer = tuple[Tensor, bool]
"""A band of an off-chip tensor, and whether it has just the rows that the stage is writing."""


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

    def _buffers(
        self, index: int, stage: list[Pass], rows: int, copies: int
    ) -> dict[Buffer, list[range]]:
        """Room for bands of `rows`. What moves on or off chip has `copies`, to move meanwhile."""
        sizes: dict[Buffer, int] = {}
        for step in stage:
            needed = min(step.source.height, len(step.source_rows(range(rows))))
            sizes |= {(x, step.row_wise): needed * x.row_words for x in step.reads}
            if step.writes:
                sizes[step.target, True] = rows * step.target.row_words
        placement = self._placement
        taken, buffers = placement.taken(index), {}
        for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
            storage = buffer[0].storage
            if storage not in placement.on_chip:
                count = copies if storage in placement.off_chip else 1
                for _ in range(count):
                    taken.append(first_fit(sizes[buffer], taken))
                buffers[buffer] = taken[-count:]
        return buffers

    def _bands(self, index: int, stage: list[Pass]) -> tuple[int, dict[Buffer, list[range]]]:
        """The tallest bands that fit."""
        design, height = self._design, stage[0].target.height
        self._room(stage[0], *self._placement.taken(index))
        weights = sum(map(stage[0].weight_words, range(stage[0].tiles)))
        # Weights that do not fit are loaded again for every band, so then fewer bands are better.
        fewest = 1 if weights > design.weight_words else min(_BANDS, height)
        heights = dict.fromkeys(ceil_div(height, bands) for bands in range(fewest, height + 1))
        for copies in 2, 1:
            for rows in heights:
                buffers = self._buffers(index, stage, rows, copies if rows < height else 1)
                spans = [span for spans in buffers.values() for span in spans]
                if not spans:
                    return height, buffers
                if max(span.stop for span in spans) <= design.activation_words:
                    return rows, buffers
        raise limits.short_of(
            design, Memory.ACTIVATIONS, stage[0].layer, max(span.stop for span in spans)
        )

    def _stage(self, index: int, stage: list[Pass]) -> Iterator[Instruction]:
        band_rows, buffers = self._bands(index, stage)
        height = stage[0].target.height
        for band, top in enumerate(range(0, height, band_rows)):
            rows = range(top, min(top + band_rows, height))
            spare = {buffer: spans[band % len(spans)].start for buffer, spans in buffers.items()}
            yield from self._band(stage, rows, spare)

    def _band(
        self, stage: list[Pass], rows: range, spare: dict[Buffer, int]
    ) -> Iterator[Instruction]:
        present: set[Buffer] = set()
        chunks = [chunk for step in stage for chunk in self._residency.chunks[step]]
        more = rows.stop < stage[0].target.height
        wanted = {table for _, tables in chunks for table in tables if more}

        def locate(buffer: Buffer, rows: range) -> Rows:
            tensor, size = buffer[0], buffer[0].row_words
            if buffer in spare:
                origin = spare[buffer] - rows.start * size
            else:
                origin = self._placement.on_chip[tensor.storage].start
            return Rows(origin, range(origin + rows.start * size, origin + rows.stop * size))

        def moves(opcode: Opcode, buffer: Buffer, rows: range) -> list[Transfer]:
            tensor = buffer[0]
            if not rows or tensor.storage not in self._placement.off_chip:
                return []
            size = tensor.beats // tensor.height
            beats = self.backing(tensor)[rows.start * size : rows.stop * size]
            return [Transfer(opcode, Memory.ACTIVATIONS, locate(buffer, rows).words, beats)]

        for step in stage:
            reach = step.source_rows(rows)
            needed = range(max(reach.start, 0), min(reach.stop, step.source.height))
            sources = [(tensor, step.row_wise) for tensor in step.reads]
            for buffer in sources:
                if buffer not in present:
                    present.add(buffer)
                    yield from moves(Opcode.LOAD, buffer, needed)
            present.add((step.target, True))
            target = locate((step.target, True), rows) if step.writes else None
            located = tuple(locate(buffer, needed) for buffer in sources)
            for tiles, tables in self._residency.chunks[step]:
                places = {}
                for table in tables:
                    places[table.memory], loads = self._tenancy.fetch(table, wanted)
                    yield from loads
                yield Compute(step, rows, tiles, located, target, places)
        for tensor in dict.fromkeys(step.target for step in stage if step.writes):
            yield from moves(Opcode.STORE, (tensor, True), rows)
