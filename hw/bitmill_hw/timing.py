"""The depths of the pipelines. The gateware is built to them, and the cycle model reads them."""

from functools import cache

from bitmill_hw.design import Design, Family, ceil_div

WALK = 2
"""From a nest's step to the values of its walks."""
READ = 3
"""From the activation memory's address to its data."""
THRESHOLD = 2
_NEARBY_PROGRAM_BITS = 2 * 16384

Level = tuple[tuple[int, ...], ...]
"""For each bit weight, the input counts of the counters that one level of a tree applies."""


@cache
def counter_tree(bits: int, family: Family) -> tuple[tuple[Level, ...], ...]:
    """The levels that add up all but one of `bits` single bits, grouped into pipeline stages."""
    widest = 6 if family == "xc7" else 3
    heights = [bits - 1] + [0] * max(1, (bits - 1).bit_length())
    levels = []
    while max(heights) > 1:
        level = []
        for weight, height in enumerate(heights):
            sizes = [widest] * (height // widest)
            if height % widest >= 3:
                sizes.append(5 if height % widest == 5 else 3)
            elif height == 2 and max(heights[:weight], default=0) <= 1:
                sizes.append(2)  # a half adder saves nothing, so it waits for the last carry
            level.append(tuple(sizes))
        for weight, counters in enumerate(level):
            for size in counters:
                heights[weight] -= size
                for carry in range(size.bit_length()):
                    heights[weight + carry] += 1
        heights[-1] = 0  # the sum cannot reach this weight
        levels.append(tuple(level))
    # The paired cell's own level of logic shares the first stage. The last levels are narrow.
    stages = [levels[:2], *(levels[start : start + 3] for start in range(2, len(levels), 3))]
    if len(stages) > 2 and len(stages[-1]) == 1:
        stages[-2:] = [stages[-2] + stages[-1]]
    return tuple(map(tuple, stages))


def frugal(design: Design) -> bool:
    """Whether to spare registers: on the small iCE40 parts a lone flip-flop takes a whole cell."""
    return design.family == "ice40"


def request(design: Design) -> int:
    """From a nest's step to its read. A tap in another row's strip has its address wrapped."""
    return WALK + 1 + design.split


def fetch(design: Design) -> int:
    """From a nest's step to its operands at the array's edge."""
    return request(design) + READ + design.split + 1


def store_round_trip(design: Design) -> int:
    """From STORE's claim on the read port to the word's first beat."""
    return request(design) + READ + 2


def program_lag(design: Design) -> int:
    """Extra cycles to fetch from a program memory whose many blocks may lie far apart."""
    large = design.program_words * design.bus_bits > _NEARBY_PROGRAM_BITS
    return 2 if large and not frugal(design) else 0


def store_slots(design: Design) -> int:
    """Words that STORE may have in flight. Only external memory is worth the full rate."""
    return (
        ceil_div(store_round_trip(design), design.beats(design.word_bits)) + 1
        if design.has_axi_master
        else 1
    )


def skew(design: Design) -> int:
    """How much later the array's far corner works than its near one."""
    return design.array.rows - 1 + len(design.column_groups) - 1


def head_start(design: Design) -> int:
    """How early a drain begins, so as to fetch its parameters. Skew gives that time for free."""
    return max(0, WALK - skew(design))


def handover(design: Design) -> int:
    """From operands at the array's edge to the first cells' inputs."""
    return 1 if frugal(design) else 2


def sum_ready(design: Design) -> int:
    """From a tile's last operands at the array's edge to the first cycle of its drain."""
    stages = len(counter_tree(design.array.lanes // 2, design.family))
    return handover(design) + stages + 2 - head_start(design)


def drained(design: Design) -> int:
    """From selecting a column to its value leaving the array."""
    return head_start(design) + skew(design) + 2


def finished(design: Design) -> int:
    """From a value leaving the array to its code."""
    if not design.affine:
        return THRESHOLD
    return 7 if frugal(design) else 10


def written(design: Design) -> int:
    """From choosing a plane of a tile's codes to its word at the activation memory's port."""
    return 0 if frugal(design) else 1
