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
    for now in range(CYCLES):
        wants, last, rows = (int(rng.integers(1 << bits)) for bits in (engines, engines, 2))
        wants *= now < CYCLES - 20
        script.set(now, arbiter.wants, wants)
        script.set(now, arbiter.last_tile, last)
        script.get(now, arbiter.granted & arbiter.wants)
        script.get(now, arbiter.tag)
        engine = wants.bit_length() - 1
        grants.append(1 << engine if wants and now >= free_at else 0)
        script.set(now + LAG, arbiter.placed, grants[-1])
        if not grants[-1]:
            continue
        script.set(now + LAG, arbiter.place[engine].rows, rows)
        is_last, rounds = last >> engine & 1, DRAINS[engine][2]
        slots = DRAINS[engine][is_last]
        for time, (slot, turn) in enumerate(product(range(slots), range(rounds)), now + LAG + 1):
            ends, final = turn == rounds - 1, slot == slots - 1
            tags[time] = engine, rows, ends, ends and final, is_last and final
        free_at = now + slots * rounds

    values = gateware.simulate(arbiter, script.play)
    assert values[::2] == grants
    assert tags == {
        time: (x.engine, x.place.rows, x.slot_ends, x.tile_ends, x.ragged)
        for time, x in enumerate(values[1::2])
        if x.valid
    }
    assert {tag[0] for tag in tags.values()} == set(range(engines))
