"""A best-first search over shapes, by their estimates."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

from bitmill.model import Conv, Model, Threshold
from bitmill_hw.compiler import choices
from bitmill_hw.frame import Array, Memory
from bitmill_hw.sizing.estimates import Estimate, Estimator
from bitmill_hw.sizing.shapes import Shape

EXPANSIONS = 110
_DESCENTS = 4
_GROWTH_STEPS = 14
_WEARINESS = 0.04
_GROUPS = (1, 2, 3, 4, 5, 7, 9, 13)
_RIVAL_COLUMNS, _RIVAL_LANES = (4, 8, 16, 24, 32, 64, 128), (8, 16, 32, 64, 128)
_MOST_LANES = 512
_MOST_ROWS = 16


def _beside(value: Any, options: Sequence[Any]) -> list[Any]:
    below, above = [x for x in options if x < value], [x for x in options if x > value]
    return below[-1:] + above[:1]


def _doubled(value: int) -> list[int]:
    return [value // 2, value * 2]


def _with_channels(shape: Shape, channels: int) -> dict[str, Any]:
    """Return the changes that give a shape another slot, and keep its arrays in whole slots."""
    wider = {
        x: -(-getattr(shape, x) // max(1, channels)) * channels
        for x in ("columns", "group_lanes", "byte_columns")
    }
    return wider | {"channels": channels, "byte_lanes": min(shape.byte_lanes, channels)}


class Space:
    """The shapes that could suit some models, and each one's neighbours."""

    def __init__(self, models: Sequence[Model], estimator: Estimator, array: Array | None) -> None:
        self._models, self._estimator, self._array = models, estimator, array
        ways = {
            tuple(x.on_bytes(limit) for x in estimator.workloads): limit
            for limit in choices.BYTE_LIMITS
        }
        self.limits = sorted(ways.values())
        if array and self.limits[1:]:
            self.limits = self.limits[1:]  # Whoever names an array means it to be used.
        layers = [layer for model in models for layer in model.layers]
        self._filters = max(
            (x.gather.weights.shape[0] for x in layers if isinstance(x.gather, Conv)), default=1
        )
        levels = max(
            (x.quantize.levels.shape[1] for x in layers if isinstance(x.quantize, Threshold)),
            default=1,
        )
        self._comparators = sorted(
            {min(8, -(-levels // rounds)) for rounds in (1, 2, 3, 4, 5, 8, levels)}
        )

    def seeds(self, limit: float) -> list[list[Shape]]:
        """Shapes to start from: the smallest with one row, and usual ones for few and many rows."""
        small, comparators = Shape(byte_limit=limit), self._comparators[-1]
        if array := self._array:
            width = array.lanes & -array.lanes
            small = small._replace(
                rows=array.rows,
                columns=array.columns,
                groups=array.lanes // width,
                group_lanes=width,
            )
            slot = min(4, width, array.columns & -array.columns)
            usual = small._replace(channels=slot, byte_columns=2 * slot, concurrent=True)
            return [[self._plain(small), self._plain(usual)]]

        def usual_shapes(rows: int, slot: int) -> list[Shape]:
            shape = Shape(rows, slot, 4 * slot, 3, 16, 8 * slot, 1, True, comparators, limit)
            return [self._plain(shape._replace(narrowest=x)) for x in self._widths(rows)]

        few = [self._plain(small), *usual_shapes(1, 2), *usual_shapes(2, 4), *usual_shapes(3, 8)]
        return [few, [*usual_shapes(4, 4), *usual_shapes(7, 2), *usual_shapes(8, 2)]]

    def _plain(self, shape: Shape) -> Shape:
        """Return the same shape, with whatever has no effect on the design set to its least."""
        if shape.narrowest not in self._widths(shape.rows):
            shape = shape._replace(narrowest=0)
        used = {step.memory for x in self._estimator.workloads for step in x.job(shape).steps}
        if Memory.CODES not in used and not self._array:
            shape = shape._replace(
                columns=shape.channels, groups=1, group_lanes=max(2, shape.channels)
            )
        if Memory.BYTES not in used:
            shape = shape._replace(byte_columns=shape.channels, byte_lanes=1)
        return shape._replace(
            concurrent=shape.concurrent and Memory.BYTES in used and len(used) > 1
        )

    def _widths(self, rows: int) -> list[int]:
        return sorted({x for model in self._models for x in choices.narrow_widths(model, rows)})

    def _valid(self, shape: Shape) -> bool:
        channels, lanes = shape.channels, shape.groups * shape.group_lanes
        if self._array and shape.array != self._array:
            return False
        columns = (shape.columns, shape.byte_columns)
        return (
            1 <= shape.rows <= _MOST_ROWS
            and 1 <= shape.byte_lanes <= channels <= min(64, shape.group_lanes)
            and 2 <= shape.group_lanes <= lanes <= _MOST_LANES
            and all(0 < count <= 256 and count % channels == 0 for count in columns)
            and shape.byte_columns < 2 * max(self._filters, channels)
        )

    def neighbours(self, shape: Shape) -> Iterator[Shape]:
        slot = shape.channels
        steps = [slot * count for count in (*range(1, 10), 12, 16, 24, 32, 64, 128, 256)]
        options: dict[str, list[Any]] = {
            "rows": [shape.rows - 1, shape.rows + 1, *_doubled(shape.rows), 7],
            "columns": _beside(shape.columns, steps) + _doubled(shape.columns),
            "groups": _beside(shape.groups, _GROUPS)
            + [shape.groups * 3, shape.groups // 3] * (shape.groups in (1, 3, 9)),
            "group_lanes": _doubled(shape.group_lanes),
            "byte_columns": _beside(shape.byte_columns, steps) + _doubled(shape.byte_columns),
            "byte_lanes": [x for x in (1, 2, 3, 4) if x != shape.byte_lanes],
            "concurrent": [not shape.concurrent],
            "comparators": _beside(shape.comparators, self._comparators),
            "byte_limit": _beside(shape.byte_limit, self.limits),
            "narrowest": self._widths(shape.rows),
        }
        changes: list[dict[str, Any]] = [
            {name: x} for name, values in options.items() for x in values
        ]
        halved, doubled = (_with_channels(shape, x) for x in _doubled(slot))
        # Trades that keep the size about the same. The first pays for a slot of twice the width.
        fewer = min(x for x in self._comparators if 2 * x >= shape.comparators)
        paid_for = doubled | {"comparators": fewer, "columns": doubled["columns"] - 2 * slot}
        changes += [halved, doubled, paid_for]
        for more, less in (2, 0.5), (0.5, 2):
            changes += [
                {
                    "groups": round(shape.groups * more),
                    "group_lanes": int(shape.group_lanes * less),
                },
                {
                    "columns": int(shape.columns * more),
                    "group_lanes": int(shape.group_lanes * less),
                },
                {
                    x: int(getattr(shape, x) * (more if x == "rows" else less))
                    for x in ("rows", "columns", "byte_columns", "channels")
                },
            ]
        for change in changes:
            if self._valid(changed := shape._replace(**change)):
                yield self._plain(changed)

    def rivals(self, shape: Shape) -> Iterator[Shape]:
        """Other bit arrays of about the same size, which small steps may not lead to."""
        columns = sorted({max(shape.channels, x - x % shape.channels) for x in _RIVAL_COLUMNS})
        for rows, count, groups, lanes in product(
            range(shape.rows - 1, shape.rows + 3), columns, _GROUPS, _RIVAL_LANES
        ):
            if not 0.9 < rows * count * groups * lanes / shape.array.products <= 1.2:
                continue
            # With fewer rows, the byte array may need more columns to keep up.
            for times in (1, 2)[: 1 + (rows < shape.rows)]:
                rival = shape._replace(
                    rows=rows, columns=count, groups=groups, group_lanes=lanes,
                    byte_columns=times * shape.byte_columns,
                )  # fmt: skip
                if self._valid(rival):
                    yield self._plain(rival)


def explore(
    space: Space,
    estimator: Callable[[Shape], Estimate],
    score: Callable[[Estimate], float],
    progress: Callable[[int], None],
) -> list[Estimate]:
    """Return every shape that was tried, the lowest score first.

    `progress` counts up to `EXPANSIONS`.
    """
    tried: dict[Shape, tuple[float, Estimate]] = {}
    expanded: set[Shape] = set()
    visits: Counter[tuple[float, ...]] = Counter()
    queue: list[tuple[float, Shape]] = []

    def rate(shape: Shape) -> float:
        if shape not in tried:
            estimate = estimator(shape)
            tried[shape] = score(estimate), estimate
            heapq.heappush(queue, (tried[shape][0], shape))
        return tried[shape][0]

    def expand(shape: Shape) -> list[Shape]:
        expanded.add(shape)
        progress(min(len(expanded), EXPANSIONS))
        return sorted(space.neighbours(shape), key=rate)

    # The most promising starts get descents of their own.
    starts = [min(seeds, key=rate) for limit in space.limits for seeds in space.seeds(limit)]
    for shape in sorted(starts, key=rate)[:_DESCENTS]:
        for _ in range(_GROWTH_STEPS):
            if rate(best := next(iter(expand(shape)), shape)) >= rate(shape):
                break
            shape = best
    for rival in space.rivals(queue[0][1]):
        rate(rival)
    # A kind of shape loses its place in the queue as it is explored, so that others get a turn.
    while queue and len(expanded) < EXPANSIONS:
        priority, shape = heapq.heappop(queue)
        kind = shape.rows, shape.byte_lanes, shape.byte_limit
        if priority < (present := rate(shape) + _WEARINESS * visits[kind]):
            heapq.heappush(queue, (present, shape))
        elif shape not in expanded:
            visits[kind] += 1
            expand(shape)
    # Each number of rows may give a finalist, so its best shape must not be a step short.
    leaders = {shape.rows: shape for shape in sorted(tried, key=rate, reverse=True)}
    for shape in sorted(leaders.values(), key=rate)[:_DESCENTS]:
        if shape not in expanded:
            expand(shape)
    return [estimate for _, estimate in sorted(tried.values(), key=lambda x: (x[0], x[1].shape))]
