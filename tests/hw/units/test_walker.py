"""The loop nest against plain loops, while it is held up at random."""

from itertools import product

import pytest

from bitmill_hw.frame import Memory
from bitmill_hw.units.slots import Move, Places
from bitmill_hw.units.walker import Nest, Walker
from support import gateware

FIRST_TAP, FIRST_WEIGHT, ACROSS, DOWN = 5, 11, 2, 20


def walked(rng, nest, order):
    """The outputs for each step, and the place of each tile."""
    walker, steps, places = Walker(nest), [], []
    outputs = walker.control, walker.planes, walker.taps, walker.weight_address, walker.window

    async def bench(ctx):
        await gateware.fill(ctx, walker.fill, nest.sections, [[k] for k in range(40)])
        ctx.set(walker.instruction, order)
        await gateware.pulse(ctx, walker.start)
        grants = [0] * nest.latency
        paused, moving = [False] * (nest.latency + 1), True
        while moving:
            paused.append(rng.random() < 0.3)
            ctx.set(walker.pause, paused[-1])
            ctx.set(walker.granted, rng.random() < 0.7)
            grants.append(ctx.get(walker.wants & walker.granted))
            assert not (ctx.get(walker.control.valid) and paused[-2 - nest.latency])
            ends = ctx.get(walker.control.valid & walker.control.last)
            assert ends == grants[-1 - nest.latency]
            moving = not places or places[-1].move != Move.END.value
            if ctx.get(walker.control.valid):
                steps.append([ctx.get(port) for port in outputs])
            if ctx.get(walker.placed):
                places.append(ctx.get(walker.place))
            await ctx.tick()
        assert not ctx.get(walker.wants)

    gateware.simulate(walker, bench)
    return steps, places


@pytest.mark.parametrize(
    ("family", "terms", "planes", "loops", "own_taps"),
    [
        ("ecp5", 2, (3, 2), (2, 2, 3, 2), True),
        ("ice40", 3, (1, 3), (2, 1, 2, 2), False),
        ("ecp5", 1, (1, 1), (3, 3, 4, 1), False),
    ],
)
def test_it_visits_every_term_of_every_tile_once(rng, family, terms, planes, loops, own_taps):
    """Its two rows take neighbouring pixels of a line, of which the last is not wanted."""
    nest = Nest(
        gateware.frame(family=family), Places(2, 3), Memory.TAPS, groups=1, address_bits=9,
        weight_bits=9, parts=1, steps=(3, 3), pool_bits=2, pads=False,
    )  # fmt: skip
    _, height, width, pool = loops
    names = "term", "activation_plane", "weight_plane", "tile", "y", "x", "pool"
    back = ACROSS * (width - 1)
    order = {
        "counts": {name: n - 1 for name, n in zip(names, (terms, *planes, *loops), strict=True)},
        "address": {"start": 7, "x": ACROSS, "y": DOWN - back, "tile": -back - DOWN * (height - 1)},
        "x_starts": [0, 1], "x_step": 1, "x_leap": 2, "x_stop": 2 * width - 1, "y_start": 4,
        "y_step": 2, "x_edges": [1, 4], "y_edges": [5, 8], "x_classes": 3, "corrections": [1, 2],
        "taps": FIRST_TAP, "own_taps": own_taps, "weights": FIRST_WEIGHT,
    }  # fmt: skip
    steps, places = walked(rng, nest, order)
    each, indices = terms * planes[0] * planes[1], list(product(*map(range, loops)))
    assert len(steps) == each * len(indices)
    for number, (index, place) in enumerate(zip(indices, places, strict=True)):
        (tile, y, x, position), ours = index, steps[number * each :][:each]
        factors = {"whatever came before": 1}
        for control, plane, taps, weight, window in ours:
            assert (window.address, window.y) == (7 + ACROSS * x + DOWN * y, 4 + 2 * y)
            assert list(window.x) == [2 * x, 2 * x + 1]
            assert control.correction == 1 + (plane.weight == planes[1] - 1)
            assert control.heavy == (plane.activation + plane.weight > 0)
            growth = control.keep + 2 * control.double
            factors = {key: growth * factor for key, factor in factors.items() if growth}
            factors[taps[0].offset, weight, plane.activation] = 1
        tap = FIRST_TAP + (tile * own_taps * pool + position) * terms
        assert factors == {
            (tap + term, FIRST_WEIGHT + (tile * terms + term) * planes[1] + w, a): 1 << a + w
            for term, a, w in product(range(terms), *map(range, planes))
        }
        assert [step[0].last for step in ours] == [0] * (each - 1) + [1]
        moving = zip(Move, reversed(index), reversed(loops), strict=False)
        assert place.move == next((m for m, k, count in moving if k < count - 1), Move.END).value
        assert place.rows == (0b01 if x == width - 1 else 0b11)
        assert place.y_class == 3 * min(y, 2)
        assert list(place.x_classes) == [(k >= 1) + (k >= 4) for k in (2 * x, 2 * x + 1)]
