"""The tables of docs/accelerator.md and hw/README.md, against the layouts in the code."""

import re
from pathlib import Path

import pytest

from bitmill_hw import isa, registers
from bitmill_hw.design import Array, Design
from bitmill_hw.frame import Memory
from bitmill_hw.units.sequencer import HEADER, Engine, When
from support import designs

ROOT = Path(__file__).parents[2]
PAGE = "".join((ROOT / name).read_text("utf-8") for name in ("docs/accelerator.md", "hw/README.md"))


def table(heading):
    """Each name in a table's first column, with the cell beside it."""
    (body,) = re.findall(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    rows = (line.strip("| ").split(" | ") for line in body.splitlines())
    return [(name, row[1]) for row in rows for name in re.findall(r"`(.+?)`", row[0])]


@pytest.mark.parametrize(
    ("heading", "members"),
    [("register", registers.Register), ("engine", Engine), ("when", When), ("memory", Memory)],
)
def test_numbers(heading, members):
    stated = [(name, int(value, 0)) for name, value in table(heading)]
    assert stated == [(member.name, member.value) for member in members]


@pytest.mark.parametrize(
    ("heading", "layout"),
    [("command", registers.COMMAND), ("status", registers.STATUS), ("header field", HEADER)],
)
def test_bit_positions(heading, layout):
    def bits(field):
        return str(field.offset) + f" to {field.offset + field.width - 1}" * (field.width > 1)

    assert table(heading) == [(name, bits(field)) for name, field in layout]


@pytest.mark.parametrize("kind", ["transfer", "compute"])
def test_operands_are_listed_in_order(kind):
    layout = isa.operands(designs.EXTERNAL, Engine[kind.upper()])
    assert [name for name, _ in table(f"{kind} field")] == list(layout.members)


def test_parameters_and_their_limits():
    fields = {f"array.{name}": field for name, field in Array.model_fields.items()}
    fields |= {name: field for name, field in Design.model_fields.items() if name != "array"}
    stated = dict(table("parameter"))
    assert list(stated) == list(fields)
    for name, field in fields.items():
        if len(field.metadata) == 2:
            assert stated[name] == f"{field.metadata[0].ge:,} to {field.metadata[1].le:,}"
    assert f"0x{registers.IDENTITY:X}" in PAGE
