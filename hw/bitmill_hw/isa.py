"""How a design's units fit together: its engines, memories, instructions and timing.

The gateware is built to this, and the compiler and the cycle model read it.
"""

from functools import cached_property, lru_cache
from typing import Any

from amaranth.lib import data

from bitmill_hw.design import Design
from bitmill_hw.fabric import Ram, index_bits
from bitmill_hw.frame import Memory
from bitmill_hw.units import reader
from bitmill_hw.units.core import Core, Storage
from bitmill_hw.units.finisher import Finisher
from bitmill_hw.units.memory import table_part_bits
from bitmill_hw.units.sequencer import Engine
from bitmill_hw.units.slots import Places
from bitmill_hw.units.transfer import Extents, transfer_layout
from bitmill_hw.units.vector import value_storage
from bitmill_hw.units.walker import Nest

TAG_LAG = 3
"""From a tile's last window to its first slot's tag."""


class Machine:
    """What follows from a design's parameters."""

    def __init__(self, design: Design) -> None:
        self.design = design
        byte = design.byte_core
        apart = (byte,) if byte and byte.concurrent else ()
        cores = {
            Engine.COMPUTE: tuple(x for x in design.cores if x not in apart),
            Engine.BYTES: apart,
        }
        self.cores: dict[Engine, tuple[Core, ...]] = {x: y for x, y in cores.items() if y}
        """Those that each engine drives."""
        self.storages: dict[Memory, Storage] = {
            x.memory: x for x in (core.storage(design) for core in design.cores)
        }
        self.storages.setdefault(Memory.VALUES, value_storage(design))
        self.summing = max(map(self._summing, design.cores))
        """From a tile's last window to its sums. Every core is padded to the slowest."""

    def _summing(self, core: Core) -> int:
        design = self.design
        return (
            reader.read_latency(design, core.storage(design))
            + core.ready(design)
            + core.drained(design)
        )

    def padding(self, core: Core) -> int:
        return self.summing - self._summing(core)

    def engine(self, core: Core) -> Engine:
        return next(engine for engine, cores in self.cores.items() if core in cores)

    @property
    def store_engine(self) -> Engine:
        return Engine.STORE if self.design.has_axi_master else Engine.TRANSFER

    @cached_property
    def nests(self) -> dict[Engine, Nest]:
        design, nests = self.design, {}
        places = Places(design.rows, design.borders.classes if design.borders else 1)
        for engine, cores in self.cores.items():
            storages = [core.storage(design) for core in cores]
            picks = design.vector_core in cores and design.vector_core.picks
            weighted = [core.weights for core in cores if core.tables(design)]
            activations, weights = zip(*(core.steps(design) for core in cores), strict=True)
            nests[engine] = Nest(
                design,
                places,
                Memory.TAPS if engine == Engine.COMPUTE else Memory.BYTE_TAPS,
                groups=max(x.groups for x in storages),
                address_bits=max(design.address_bits(x.memory) for x in storages),
                weight_bits=max(map(design.address_bits, weighted), default=0),
                parts=max(design.channels * picks, *(x.slots for x in storages)),
                steps=(max(activations), max(weights)),
                pool_bits=design.thresholds.pool_bits if design.thresholds else 0,
                pads=design.byte_core in cores,
            )
        return nests

    def notice(self, memory: Memory) -> int:
        """Return the cycles from a step of a core's nest to its read of a tensor memory."""
        design = self.design
        for core in design.cores:
            if core.storage(design).memory == memory:
                return (
                    self.nests[self.engine(core)].latency
                    + reader.address_latency(design)
                    + self.padding(core)
                )
        return 0

    @cached_property
    def finisher(self) -> Finisher:
        design = self.design
        return Finisher(
            design, design.cores, self.storages, len(self.cores), self.summing - TAG_LAG,
            self.notice(Memory.VALUES), design.borders, design.scaler, design.affine,
            design.shortcut, design.lookups, design.thresholds, design.delta, design.writer,
        )  # fmt: skip

    @cached_property
    def latency(self) -> int:
        """The cycles from the last step of a tile to its first slot being written."""
        return self.nests[Engine.COMPUTE].latency + TAG_LAG + self.finisher.code_time

    @cached_property
    def tables(self) -> dict[Memory, list[int]]:
        """The widths of the sections of each table memory's word."""
        design = self.design
        tables = {nest.taps: nest.sections for nest in self.nests.values()}
        for core in design.cores:
            tables |= core.tables(design)
        return tables | self.finisher.tables | {Memory.PROGRAM: [design.bus_bits]}

    @cached_property
    def word_beats(self) -> dict[Memory, int]:
        """The bus words that carry one word of each table memory."""
        return {x: sum(map(self.design.beats, y)) for x, y in self.tables.items()} | {
            Memory.BACKING: 1
        }

    @cached_property
    def rams(self) -> dict[Memory, list[Ram]]:
        """The RAMs that make up each memory."""
        design = self.design
        rams = {memory: reader.rams(design, x) for memory, x in self.storages.items()}
        copies = {
            x: unit.copies(design) for unit in design.units.values() for x in unit.tables(design)
        }
        for memory, sections in self.tables.items():
            depth, in_luts = design.depth(memory), memory.key in design.in_luts
            rams[memory] = [
                Ram(depth, bits, table_part_bits(design, bits), in_luts) for bits in sections
            ] * copies.get(memory, 1)
        return rams

    @cached_property
    def instructions(self) -> dict[Engine, data.StructLayout]:
        """What follows the header of each engine's instructions."""
        design, layouts = self.design, {}
        for engine, nest in self.nests.items():
            fields: dict[str, Any] = {
                "walk": data.StructLayout(nest.fields()),
                "finish": self.finisher.order,
            }
            for core in self.cores[engine]:
                fields |= core.fields(design)
            layouts[engine] = data.StructLayout(fields)
        tensors = [reader.slot_address_bits(design, x) for x in self.storages.values()]
        beats = {memory: self.word_beats[memory] for memory in self.tables}
        extents = Extents(
            address=max(*tensors, *map(design.address_bits, self.tables)),
            chunks=max(
                max(tensors) + index_bits(design.channels),
                *(index_bits(design.depth(memory) * count) for memory, count in beats.items()),
            ),
            parts=index_bits(max(2 * design.channels, *beats.values())),
            pixel=max(2, *(x.slots.bit_length() for x in self.storages.values())),
        )
        transfer = transfer_layout(design, design.transfers, extents)
        return layouts | {Engine.TRANSFER: transfer, self.store_engine: transfer}

    @cached_property
    def instruction_beats(self) -> dict[Engine, int]:
        """The beats that one instruction takes, with its header."""
        return {x: 1 + self.design.beats(layout.size) for x, layout in self.instructions.items()}


@lru_cache(maxsize=64)
def machine(design: Design) -> Machine:
    return Machine(design)


def operands(design: Design, engine: Engine) -> data.StructLayout:
    """Return the fields of an engine's instructions, in the order in which they are packed."""
    return machine(design).instructions[engine]
