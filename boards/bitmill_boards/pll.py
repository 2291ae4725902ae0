"""Each family's PLL, behind one Verilog module."""

import math

from bitmill.errors import BitmillError
from bitmill_boards import families
from bitmill_boards.board import Board

PLL_MODULE = "bitmill_pll"

_TOLERANCE = 2e-5
"""Enough for a frequency that is written to three decimals."""


def _module(body: str, oscillator_bits: int = 1) -> str:
    width = f"[{oscillator_bits - 1}:0] " * (oscillator_bits > 1)
    ports = f"input {width}oscillator, output clock, output locked"
    return f"module {PLL_MODULE} ({ports});\n{body}endmodule\n"


NO_PLL = _module("  assign clock = oscillator;\n  assign locked = 1'b1;\n")
"""For an oscillator that is the clock already, as a simulator's is."""


def clocks(board: Board) -> list[float]:
    """Return the frequencies in MHz that the board can make, in ascending order."""
    made = {round(setting.mhz, 3) for setting in families.of(board).pll_settings(board)}
    return sorted(made | {board.oscillator_mhz})


def pll_verilog(board: Board) -> str:
    """Return the module that makes the board's `clock_mhz` from its oscillator."""
    assert board.pins is not None
    family = families.of(board)
    for setting in family.pll_settings(board):
        if math.isclose(setting.mhz, board.clock_mhz, rel_tol=_TOLERANCE, abs_tol=1e-3):
            parameters, ports = (
                ",\n".join(f"    .{name}({value})" for name, value in table.items())
                for table in (setting.parameters, setting.ports)
            )
            cell = f"{setting.cell} #(\n{parameters}\n  ) pll (\n{ports}\n  );"
            body = "".join(f"  {line}\n" for line in (setting.before, cell) if line)
            return _module(body, len(family.oscillator_pins(board.pins.oscillator)))
    if board.clock_mhz == board.oscillator_mhz:
        return NO_PLL
    nearest = sorted(sorted(clocks(board), key=lambda mhz: abs(mhz - board.clock_mhz))[:2])
    raise BitmillError(
        f"the PLL of board '{board.name}' cannot make {board.clock_mhz:g} MHz from "
        f"{board.oscillator_mhz:g} MHz. The nearest clocks: {', '.join(map(str, nearest))}."
    )
