"""The cycle model: when each instruction starts and ends, given a host that never stalls."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from bitmill_hw import isa, timing
from bitmill_hw.compiler.instructions import Compute, Instruction, Transfer
from bitmill_hw.compiler.passes import Pass
from bitmill_hw.design import Design
from bitmill_hw.isa import Memory, Opcode

MEMORY_LATENCY = 30
"""Assumed of external memory, from a request to its first beat or its response."""

_DECODE = 3
_HAND_OVER = 2
_REPORT = 4


def _period(instruction: Compute, gap: int) -> int:
    """From one tile to the next."""
    if instruction.step.source.packed:
        return max(instruction.step.taps, instruction.products + max(gap, 1))
    return instruction.products + gap


def tile_cycles(instruction: Compute) -> float:
    """The mean over a pool window."""
    tiles = instruction.counts["pool"]
    inner, last = (_period(instruction, gap) for gap in (instruction.pool_gap, instruction.gap))
    return ((tiles - 1) * inner + last) / tiles


def _written_tiles(instruction: Compute) -> int:
    return instruction.counts["oy"] * instruction.counts["ox"] * len(instruction.tiles)


def compute_cycles(instruction: Compute) -> int:
    step, tiles = instruction.step, _written_tiles(instruction) * instruction.counts["pool"]
    issuing = round(tiles * tile_cycles(instruction)) - _period(instruction, instruction.gap)
    issuing += instruction.products + (step.taps if step.source.packed else instruction.lead)
    return issuing + _draining(instruction)


def _draining(instruction: Compute) -> int:
    """From the last step of the loops to the last write."""
    step, design = instruction.step, instruction.step.design
    draining = design.drain * step.rounds + timing.drained(design) + timing.finished(design)
    writing = instruction.planes + timing.written(design)
    return timing.fetch(design) + timing.sum_ready(design) + draining + writing


def pass_cycles(step: Pass) -> int:
    """If it ran in one band, with all its tables on chip."""
    rows, runs = range(step.target.height), step.tile_runs(step.tiles)
    return step.pieces * sum(compute_cycles(Compute(step, rows, run, (), None, {})) for run in runs)


def transfer_cycles(design: Design, transfer: Transfer) -> int:
    beats = isa.word_beats(design, transfer.memory)
    cycles = len(transfer.words) * beats + _REPORT
    if transfer.opcode == Opcode.STORE:
        waits = 1 if timing.store_slots(design) > 1 else len(transfer.words)
        cycles += waits * timing.store_round_trip(design) + 1
    elif transfer.memory == Memory.ACTIVATIONS:
        cycles += 1 + design.has_axi_master
    if transfer.backing:
        cycles += MEMORY_LATENCY + 2 if design.has_axi_master else transfer.opcode == Opcode.LOAD
    return cycles


_durations: WeakKeyDictionary[Instruction, int] = WeakKeyDictionary()


def duration(design: Design, instruction: Instruction) -> int:
    """If it ran alone. Scheduling asks many times over."""
    if instruction not in _durations:
        _durations[instruction] = (
            compute_cycles(instruction)
            if isinstance(instruction, Compute)
            else transfer_cycles(design, instruction)
        )
    return _durations[instruction]


class Clock:
    """Follows the sequencer through a program. `now` is when it turns to the next instruction."""

    def __init__(self, design: Design) -> None:
        self._design = design
        self._words = {opcode: isa.instruction_words(design, opcode) for opcode in isa.ENGINES}
        self._lag = timing.program_lag(design)
        self.now = 0
        self.idle_at = dict.fromkeys(isa.ENGINES, 0)
        self._running: dict[Opcode, Instruction] = {}
        self._started = dict.fromkeys(isa.ENGINES, 0)
        self.rewind()

    def rewind(self) -> None:
        """A jump to the program's start loses the page of it that was on chip."""
        self._page_used = self._design.program_words

    def earliest(self, opcode: Opcode, wait: Iterable[Opcode]) -> int:
        """When an instruction's wait would end."""
        return max(
            self.now + _DECODE + self._lag, *(self.idle_at[engine] for engine in (opcode, *wait))
        )

    def issue(
        self, instruction: Instruction, wait: Iterable[Opcode], skipped: bool = False
    ) -> None:
        design, opcode = self._design, instruction.opcode
        words = self._words[opcode]
        if design.backing:
            self._turn_page()
            self._page_used += words
        self.now = self.earliest(opcode, wait) + words - 1 + _HAND_OVER + self._lag
        if skipped:
            return
        self.idle_at[opcode] = self.now + duration(design, instruction)
        self._running[opcode], self._started[opcode] = instruction, self.now
        compute, load, store = map(self._running.get, isa.ENGINES)
        if isinstance(compute, Compute) and self.idle_at[Opcode.COMPUTE] > self.now:
            if isinstance(store, Transfer) and opcode != Opcode.LOAD:
                self._share_read_port(compute, store)
            if isinstance(load, Transfer) and opcode != Opcode.STORE:
                self._share_write_port(compute, load)

    @property
    def end(self) -> int:
        return max(self.now + 1, *self.idle_at.values())

    def _turn_page(self) -> None:
        design = self._design
        if self._page_used > design.program_words - self._words[Opcode.COMPUTE]:
            words = range(design.program_words)
            page = Transfer(Opcode.LOAD, Memory.PROGRAM, words, words)
            start = max(self.now + 1, self.idle_at[Opcode.LOAD]) + 1
            self.now = start + transfer_cycles(design, page) + 1
            self._page_used = 0

    def _share_read_port(self, compute: Compute, store: Transfer) -> None:
        """Each word that STORE reads holds the array's reads up for a cycle."""
        design, words = self._design, len(store.words)
        waits = 0 if timing.store_slots(design) > 1 else timing.store_round_trip(design)
        pace = isa.word_beats(design, store.memory) + waits
        free, period = 1 - 1 / pace, tile_cycles(compute)
        if compute.step.source.packed:
            speed = min(1, free * period / compute.step.taps)
        else:
            speed = free * period / (compute.products + free * (period - compute.products))
        last_read = self.idle_at[Opcode.STORE] - duration(design, store) + words * pace
        self._slow(Opcode.COMPUTE, speed, self.now, last_read, _draining(compute))

    def _share_write_port(self, compute: Compute, load: Transfer) -> None:
        """LOAD writes only in the cycles that the array's results leave free."""
        if load.memory == Memory.ACTIVATIONS and compute.target:
            tiles, end = _written_tiles(compute), self.idle_at[Opcode.COMPUTE]
            # A STORE that holds the array up also spreads its writes out.
            held_up = end - self._started[Opcode.COMPUTE] - duration(self._design, compute)
            period = tile_cycles(compute) * compute.counts["pool"] + held_up / tiles
            speed = (1 - compute.planes / period) * isa.word_beats(self._design, load.memory)
            self._slow(Opcode.LOAD, min(1, speed), max(self.now, end - round(tiles * period)), end)

    def _slow(self, engine: Opcode, speed: float, since: int, until: int, tail: int = 0) -> None:
        """An engine works at a share of its speed for a time. Its last `tail` cycles are spared."""
        work, time = self.idle_at[engine] - tail - since, until - since
        if work > 0 and time > 0:
            slowed = time if work >= time * speed else work / speed
            self.idle_at[engine] += round(slowed * (1 - speed))
