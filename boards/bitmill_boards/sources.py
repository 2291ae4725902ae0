"""The files that make an accelerator into a board's design: a top level, a PLL and constraints."""

from bitmill_boards import identity, vivado
from bitmill_boards.board import Board, Pin
from bitmill_boards.pll import pll_verilog
from bitmill_hw import verilog
from bitmill_hw.design import Design, Family
from bitmill_hw.units import CELLS

TOP = "bitmill_top"
TOP_FILE = f"{TOP}.v"
PLL_FILE = "bitmill_pll.v"
CONSTRAINTS: dict[Family, str] = {
    "ice40": "bitmill.pcf",
    "ecp5": "bitmill.lpf",
    "gowin": "bitmill.cst",
    "xc7": "bitmill.xdc",
}
BITSTREAMS: dict[Family, str] = {
    "ice40": "bitmill.bin",
    "ecp5": "bitmill.bit",
    "gowin": "bitmill.fs",
    "xc7": "bitmill.bit",
}
NAMES = (TOP_FILE, PLL_FILE, *CONSTRAINTS.values(), *BITSTREAMS.values(), *vivado.NAMES)
"""Everything that `generate` or `build` may put in a folder, for any board."""


def hardware(board: Board) -> tuple[str, ...]:
    """The board's files that go into its bitstream."""
    if board.host == "pynq":
        return vivado.OVERLAY_FILE, vivado.SCRIPT_FILE
    return PLL_FILE, TOP_FILE, CONSTRAINTS[board.family]


def board_files(board: Board, design: Design) -> dict[str, str]:
    """By name."""
    from bitmill_boards.gateware.top import Top

    if board.host == "pynq":
        return vivado.pynq_files(board, design)
    assert board.pins is not None
    pins = [*board.pins, *((f"high{index}", pin) for index, pin in enumerate(board.held_high))]
    lines = [line for port, pin in pins for line in _constrain(board.family, port, pin)]
    # The accelerator's file has the plain Verilog modules already.
    top = verilog.convert(Top(design, board), TOP).removesuffix(CELLS.read_text())
    texts = {TOP_FILE: top + identity.VERILOG, PLL_FILE: pll_verilog(board)}
    if board.family == "ecp5":
        lines.append(f'FREQUENCY PORT "oscillator" {board.oscillator_mhz:g} MHZ;')
    if board.family == "xc7":
        lines += vivado.timing_constraints(board)
        texts |= vivado.uart_files(board)
    return texts | {CONSTRAINTS[board.family]: "\n".join(lines) + "\n"}


def _constrain(family: Family, port: str, pin: Pin) -> list[str]:
    attributes = " ".join(f"{name}={value}" for name, value in pin.attributes.items())
    if family == "ice40":
        pull = "-pullup yes " if pin.attributes.get("PULLUP") == "1" else ""
        return [f"set_io {pull}{port} {pin.site}"]
    if family == "xc7":
        properties = {"PACKAGE_PIN": pin.site} | pin.attributes
        return [f"set_property {k} {v} [get_ports {port}]" for k, v in properties.items()]
    if family == "ecp5":
        place, kind = f'LOCATE COMP "{port}" SITE "{pin.site}";', "IOBUF PORT"
    else:
        place, kind = f'IO_LOC "{port}" {pin.site};', "IO_PORT"
    return [place, f'{kind} "{port}" {attributes};'] if attributes else [place]
