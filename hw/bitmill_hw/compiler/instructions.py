"""Instructions as the scheduler sees them, and their encoding."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from typing import Any

from amaranth.lib import data

from bitmill_hw import isa
from bitmill_hw.compiler.passes import Pass
from bitmill_hw.design import Design
from bitmill_hw.isa import Finish, Memory, Opcode, When

BACKING = "backing"

Places = dict[Any, tuple[int, int, "Places"]]
"""Each field's offset, width and inner fields."""
Region = tuple[Memory | Opcode | str, range]
"""Addresses in a memory, in the backing store, or the one slot that orders an engine's stream."""


@dataclass(frozen=True, eq=False)
class Transfer:
    opcode: Opcode
    memory: Memory
    words: range
    backing: range | None = None
    """The beats at the other end, unless that is a stream."""
    when: When = When.ALWAYS
    ends: bool = False

    @cached_property
    def reads(self) -> list[Region]:
        if self.opcode == Opcode.STORE:
            return [(self.memory, self.words)]
        return [(BACKING, self.backing)] if self.backing else []

    @cached_property
    def writes(self) -> list[Region]:
        stream: list[Region] = [] if self.backing else [(self.opcode, range(1))]
        if self.opcode == Opcode.LOAD:
            return [(self.memory, self.words), *stream]
        return [(BACKING, self.backing)] if self.backing else stream

    def fields(self) -> dict[str, Any]:
        fields = {"memory": self.memory, "address": self.words[0], "last_word": self.words[-1]}
        if self.backing:
            fields |= {"backed": 1, "beats": {"first": self.backing[0], "last": self.backing[-1]}}
        return fields | {"ends": self.ends}


@dataclass(frozen=True)
class Rows:
    """Some rows of a tensor, where they lie in the activation memory."""

    origin: int
    """The address that row 0 would have."""
    words: range
    wrap: int = 0
    """How far on a row above a strip lies, and how far back one below it."""


