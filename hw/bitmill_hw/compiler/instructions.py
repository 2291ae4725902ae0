"""Instructions: what each touches, and its fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from bitmill_hw import isa
from bitmill_hw.compiler.packing import Encoder
from bitmill_hw.compiler.plans import Buffer
from bitmill_hw.compiler.steps import Held
from bitmill_hw.compiler.tasks import Piece, Task
from bitmill_hw.compiler.tensors import Banked, Packed, place
from bitmill_hw.design import Design
from bitmill_hw.frame import Memory
from bitmill_hw.units.sequencer import HEADER, Engine, When

Span = tuple[Memory, int, int]
"""Some words of a memory."""


@dataclass(eq=False, kw_only=True)
class Instruction:
    layer: str
    engine: Engine
    when: When = When.ALWAYS
    reads: list[Span] = field(default_factory=list)
    writes: list[Span] = field(default_factory=list)

    def fields(self, design: Design) -> dict[str, Any]:
        raise NotImplementedError


def conflict(ours: Instruction, theirs: Instruction) -> bool:
    """Return whether one writes what the other touches."""
    pairs = (ours.writes, theirs.reads + theirs.writes), (ours.reads, theirs.writes)
    return any(
        a[0] == b[0] and a[1] < b[2] and b[1] < a[2] for xs, ys in pairs for a in xs for b in ys
    )


@dataclass(eq=False, kw_only=True)
class Compute(Instruction):
    """Some tiles of some rows of a piece. `numbers` counts those rows within the piece's run."""

    task: Task
    piece: Piece
    numbers: range
    tiles: range
    buffers: Mapping[Held, Buffer]
    tables: dict[Memory, range]
    """The words of each table memory that it may read."""
    clears: bool = False
    settles: bool = False
    """Whether it is the first, and the last, of those that measure a tensor for its Δ."""

    def __post_init__(self) -> None:
        step, run = self.task.step, self.piece.rows
        first, last = (
            run.first + run.step * number for number in (self.numbers[0], self.numbers[-1])
        )
        self.rows = range(first, last + 1)
        source, *other = step.reads
        starts = [
            run.origin + run.stride * number for number in (self.numbers[0], self.numbers[-1])
        ]
        depth = (
            run.pool[-1] + run.taps[-1] + (0 if step.picks is None else int(step.picks[:, 1].max()))
        )
        self.reads = self.buffers[source].spans(
            range(max(0, starts[0]), min(step.source.height, starts[1] + depth + 1))
        )
        for held in other:
            self.reads += self.buffers[held].spans(range(1) if step.broadcasts else self.rows)
        self.reads += [(x, words.start, words.stop) for x, words in self.tables.items()]
        self.writes = [span for held in step.writes for span in self.buffers[held].spans(self.rows)]

    @property
    def count(self) -> int:
        """How many times each tile is summed."""
        return len(self.numbers) * self.piece.sweep.count * self.task.finish.pool

    def _walk(self, start: int, across: int, down: int, onward: int) -> dict[str, int]:
        """Return the jumps of an address that has these strides."""
        line, image = across * (self.piece.sweep.count - 1), down * (len(self.numbers) - 1)
        return {"start": start, "x": across, "y": down - line, "tile": onward - image - line}

    def _target(self, held: Held, design: Design, first_slot: int) -> dict[str, int]:
        """Return the walk of a tensor that has the result's shape, in slots."""
        layout, (rows, sweep), task = Banked(design, held), self.piece, self.task
        pixel, halves = layout.pixel * layout.slots_a_word, held.tensor.halves
        start = (
            self.buffers[held].address(self.rows.start) * layout.slots_a_word
            + sweep.result_position * pixel
        )
        down = rows.step * layout.line * layout.slots_a_word
        return self._walk(
            start + first_slot * halves, sweep.run.step * pixel, down, task.tile_slots * halves
        )

    def fields(self, design: Design) -> dict[str, Any]:
        task, step, slots = self.task, self.task.step, self.task.slots(self.tiles)
        addresses = {memory: words.start for memory, words in self.tables.items()}
        last_slots = len(task.slots(self.tiles[-1:]))
        channels = min(design.channels, step.channels - slots[-1] * design.channels)
        finish = task.finish.fields() | {
            "core": design.cores.index(getattr(design, task.kernel.unit)),
            "drain": {
                "slots": task.tile_slots - 1,
                "last_slots": last_slots - 1,
                "rounds": task.finish.rounds - 1,
            },
            "last_channels": (1 << channels) - 1,
            "clear": self.clears,
            "settle": self.settles,
            **{memory.key: address for memory, address in addresses.items()},
        }
        for held in step.writes:
            name = "values" if held.memory == Memory.VALUES else "codes"
            finish[name] = self._target(held, design, step.result_slot + slots.start)
        for held in step.reads[1:]:
            start = self.buffers[held].start + slots.start
            finish["other"] = (
                self._walk(start, 0, 0, 1)
                if step.broadcasts
                else self._target(held, design, slots.start)
            )
        return {"walk": self._nest(design, addresses), "finish": finish, "combine": step.combine}

    def _nest(self, design: Design, addresses: dict[Memory, int]) -> dict[str, Any]:
        task, (rows, sweep) = self.task, self.piece
        kernel, step, held = task.kernel, task.step, task.step.reads[0]
        source, buffer, layout = step.source, self.buffers[held], Banked(design, held)
        top, stride = rows.stride * self.numbers.start, sweep.run.stride
        lap = max(0, rows.origin + top) // buffer.lines * buffer.lines
        onward = int(held.memory == Memory.VALUES and not kernel.own_taps)
        start = buffer.start + (top - lap) * layout.line + sweep.source_position * layout.pixel
        start += step.source_slot + onward * self.tiles.start
        never = [(1 << design.extent_bits) - 1] * 32
        (y_edges, _), (x_edges, x_classes) = task.finish.classes or (([], []), ([], []))
        return {
            "counts": {
                "term": kernel.terms(rows, sweep.run) - 1,
                "activation_plane": kernel.planes[0] - 1,
                "weight_plane": kernel.planes[1] - 1,
                "pool": task.finish.pool - 1,
                "x": sweep.count - 1,
                "y": len(self.numbers) - 1,
                "tile": len(self.tiles) - 1,
            },
            "corrections": kernel.corrections,
            "source": {
                "height": source.height,
                "width": source.width,
                "span": source.span,
                "block": source.span * layout.pixel,
                "wrap": min(lap + buffer.lines, source.height),
                "ring": buffer.lines * layout.line,
                "pad": kernel.pad_code,
            },
            "address": self._walk(start, stride * layout.pixel, rows.stride * layout.line, onward),
            "x_starts": sweep.starts,
            "x_step": stride,
            "x_leap": stride + (design.rows - 1) * source.span,
            "last_phase": stride * (sweep.phases - 1),
            "x_first": sweep.wanted.start,
            "x_stop": sweep.wanted.stop,
            "y_start": top,
            "y_step": rows.stride,
            "x_edges": x_edges + never,
            "y_edges": y_edges + never,
            "x_classes": len(x_classes),
            "taps": addresses[task.taps],
            "own_taps": kernel.own_taps,
            "weights": addresses.get(task.weights, 0),
        }


