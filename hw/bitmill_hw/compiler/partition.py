"""Cutting a job into stages, so that its tensors fit on chip and few of them have to leave it."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bitmill_hw.compiler import limits
from bitmill_hw.compiler.stages import Stage, Stager, Words
from bitmill_hw.compiler.steps import Held, Step
from bitmill_hw.compiler.tables import Allocation
from bitmill_hw.units.sequencer import Engine

Tensors = frozenset[Held]

LARGE = 0.2
"""Of a memory: a tensor that takes more may be worth a ring, or a trip to the backing store."""
_MOST_STEPS = 12
"""In one stage, unless they write the same tensor."""
_ROUTES = 2


class Route(NamedTuple):
    """Stages from the start up to some cut, and their rough cycles."""

    cycles: float
    stages: tuple[Stage, ...]


class HandOver(NamedTuple):
    """How the work that goes a batch ahead bears on the rest."""

    cut: int
    off_chip: Tensors
    lasting: Tensors
    """What it leaves in the backing store, and what it leaves on chip."""
    least_bands: int
    """For the stages that read what is on chip, so that they free it a little at a time."""
    turn: float
    """How long a step may have to wait for the byte array."""


def spills(stager: Stager, tensors: Sequence[Held], room: Words, least: float) -> list[Tensors]:
    """Return the sets of tensors worth sending to the backing store: the largest go first, down to
    those that take the share `least` of their memory.
    """
    shares = {x: stager.size[x] / max(1, room.get(x.memory, 0)) for x in tensors}
    bounds = (1, 0.5, LARGE, least) if stager.design.backing else (math.inf,)
    return list(dict.fromkeys(frozenset(x for x in tensors if shares[x] > y) for y in bounds))


class Partition:
    """A shortest path through the cuts. At each, it keeps a few choices of what is off chip."""

    def __init__(self, stager: Stager, allocation: Allocation, room: Words, head: HandOver) -> None:
        self._stager, self._allocation, self._room, self._head = stager, allocation, room, head
        joined = {cut for y in stager.writers.values() for cut in range(y[0] + 1, y[-1] + 1)}
        self._cuts = [x for x in range(head.cut, len(stager.work) + 1) if x not in joined]
        self._readers = {x for held in head.lasting for x in stager.readers.get(held, ())}

    def quickest(self) -> Route:
        """Small tensors leave the chip only if nothing fits otherwise."""
        for least in LARGE, 0:
            routes = self._routes(least)
            if last := routes.get(self._cuts[-1]):
                return min(last.values(), key=lambda route: route.cycles)
        raise self._refusal(max(routes), routes[max(routes)])

    def _routes(self, least: float) -> dict[int, dict[Tensors, Route]]:
        stager, head = self._stager, self._head
        routes = {head.cut: {head.off_chip: Route(0, ())}}
        for place, start in enumerate(self._cuts[:-1]):
            for away, route in self._promising(routes.get(start, {})):
                for stop in self._stops(place, away, routes):
                    steps, alive = range(start, stop), stager.alive[stop]
                    made = [x for x in alive if stager.life[x].start >= start]
                    for spilled in spills(stager, made, self._room, least):
                        cycles, stage = self._quickest_stage(steps, away | spilled)
                        if stage is None:
                            continue
                        ends, left = routes.setdefault(stop, {}), spilled | away.intersection(alive)
                        if left not in ends or route.cycles + cycles < ends[left].cycles:
                            ends[left] = Route(route.cycles + cycles, (*route.stages, stage))
        return routes

    def _promising(self, routes: dict[Tensors, Route]) -> list[tuple[Tensors, Route]]:
        """Return the quickest, and the one that leaves most room."""
        ranked = sorted(routes.items(), key=lambda pair: pair[1].cycles)
        freed = [sum(map(self._stager.size.__getitem__, away)) for away, _ in ranked]
        return [x for k, x in enumerate(ranked) if k < _ROUTES or k == freed.index(max(freed))]

    def _stops(
        self, place: int, away: Tensors, reached: dict[int, dict[Tensors, Route]]
    ) -> Iterator[int]:
        """Yield where a stage might end.

        It runs on only past large tensors, while its rings fit.
        """
        stager, head, start = self._stager, self._head, self._cuts[place]
        for stop in self._cuts[place + 1 :]:
            steps = range(start, stop)
            counts = stager.counts(steps)
            # A step is cut no finer than the steps that share its bands.
            bands = min(counts[-1], *(x.result.height for x in stager.work[start:stop]))
            coarse = start in self._readers and bands < head.least_bands
            if coarse and any(start < x < stop for x in reached):
                return
            yield stop
            crossing = [x for x in stager.alive[stop] if x not in head.lasting]
            if len(steps) >= _MOST_STEPS or not any(
                x in away or stager.size[x] > LARGE * self._room.get(x.memory, 0) for x in crossing
            ):
                return
            made = (x for x in crossing if stager.life[x].start >= start)
            if not stager.stage(steps, counts[-1], False, away.union(made), head.lasting).fits(
                self._room
            ):
                return

    def _quickest_stage(self, steps: range, away: Tensors) -> tuple[float, Stage | None]:
        stager, head = self._stager, self._head
        counts = stager.counts(steps)
        if steps.start in self._readers:
            counts = [count for count in counts if count >= head.least_bands] or counts[-1:]
        best: tuple[float, Stage | None] = math.inf, None
        if not stager.stage(steps, counts[-1], False, away, head.lasting).fits(self._room):
            return best
        # A ring holds at least its share of the rows.
        rings = stager.stage(steps, counts[-1], False, away, head.lasting).rings
        fewest = max(
            (sum(stager.size[x] for x in rings if x.memory == memory) / max(1, words)
             for memory, words in self._room.items()),
        )  # fmt: skip
        for count in [x for x in counts if x >= fewest] or counts[-1:]:
            options = (
                stager.stage(steps, count, ahead, away, head.lasting)
                for ahead in (True, False)[count == 1 :]
            )
            if stage := next((x for x in options if x.fits(self._room)), None):
                cycles = stager.cycles(stage, self._allocation) + self._waiting(stage)
                if cycles < best[0]:
                    best = cycles, stage
                elif stage.ahead:
                    break
            if best[1] and not rings:
                break
        return best

    def _waiting(self, stage: Stage) -> float:
        stager = self._stager
        return self._head.turn and self._head.turn * sum(
            min(stage.count, x.result.height)
            for x in stager.work[stage.steps.start : stage.steps.stop]
            if isinstance(x, Step) and stager.tasks[x].engine == Engine.BYTES
        )

    def _refusal(self, stuck: int, routes: dict[Tensors, Route]) -> limits.DoesNotFit:
        stager, design, room = self._stager, self._stager.design, self._room
        steps = range(stuck, self._cuts[self._cuts.index(stuck) + 1])
        made = [x for x in stager.alive[steps.stop] if stager.life[x].start >= stuck]
        away = max(routes, key=len) | spills(stager, made, room, 0)[-1]
        finest = stager.counts(steps)[-1]
        stage = stager.stage(steps, finest, False, away, self._head.lasting)
        if stage.fits(room):
            # What is missing is a format in which a tensor could leave the chip.
            stage = stager.stage(steps, finest, False, frozenset(), self._head.lasting)
        memory = max(stage.words, key=lambda x: stage.words[x] / max(1, room.get(x, 0)))
        taken = design.depth(memory) - room.get(memory, 0)
        return limits.short_of(
            design, memory, stager.work[stuck].layer, stage.words[memory] + taken
        )
