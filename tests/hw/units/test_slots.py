"""The arbiter of the finisher's slots."""

from itertools import product

import pytest

from bitmill_hw.units.slots import Places, SlotArbiter, drain_layout
from support import gateware

LAG, CYCLES = 3, 300
DRAINS = [(3, 1, 2), (2, 2, 1)]
"""For each engine: the slots of a tile, those of the last tile, and the rounds of a slot."""


@pytest.mark.parametrize("engines", [1, 2])
def test_a_tile_gets_its_slots_in_a_row_as_soon_as_they_are_free(rng, engines):
    arbiter = SlotArbiter(Places(2, 1), drain_layout(4, 2), engines, LAG)
    script, grants, tags, free_at = gateware.Script(), [], {}, 0
    names = "slots", "last_slots", "rounds"
    drains = [{name: n - 1 for name, n in zip(names, x, strict=True)} for x in DRAINS[:engines]]
    script.set(0, arbiter.drain, drains)
    held, drained_at, waited = {}, [0] * engines, False
    for now in range(CYCLES):
        wants, last = (int(rng.integers(1 << engines)) for _ in range(2))
        wants *= now < CYCLES - 30
        script.set(now, arbiter.wants, wants)
        script.set(now, arbiter.last_tile, last)
        script.get(now, arbiter.granted & arbiter.wants)
        script.get(now, arbiter.tag)
        ending = [
            k for k in range(engines) if wants >> k & 1 and k not in held and now >= drained_at[k]
        ]
        grants.append(sum(1 << k for k in ending))
        script.set(now + LAG, arbiter.placed, grants[-1])
        for engine in ending:
            held[engine] = int(rng.integers(4)), last >> engine & 1
            script.set(now + LAG, arbiter.place[engine].rows, held[engine][0])
        if held and now >= free_at:
            engine = max(held)
            (rows, is_last), rounds = held.pop(engine), DRAINS[engine][2]
            slots = DRAINS[engine][is_last]
            steps = product(range(slots), range(rounds))
            for time, (slot, turn) in enumerate(steps, now + LAG + 1):
                ends, final = turn == rounds - 1, slot == slots - 1
                tags[time] = engine, rows, ends, ends and final, is_last and final
            free_at = drained_at[engine] = now + slots * rounds
        waited |= bool(held)
    assert waited == (engines > 1)

    values = gateware.simulate(arbiter, script.play)
    assert values[::2] == grants
    assert tags == {
        time: (x.engine, x.place.rows, x.slot_ends, x.tile_ends, x.ragged)
        for time, x in enumerate(values[1::2])
        if x.valid
    }
    assert {tag[0] for tag in tags.values()} == set(range(engines))
