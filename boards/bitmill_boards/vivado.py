"""Scripts for Vivado, since Xilinx parts have no open place-and-route here."""

from importlib import resources
from itertools import product
from string import Template

from amaranth.lib.wiring import In

from bitmill.errors import BitmillError
from bitmill_boards.board import Board
from bitmill_hw.design import Design
from bitmill_hw.verilog import TOP

SCRIPT_FILE = "vivado.tcl"
OVERLAY = "bitmill_overlay"
OVERLAY_FILE = f"{OVERLAY}.v"
NAMES = (SCRIPT_FILE, OVERLAY_FILE, "bitmill.hwh")

_IO_PLL_MHZ = 1000


class _Script(Template):
    delimiter = "@"


def _script(name: str, **values: object) -> str:
    templates = resources.files("bitmill_boards") / "templates"
    finish = (templates / "finish.tcl").read_text().rstrip()
    return _Script((templates / f"{name}.tcl").read_text()).substitute(values, finish=finish)


def timing_constraints(board: Board) -> list[str]:
    """Vivado derives the PLL's clock from the oscillator's. The UART is asynchronous."""
    return [
        f"create_clock -period {1000 / board.oscillator_mhz:.3f} [get_ports oscillator]",
        "set_false_path -from [get_ports rx]",
        "set_false_path -to [get_ports tx]",
    ]


def uart_files(board: Board) -> dict[str, str]:
    return {SCRIPT_FILE: _script("uart", part=board.device)}


def fabric_dividers(board: Board) -> tuple[int, int]:
    """The two dividers that make the board's clock from the I/O PLL that PYNQ boots with."""
    pairs = product(range(1, 64), repeat=2)
    second, first = min(pairs, key=lambda d: abs(_IO_PLL_MHZ / (d[0] * d[1]) - board.clock_mhz))
    if abs((nearest := _IO_PLL_MHZ / (first * second)) - board.clock_mhz) > 1e-3:
        raise BitmillError(
            f"board '{board.name}' divides {_IO_PLL_MHZ:,} MHz by a whole number, and cannot make "
            f"{board.clock_mhz:g} MHz. The nearest clock is {nearest:.3f}."
        )
    return first, second


def pynq_files(board: Board, design: Design) -> dict[str, str]:
    first, second = fabric_dividers(board)
    script = _script(
        "pynq", part=board.device, oscillator=f"{board.oscillator_mhz:g}",
        clock=f"{board.clock_mhz:g}", bus_bits=design.bus_bits,
        external_memory=int(design.has_axi_master), first_divider=first, second_divider=second,
        multiplier=round(_IO_PLL_MHZ / board.oscillator_mhz),
    )  # fmt: skip
    return {SCRIPT_FILE: script, OVERLAY_FILE: _overlay(design)}


def _overlay(design: Design) -> str:
    """The core with the clock and reset that IP integrator expects. It infers buses by name."""
    from bitmill_boards.gateware.top import core_signature

    signature = core_signature(design)
    ports = {
        "_".join(map(str, path)): ("input" if member.flow == In else "output", len(value))
        for path, member, value in signature.flatten(signature.create())
    }
    buses = ":".join(name for name, member in signature.members.items() if member.is_signature)
    declarations = [
        '(* X_INTERFACE_INFO = "xilinx.com:signal:clock:1.0 aclk CLK" *)\n'
        f'    (* X_INTERFACE_PARAMETER = "ASSOCIATED_BUSIF {buses}, ASSOCIATED_RESET aresetn" *)\n'
        "    input wire aclk",
        "input wire aresetn",
        *(
            f"{flow} wire {f'[{width - 1}:0] ' if width > 1 else ''}{name}"
            for name, (flow, width) in ports.items()
        ),
    ]
    connections = [".clk(aclk)", ".rst(!aresetn)", *(f".{name}({name})" for name in ports)]
    header, body = (",\n    ".join(lines) for lines in (declarations, connections))
    return f"module {OVERLAY} (\n    {header}\n);\n  {TOP} core (\n    {body}\n  );\nendmodule\n"