@dataclass(eq=False, kw_only=True)
class Transfer(Instruction):
    """Moves `beats` between a memory and a stream or, given a `backing` address, that store."""

    memory: Memory
    address: int
    beats: int
    outward: bool = False
    backing: int | None = None

    def __post_init__(self) -> None:
        if self.backing is not None:
            writes = self.outward or self.memory == Memory.BACKING
            (self.writes if writes else self.reads).append(
                (Memory.BACKING, self.backing, self.backing + self.beats)
            )

    @property
    def chunks(self) -> int:
        return self.beats

    def fields(self, design: Design) -> dict[str, Any]:
        counts = {
            "part": isa.machine(design).word_beats.get(self.memory, 1) - 1,
            "chunk": self.beats - 1,
        }
        fields = {
            "outward": self.outward,
            "memory": self.memory,
            "address": self.address,
            "counts": counts,
        }
        if self.backing is None:
            return fields
        return fields | {
            "backed": 1,
            "beats": {"first": self.backing, "last": self.backing + self.beats - 1},
        }


@dataclass(eq=False, kw_only=True)
class TensorTransfer(Transfer):
    """Moves some rows of a tensor, which lie one after another in their buffer."""

    packed: Packed
    rows: range
    ends: bool = False
    """Whether it carries the last beat of a run."""

    @cached_property
    def chunks(self) -> int:
        return self.packed.chunks * self.packed.held.tensor.width * len(self.rows)

    def fields(self, design: Design) -> dict[str, Any]:
        packed, layout = self.packed, Banked(design, self.packed.held)
        tensor, kind, word = packed.held.tensor, packed.format, layout.slots_a_word
        pixel, last_slot = layout.pixel * word, layout.slots - tensor.halves
        formats = design.transfers.stores if self.outward else design.transfers.loads
        return super().fields(design) | {
            "format": formats.index(kind),
            "address": self.address * word,
            "counts": {
                "part": -(-design.channels // kind.count) * tensor.halves - 1,
                "chunk": packed.chunks - 1,
                "phase": tensor.span - 1,
                "x": tensor.width - 1,
                "y": len(self.rows) - 1,
            },
            "jumps": {
                "pixel": pixel - last_slot,
                "bank": -last_slot - (tensor.span - 1) * pixel,
                "line": layout.line * word
                - last_slot
                - place(tensor.width - 1, tensor.span, design.rows)[1] * pixel,
            },
            "flush": packed.flush,
            "ends": self.ends,
        }


@lru_cache(maxsize=16)
def _encoders(machine: isa.Machine) -> dict[Engine, Encoder]:
    return {engine: Encoder(layout) for engine, layout in machine.instructions.items()}


_HEADER = Encoder(HEADER)


def encode(
    machine: isa.Machine, instruction: Instruction, wait: frozenset[Engine], when: When
) -> bytes:
    engine, size = instruction.engine, machine.design.bus_bits // 8
    header = _HEADER({"engine": engine, "when": when, "wait": sum(1 << x.value - 1 for x in wait)})
    operands = _encoders(machine)[engine](instruction.fields(machine.design))
    return (header | operands << 8 * size).to_bytes(
        size * machine.instruction_beats[engine], "little"
    )