@dataclass(frozen=True, eq=False)
class Compute:
    """Some rows and tiles of a pass. The tiles are part of one word, or whole words."""

    step: Pass
    rows: range
    tiles: range
    sources: tuple[Rows, ...]
    target: Rows | None
    tables: Mapping[Memory, range]
    piece: int = 0
    opcode = Opcode.COMPUTE
    when = When.ALWAYS

    @cached_property
    def reads(self) -> list[Region]:
        return [*((Memory.ACTIVATIONS, rows.words) for rows in self.sources), *self.tables.items()]

    @cached_property
    def writes(self) -> list[Region]:
        return [(Memory.ACTIVATIONS, self.target.words)] if self.target else []

    @cached_property
    def counts(self) -> dict[str, int]:
        step, design = self.step, self.step.design
        steps, slices = step.arithmetic.step_count, min(len(self.tiles), design.array.slices)
        return {
            "word": len(step.source_words(self.tiles.start)),
            "kx": step.window.kernel[1] * len(step.reads),
            "ky": step.window.kernel[0],
            "read": 1 if step.source.packed else steps,
            "px": step.pooling.kernel[1],
            "py": step.pooling.kernel[0],
            "slice": slices,
            "group": len(self.tiles) // slices,
            "ox": step.target.width,
            "oy": len(self.rows),
            "term": step.terms(self.tiles.start),
            "step": steps,
            "pool": step.pooling.kernel[0] * step.pooling.kernel[1],
            "round": step.rounds,
            "column": design.drain,
        }

    @cached_property
    def planes(self) -> int:
        bits = self.step.design.code_bits
        return min(bits, self.step.planes - self.piece * bits)

    @cached_property
    def products(self) -> int:
        """The array's cycles for one tile."""
        return self.counts["term"] * self.counts["step"]

    @cached_property
    def pool_gap(self) -> int:
        """Idle cycles after a tile inside a pool window, so that the drain keeps up."""
        return max(0, self.step.design.drain * self.step.rounds - self.products)

    @cached_property
    def gap(self) -> int:
        """Idle cycles after a tile that is written, so that the writer keeps up too."""
        step = self.step
        period = step.design.drain * step.rounds + max(0, self.planes - step.rounds)
        return max(0, period - self.products)

    @property
    def lead(self) -> int:
        """Idle cycles at the start, while Δ is worked out."""
        step = self.step
        return step.ternarize.shift if step.ternarize and step.writes else 0

    def fields(self) -> dict[str, Any]:
        step, design = self.step, self.step.design
        fields: dict[str, Any] = {
            "counts": {loop: count - 1 for loop, count in self.counts.items() if loop != "column"},
            **self._source_walks(),
            **self._tile_walks(),
            "width": step.source.width,
            "height": step.source.height,
            "last_lanes": self._last_lanes(),
            "steps": self.tables[Memory.STEPS].start,
            "gap": self.gap,
            "pool_gap": self.pool_gap if self.counts["pool"] > 1 else 0,
            "skip_outside": any(step.pooling.padding) or step.finish == Finish.MEASURE,
            "finish": step.finish,
            "piece": self.piece,
            "last_plane": self.planes - 1,
            "first_slice": self.tiles.start % design.array.slices,
        }
        if design.split:
            fields |= self._strip_fields()
        if step.source.packed:
            assert design.packer is not None
            zero = -step.source.low if any(step.window.padding) else 0
            pixel = sum(
                zero << channel * design.packer.bits for channel in range(step.source.lanes)
            )
            fields |= {"packed": 1, "pad_pixel": pixel}
        if step.affine:
            op = step.affine
            offset = -step.target.low % (1 << design.code_bits)
            fields |= {"low": op.low, "high": op.high, "shift": op.shift, "code_offset": offset}
        if step.ternarize:
            fields |= {
                "clear_sum": step.finish == Finish.MEASURE
                and self.rows.start == self.tiles.start == 0,
                "delta_multiplier": step.ternarize.multiplier,
                "delta_shift": self.lead,
            }
        return fields

    def _strip_fields(self) -> dict[str, Any]:
        step, source, design = self.step, self.step.source, self.step.design
        wrap = self.sources[0].wrap << (design.pixel_shift if source.packed else 0)
        heights = (source.type.shape[1] - row * source.height for row in range(design.strips))
        return {
            "row_heights": {row: max(x, -step.extent) for row, x in enumerate(heights)},
            "wraps": {0: wrap, 1: -wrap},
            "first_row": self.rows.start // source.height if step.joins_strips else 0,
        }

    def _last_lanes(self) -> int:
        step, design = self.step, self.step.design
        if step.source.packed:
            assert design.packer is not None
            return ((step.taps - 1) % design.packer.taps + 1) * design.packer.channels
        if step.conv is None:
            return design.array.lanes
        before = step.source_words(self.tiles.start)[-1] * design.array.word_lanes
        return min(step.source.lanes - before, design.array.word_lanes)

    def _source_walks(self) -> dict[str, Any]:
        step, source = self.step, self.step.source
        window, pool = step.window, step.pooling
        y, x = (
            {
                f"k{axis}": window.dilation[i],
                f"p{axis}": window.stride[i],
                f"o{axis}": window.stride[i] * pool.stride[i],
            }
            for i, axis in enumerate("yx")
        )
        top = step.source_rows(self.rows).start
        left = -window.padding[1] - pool.padding[1] * window.stride[1]
        # A packed source is addressed in pixels.
        shift = step.design.pixel_shift if source.packed else 0
        down, across = source.row_words << shift, 1 if source.packed else source.position_words
        strides = {loop: n * down for loop, n in y.items()} | {
            loop: n * across for loop, n in x.items()
        }
        strides |= {"word": source.planes, "group": 0 if step.conv else source.planes}
        if step.addend:
            strides["kx"], x["kx"] = self.sources[1].origin - self.sources[0].origin, 0
        first_word = step.source_words(self.tiles.start).start * source.planes
        start = (self.sources[0].origin << shift) + top * down + left * across + first_word
        return (
            self._walk(isa.SOURCE, start, strides)
            | self._walk(isa.Y, top, y)
            | self._walk(isa.X, left, x)
        )

    def _tile_walks(self) -> dict[str, Any]:
        step, counts, slices = self.step, self.counts, self.step.design.array.slices
        first_word, first_slice = divmod(self.tiles.start, slices)
        weights, tile = self.tables[Memory.WEIGHTS].start, step.weight_words(self.tiles.start)
        if step.conv:
            strides = {"term": step.arithmetic.weights.bits, "slice": tile, "group": tile * slices}
        else:
            weights, strides = weights + first_slice, {"slice": 1}
        walks = self._walk(isa.WEIGHT, weights, strides)

        tile = counts["round"] * counts["column"]
        strides = {"round": 1, "column": counts["round"], "slice": tile, "group": tile * slices}
        walks |= self._walk(isa.PARAMETER, self.tables[Memory.PARAMETERS].start, strides)

        target = step.target
        start = self.target.words.start if self.target else 0
        start += first_word * target.planes + self.piece * step.design.code_bits
        return walks | self._walk(
            isa.TARGET, start, {"group": target.planes, isa.REPEAT: target.position_words}
        )

    def _walk(self, walk: isa.Walk, start: int, strides: Mapping[str, int]) -> dict[str, Any]:
        """A loop's jump is its stride, less what the loops inside it have added."""
        jumps, inside = {}, 0
        for loop in (*walk.loops, isa.REPEAT):
            count, stride = self.counts.get(loop, 2), strides.get(loop, 0)
            if count > 1:
                jumps[loop] = stride - inside
            inside += (count - 1) * stride
        _, _, fields = _places(self.step.design, self.opcode)[walk.name]
        mask = (1 << fields["start"][1]) - 1
        shared = [
            next((jumps[loop] for loop in loops.split() if loop in jumps), 0)
            for loops in walk.jumps
        ]
        return {
            walk.name: {
                "start": start & mask,
                "jumps": dict(enumerate(jump & mask for jump in shared)),
            }
        }


