"""A banked tensor RAM gives each row its own tap of an image."""

from itertools import product

import numpy as np
import pytest

from bitmill_hw.units import reader
from bitmill_hw.units.bit_array import BitCore
from bitmill_hw.units.byte_array import ByteCore
from bitmill_hw.units.vector import VectorCore
from support import gateware
from support.gateware import packed

HEIGHT, WIDTH, SPAN, PAD = 3, 8, 2, 77
CORES = {
    "codes": BitCore(groups=2, activation_bits=2, weight_bits=1, accumulator_bits=8),
    "bytes": ByteCore(columns=2, weight_bits=8, accumulator_bits=16),
    "values": VectorCore(),
}


@pytest.mark.parametrize(
    ("memory", "rows", "turn", "family", "late"),
    [
        ("codes", 3, 1, "ecp5", 0), ("codes", 1, 0, "ice40", 2), ("bytes", 2, 0, "ecp5", 3),
        ("values", 1, 2, "ecp5", 0), ("values", 3, 0, "ice40", 1),
    ],
)  # fmt: skip
def test_taps_read_their_pixels_or_the_padding(rng, memory, rows, turn, family, late):
    """The image's rows lie in a ring, which starts again `turn` rows before the image ends."""
    frame = gateware.frame(f"{rows}x4x8", family=family, rings=turn > 0)
    storage, bits = CORES[memory].storage(frame), 9
    layouts = reader.source_layout(frame, bits, True), reader.window_layout(frame, bits)
    unit = reader.Reader(frame, storage, *layouts, reader.tap_layout(frame, bits, 2), late)
    image = rng.integers(1 << storage.bits, size=(HEIGHT, WIDTH, storage.slots, frame.channels))
    line, script, expected = 8, gateware.Script(), []

    def position(x):
        return x // (SPAN * rows) * SPAN + x % SPAN

    def piece(y, x, part, choice):
        if not (0 <= y < HEIGHT and 0 <= x < WIDTH and part):
            return PAD * (memory == "bytes")
        pixel = image[y, x, :part].ravel()
        forms = {"codes": packed(pixel >> choice, 1), "values": packed(pixel, 16)}
        return int(pixel[choice]) if memory == "bytes" else forms[memory]

    for now, (y, x, slot) in enumerate(np.ndindex(image.shape[:3])):
        address = ((y + turn) % HEIGHT * line + position(x)) * storage.slots + slot
        data = [image[y, x, slot].tolist()] * rows
        script.set(
            now, unit.write, {"rows": 1 << x // SPAN % rows, "address": address, "data": data}
        )
    script.set(now + 1, unit.write.rows, 0)
    source = {"height": HEIGHT, "width": WIDTH, "span": SPAN, "block": SPAN, "pad": PAD}
    script.set(now, unit.source, source | {"wrap": HEIGHT - turn, "ring": HEIGHT * line})

    firsts = [x for x in range(WIDTH) if x // SPAN % rows == 0]
    for y, x, _ in product(range(HEIGHT), firsts, range(4)):
        now, choice = now + 1, int(rng.integers(len(storage.pieces)))
        xs, address = [x + SPAN * row for row in range(rows)], (y + turn) * line + position(x)
        script.set(now, unit.window, {"address": address, "phase": x % SPAN, "y": y, "x": xs})
        taps = rng.integers((-1, -3, 0), (2, 4, storage.slots + 1), (storage.groups, 3)).tolist()
        fields = [
            {"offset": dy * line + position(dx), "y": dy, "x": dx, "phase": dx % SPAN,
             "bank": dx // SPAN % rows, "part": part}
            for dy, dx, part in taps
        ]  # fmt: skip
        script.set(now, unit.taps, fields)
        script.set(now, unit.choice, choice)
        script.get(now + reader.read_latency(frame, storage) + late, unit.operands)
        by_row = ([piece(y + dy, x + dx, part, choice) for dy, dx, part in taps] for x in xs)
        expected.append([packed(pieces, storage.piece_bits) for pieces in by_row])
    assert gateware.nested(gateware.simulate(unit, script.play)) == expected


def test_a_probe_reads_one_word_of_every_bank(rng):
    frame, script = gateware.frame("3x4x8"), gateware.Script()
    unit = reader.Reader(frame, CORES["values"].storage(frame), None, None, None)
    words = rng.integers(1 << 16, size=(5, 3, 2)).tolist()
    for address, data in enumerate(words):
        script.set(address, unit.write, {"rows": 0b111, "address": address, "data": data})
        script.set(address + 1, unit.probe, address)
        script.get(address + 1 + reader.probe_latency(frame), unit.words)
    found = gateware.nested(gateware.simulate(unit, script.play))
    assert found == [[packed(bank, 16) for bank in word] for word in words]
