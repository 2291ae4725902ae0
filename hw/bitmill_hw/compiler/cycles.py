"""The cycle model. It follows the sequencer, and takes each latency from the unit that has it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakKeyDictionary

from bitmill.model import Ternarize
from bitmill_hw import isa
from bitmill_hw.compiler import collisions
from bitmill_hw.compiler.instructions import Compute, Instruction, TensorTransfer, Transfer
from bitmill_hw.frame import Memory
from bitmill_hw.units import reader, storer
from bitmill_hw.units.backing import READ_LATENCY
from bitmill_hw.units.loader import LOAD_LATENCY
from bitmill_hw.units.sequencer import Engine, program_lag

MEMORY_LATENCY = 30
"""From a request to external memory to its first beat, or to its answer."""

_DECODE = 3
_HAND_OVER = 2
_START = 2
"""From an engine's start to its first step."""
_DONE = 2
"""From a transfer's last work to its engine being idle."""
_EXACT_TILES = 48


@lru_cache(maxsize=4096)
def _steps_beside_reads(tiles: int, products: int, drain: int, delay: int) -> int:
    """Return the cycles to step through tiles, if each slot takes the core's port after
    a `delay`.
    """
    now, free, taken, ends = 0, 0, set[int](), [0]
    exact = min(tiles, _EXACT_TILES * (1 + delay // (products + drain)))
    for _ in range(exact):
        for step in range(products):
            while now in taken or (step == products - 1 and now < free):
                now += 1
            now += 1
        free = now - 1 + drain
        taken.update(range(now - 1 + delay, free + delay))
        ends.append(now)
    # The collisions settle into a pattern, which the remaining tiles repeat.
    pace = (now - ends[exact // 2]) / (exact - exact // 2)
    return now + round(pace * (tiles - exact))


def _compute_cycles(machine: isa.Machine, instruction: Compute) -> tuple[int, int]:
    """Return the cycles in which it steps, and those after its last step."""
    task, design, finisher = instruction.task, machine.design, machine.finisher
    products, count, tiles = (
        task.products(instruction.piece),
        instruction.count,
        len(instruction.tiles),
    )
    full, last = (
        slots * task.finish.rounds
        for slots in (task.tile_slots, len(task.slots(instruction.tiles[-1:])))
    )
    stepping = (
        products + count * (tiles - 1) * max(products, full) + (count - 1) * max(products, last)
    )
    if task.shares_port and finisher.other_time is not None:
        delay = (
            machine.latency
            - finisher.code_time
            + finisher.other_time
            - reader.probe_latency(design)
            - finisher.notice
        )
        stepping = _steps_beside_reads(count * tiles, products, full, delay)
    tail = machine.latency + last - 1
    if instruction.settles and design.delta and isinstance(op := task.step.quantize, Ternarize):
        tail += finisher.value_time - finisher.code_time + design.delta.settling(design, op.shift)
    return stepping, tail


def _pace(machine: isa.Machine, transfer: Transfer) -> float:
    backing = machine.design.backing
    return backing.cycles_per_beat if backing and transfer.backing is not None else 0


def _transfer_cycles(machine: isa.Machine, transfer: Transfer) -> tuple[int, int]:
    """Return the cycles in which it moves chunks, and the rest."""
    design, backed = machine.design, transfer.backing is not None
    external = MEMORY_LATENCY if backed and design.has_axi_master else 0
    chunks = max(transfer.chunks, round(transfer.beats * _pace(machine, transfer)))
    if not transfer.outward:
        waits = external + 1 + READ_LATENCY if external else 0
        return chunks, _DONE + waits + LOAD_LATENCY * isinstance(transfer, TensorTransfer)
    trip = storer.store_latency(design, machine.notice(transfer.memory))
    if storer.is_paced(design, backed):
        return transfer.chunks * (trip + 1) + transfer.beats, _DONE + external
    return chunks, trip + _DONE + external


def duration(machine: isa.Machine, instruction: Instruction) -> tuple[int, int]:
    """Return the cycles of an instruction's steady work, and all of its cycles, if it ran alone."""
    if isinstance(instruction, Compute):
        work, rest = _compute_cycles(machine, instruction)
    else:
        assert isinstance(instruction, Transfer)
        work, rest = _transfer_cycles(machine, instruction)
    return work, _START + work + rest


@dataclass
class _Running:
    """An instruction under way, and the shares of time in which it needs what others need too."""

    until: float
    """The end of its steady work."""
    pace: collisions.Pace | None = None
    writes: float = 0
    reads: tuple[Memory, float] | None = None
    others: float = 0
    """The finisher's reads of the value memory."""
    backing: float = 0


def _demands(instruction: Instruction, channels: int, work: int, until: int) -> _Running:
    if isinstance(instruction, Compute):
        task, count = instruction.task, instruction.count
        slots = count * len(task.slots(instruction.tiles)) * task.finish.rounds / work
        writes = (
            slots
            / task.finish.pool
            / (1 if task.finish.halves else task.finish.rounds)
            * bool(task.step.writes)
        )
        reads = (
            task.step.memory,
            count * len(instruction.tiles) * task.products(instruction.piece) / work,
        )
        others = min(1, slots) * bool(task.step.other)
        return _Running(until, task.pace, min(1, writes), reads, others)
    if not isinstance(instruction, TensorTransfer):
        return _Running(until)
    if instruction.outward:
        return _Running(until, reads=(instruction.memory, instruction.chunks / work))
    slots = -(-instruction.packed.held.tensor.type.channels // channels)
    return _Running(until, writes=slots / instruction.packed.chunks)


def _speeds(first: _Running, second: _Running) -> tuple[float, float]:
    """Return how fast two instructions go side by side. `first` is the one that yields."""
    if first.backing and second.backing:
        speed = min(1, 1 / (first.backing + second.backing))
        return speed, speed
    if first.pace and second.pace:
        speed, other = collisions.speeds(first.pace, second.pace)
        if first.reads and first.reads[0] == Memory.VALUES:
            speed = min(speed, (1 - second.others) / max(first.reads[1], 1e-9))
        return speed, other
    if first.pace and second.reads:
        memory, share = second.reads
        storing = min(1, (1 - first.others) / share) if memory == Memory.VALUES else 1
        if first.reads and first.reads[0] == memory:
            if first.others:
                speed = max(0, 1 - share) / (first.reads[1] + first.others)
                return min(1, speed), 1
            return min(1, (1 - share) / first.reads[1]), 1
        return 1, storing
    if first.pace and second.writes:
        return 1, min(1, (1 - first.writes) / second.writes)
    return 1, 1


def _cost(machine: isa.Machine, instruction: Instruction) -> tuple[int, _Running]:
    """Return an instruction's cycles and its demands, if it ran alone from cycle 0."""
    work, total = duration(machine, instruction)
    alone = _demands(instruction, machine.design.channels, work, _START + work)
    if isinstance(instruction, TensorTransfer) and instruction.outward:
        # A store goes on claiming its memory until its last read has happened.
        alone.until += machine.notice(instruction.memory) + 1
    if isinstance(instruction, Transfer):
        alone.backing = instruction.beats * _pace(machine, instruction) / work
    return total, alone


_COSTS: WeakKeyDictionary[Instruction, tuple[int, _Running]] = WeakKeyDictionary()
"""An instruction is made for one machine, and is played in many orders."""


class Clock:
    """Follows the sequencer through a program. `now` is when it turns to the next instruction."""

    def __init__(self, machine: isa.Machine, paged: bool) -> None:
        self._machine, self._lag = machine, program_lag(machine.design)
        self._page = machine.design.depth(Memory.PROGRAM) if paged else 0
        self.now = 0
        self.idle_at = dict.fromkeys(machine.instructions, 0)
        self._running: dict[Engine, _Running] = {}
        self.rewind()

    def rewind(self) -> None:
        """Jump to the program's start, which loses the page of it that was on chip."""
        self._page_used = self._page

    def earliest(self, engine: Engine, wait: Iterable[Engine]) -> int:
        """Return when an instruction's wait would end."""
        return max(
            self.now + _DECODE + self._lag,
            self.idle_at[engine],
            *map(self.idle_at.__getitem__, wait),
        )

    def issue(
        self, instruction: Instruction, wait: Iterable[Engine], skipped: bool = False
    ) -> None:
        engine, beats = instruction.engine, self._machine.instruction_beats
        if self._page:
            self._turn_page()
            self._page_used += beats[engine]
        self.now = self.earliest(engine, wait) + beats[engine] - 1 + _HAND_OVER + self._lag
        if skipped:
            return
        if instruction not in _COSTS:
            _COSTS[instruction] = _cost(self._machine, instruction)
        total, alone = _COSTS[instruction]
        self.idle_at[engine] = self.now + total
        self._running[engine] = _Running(**vars(alone))
        self._running[engine].until += self.now
        for other, running in self._running.items():
            if other != engine and running.until > self.now:
                self._share(*sorted((engine, other), key=_ORDER.index))

    def _share(self, first: Engine, second: Engine) -> None:
        """Stretch two instructions, for as long as both are at work."""
        pair = self._running[first], self._running[second]
        speeds = _speeds(*pair)
        together = min(
            (x.until - self.now) / max(speed, 1e-9) for x, speed in zip(pair, speeds, strict=True)
        )
        for engine, running, speed in zip((first, second), pair, speeds, strict=True):
            lost = round(together * (1 - speed))
            running.until += lost
            self.idle_at[engine] += lost

    @property
    def end(self) -> int:
        return max(self.now + 1, *self.idle_at.values())

    def _turn_page(self) -> None:
        if self._page_used > self._page - max(self._machine.instruction_beats.values()):
            page = Transfer(
                layer="",
                engine=Engine.TRANSFER,
                memory=Memory.PROGRAM,
                address=0,
                beats=self._page,
                backing=0,
            )
            start = max(self.now + 1, self.idle_at[Engine.TRANSFER]) + 1
            self.now = start + duration(self._machine, page)[1] + 1
            self._page_used = 0


_ORDER = [Engine.COMPUTE, Engine.BYTES, Engine.TRANSFER, Engine.STORE]