Instruction = Transfer | Compute


def conflict(a: Instruction, b: Instruction) -> bool:
    """Whether one writes something that the other touches."""
    for written, touched in (a.writes, b.reads), (a.writes, b.writes), (b.writes, a.reads):
        for space, ours in written:
            for other_space, theirs in touched:
                if space is other_space and ours.start < theirs.stop and theirs.start < ours.stop:
                    return True
    return False


@cache
def _places(design: Design, opcode: Opcode | None) -> Places:
    """Of an instruction's operands, or of the header. A layout works its widths out on each use."""

    def walk(layout: Any) -> Places:
        return {
            name: (
                field.offset,
                field.width,
                walk(field.shape) if isinstance(field.shape, data.Layout) else {},
            )
            for name, field in layout
        }

    return walk(isa.operands(design, opcode) if opcode else isa.HEADER)


def _pack(places: Places, fields: Mapping[Any, Any]) -> int:
    """Amaranth's own constants would be slow, and would truncate what does not fit."""
    bits = 0
    for name, value in fields.items():
        offset, width, inner = places[name]
        if inner:
            value = _pack(inner, value)
        elif isinstance(value, Enum):
            value = value.value
        assert value >> width in (0, -1), f"{name} = {value} does not fit its field"
        bits |= (int(value) & (1 << width) - 1) << offset
    return bits


def encode(
    design: Design, instruction: Instruction, wait: frozenset[Opcode] = frozenset()
) -> bytes:
    """An instruction's words. It starts only when the engines in `wait` are idle."""
    opcode = instruction.opcode
    mask = sum(1 << index for index, engine in enumerate(isa.ENGINES) if engine in wait)
    header = _pack(
        _places(design, None), {"opcode": opcode, "when": instruction.when, "wait": mask}
    )
    operands = _pack(_places(design, opcode), instruction.fields())
    size = isa.instruction_words(design, opcode) * design.bus_bits // 8
    return (operands << design.bus_bits | header).to_bytes(size, "little")


def end(design: Design) -> bytes:
    return _pack(_places(design, None), {"opcode": Opcode.END}).to_bytes(
        design.bus_bits // 8, "little"
    )
