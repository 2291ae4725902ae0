"""Each family's PLL, behind one Verilog module."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from bitmill.errors import BitmillError
from bitmill_boards.board import Board
from bitmill_hw.design import Family

PLL_MODULE = "bitmill_pll"

_HEAD = f"module {PLL_MODULE} (input oscillator, output clock, output locked);\n"
NO_PLL = f"{_HEAD}  assign clock = oscillator;\n  assign locked = 1'b1;\nendmodule\n"
"""For an oscillator that is the clock already, as a simulator's is."""


@dataclass(frozen=True)
class _Setting:
    mhz: float
    cell: str
    parameters: Mapping[str, object]
    ports: Mapping[str, str]
    before: str = ""


def _ice40(board: Board) -> Iterator[_Setting]:
    kind, source = ("PAD", "PACKAGEPIN") if board.pll_pad else ("CORE", "REFERENCECLK")
    ports = {
        source: "oscillator", "PLLOUTGLOBAL": "clock", "LOCK": "locked",
        "RESETB": "1'b1", "BYPASS": "1'b0",
    }  # fmt: skip
    for divr, divf, divq in product(range(16), range(128), range(1, 7)):
        phase = board.oscillator_mhz / (divr + 1)
        if 10 <= phase <= 133 and 533 <= (vco := phase * (divf + 1)) <= 1066:
            parameters = {
                "FEEDBACK_PATH": '"SIMPLE"', "DIVR": divr, "DIVF": divf, "DIVQ": divq,
                "FILTER_RANGE": 1 + sum(phase >= edge for edge in (17, 26, 44, 66, 101)),
            }  # fmt: skip
            yield _Setting(vco / 2**divq, f"SB_PLL40_{kind}", parameters, ports)


def _ecp5(board: Board) -> Iterator[_Setting]:
    ports = {
        "CLKI": "oscillator", "CLKOP": "clock", "CLKFB": "clock", "LOCK": "locked",
        **dict.fromkeys(("RST", "STDBY", "PHASESEL0", "PHASESEL1", "PLLWAKESYNC"), "1'b0"),
        **dict.fromkeys(("PHASEDIR", "PHASESTEP", "PHASELOADREG"), "1'b1"), "ENCLKOP": "1'b0",
    }  # fmt: skip
    for reference, feedback in product(range(1, 129), range(1, 81)):
        phase = board.oscillator_mhz / reference
        mhz = phase * feedback
        output = max(1, round(600 / mhz))
        if 3.125 <= phase <= 400 and 400 <= mhz * output <= 800 and output <= 128:
            parameters = {
                "CLKI_DIV": reference, "CLKFB_DIV": feedback, "CLKOP_DIV": output,
                "CLKOP_CPHASE": (output - 1) // 2, "CLKOP_ENABLE": '"ENABLED"',
                "FEEDBK_PATH": '"CLKOP"',
            }  # fmt: skip
            loop_filter = (
                f'(* FREQUENCY_PIN_CLKI="{board.oscillator_mhz:g}", FREQUENCY_PIN_CLKOP="{mhz:g}", '
                'ICP_CURRENT="12", LPF_RESISTOR="8", MFG_ENABLE_FILTEROPAMP="1", '
                'MFG_GMCREF_SEL="2" *)'
            )
            yield _Setting(mhz, "EHXPLLL", parameters, ports, loop_filter)


def _gowin(board: Board) -> Iterator[_Setting]:
    ports = {
        "CLKIN": "oscillator", "CLKOUT": "clock", "LOCK": "locked",
        **dict.fromkeys(("RESET", "RESET_P", "CLKFB"), "1'b0"),
        **dict.fromkeys(("FBDSEL", "IDSEL", "ODSEL"), "6'b0"),
        **dict.fromkeys(("PSDA", "DUTYDA", "FDLY"), "4'b0"),
    }  # fmt: skip
    outputs = (2, 4, 8, 16, 32, 48, 64, 80, 96, 112, 128)
    for reference, feedback, output in product(range(64), range(64), outputs):
        phase = board.oscillator_mhz / (reference + 1)
        mhz = phase * (feedback + 1)
        # The VCO's range is the part that the GW1N and the GW2A have in common.
        if phase >= 3 and 500 <= mhz * output <= 1000:
            parameters = {
                "FCLKIN": f'"{board.oscillator_mhz:g}"', "DEVICE": f'"{board.package}"',
                "IDIV_SEL": reference, "FBDIV_SEL": feedback, "ODIV_SEL": output,
            }  # fmt: skip
            yield _Setting(mhz, "rPLL", parameters, ports)


def _xc7(board: Board) -> Iterator[_Setting]:
    ports = {
        "CLKIN1": "oscillator", "CLKOUT0": "unbuffered", "LOCKED": "locked",
        "CLKFBOUT": "feedback", "CLKFBIN": "feedback", "RST": "1'b0", "PWRDWN": "1'b0",
    }  # fmt: skip
    buffer = "wire feedback, unbuffered;\n  BUFG buffer (.I(unbuffered), .O(clock));"
    for reference, feedback, output in product(range(1, 6), range(2, 65), range(1, 129)):
        phase = board.oscillator_mhz / reference
        if 19 <= phase <= 450 and 800 <= (vco := phase * feedback) <= 1600:
            parameters = {
                "CLKIN1_PERIOD": f"{1000 / board.oscillator_mhz:.3f}", "DIVCLK_DIVIDE": reference,
                "CLKFBOUT_MULT": feedback, "CLKOUT0_DIVIDE": output,
            }  # fmt: skip
            yield _Setting(vco / output, "PLLE2_BASE", parameters, ports, buffer)


_SETTINGS: dict[Family, Callable[[Board], Iterator[_Setting]]] = {
    "ice40": _ice40,
    "ecp5": _ecp5,
    "gowin": _gowin,
    "xc7": _xc7,
}


def clocks(board: Board) -> list[float]:
    """The frequencies in MHz that the board can make, in ascending order."""
    made = {round(setting.mhz, 3) for setting in _SETTINGS[board.family](board)}
    return sorted(made | {board.oscillator_mhz})


def pll_verilog(board: Board) -> str:
    """The module that makes the board's `clock_mhz` from its oscillator."""
    for setting in _SETTINGS[board.family](board):
        if math.isclose(setting.mhz, board.clock_mhz, abs_tol=1e-3):
            parameters, ports = (
                ",\n".join(f"    .{name}({value})" for name, value in table.items())
                for table in (setting.parameters, setting.ports)
            )
            cell = f"{setting.cell} #(\n{parameters}\n  ) pll (\n{ports}\n  );"
            lines = "".join(f"  {line}\n" for line in (setting.before, cell) if line)
            return f"{_HEAD}{lines}endmodule\n"
    if board.clock_mhz == board.oscillator_mhz:
        return NO_PLL
    nearest = sorted(sorted(clocks(board), key=lambda mhz: abs(mhz - board.clock_mhz))[:2])
    raise BitmillError(
        f"the PLL of board '{board.name}' cannot make {board.clock_mhz:g} MHz from "
        f"{board.oscillator_mhz:g} MHz. The nearest clocks: {', '.join(map(str, nearest))}."
    )
