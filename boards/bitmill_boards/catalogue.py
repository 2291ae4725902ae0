"""The boards that come with bitmill, and reading a user's own."""

from functools import cache
from pathlib import Path
from typing import Any

import pydantic

from bitmill.arguments import checked
from bitmill.errors import BitmillError
from bitmill.record import first_problem
from bitmill.settings import check_keys, read_toml
from bitmill_boards.board import Board, Bridge, Pin, pins_of
from bitmill_boards.parts import check_part
from bitmill_boards.stored import read_board
from bitmill_hw.folder import BOARD_FILE


def _wiring(platform_class: Any) -> dict[str, Any]:
    platform = platform_class()
    return {"pins": pins_of(platform), "oscillator_mhz": platform.default_clk_frequency / 1e6}


@cache
def boards() -> dict[str, Board]:
    """The built-in boards by name, from small to large."""
    from amaranth_boards.arty_a7 import ArtyA7_35Platform
    from amaranth_boards.icebreaker import ICEBreakerPlatform
    from amaranth_boards.tang_primer_20k import TangPrimer20kPlatform
    from amaranth_boards.ulx3s import ULX3S_85F_Platform

    known = [
        Board(
            name="icebreaker", family="ice40", device="up5k", package="sg48",
            luts=5280, block_rams=30, multipliers=8, spram_kib=128, fill=0.98,
            clock_mhz=24, pll_pad=True, frame_bytes=256, loader="ice40_generic",
            bridge=Bridge(usb_ids=("0403:6010",), mark="iCEBreaker"),
            **_wiring(ICEBreakerPlatform),
        ),
        Board(
            name="tang-primer-20k", family="gowin", device="GW2A-LV18PG256C8/I7",
            package="GW2A-18C", luts=20736, block_rams=46, multipliers=48, fill=0.45,
            clock_mhz=54, baud=2_000_000, frame_bytes=256, loader="tangprimer20k",
            bridge=Bridge(usb_ids=("0403:6010",), mark="Sipeed"),
            **_wiring(TangPrimer20kPlatform),
        ),
        Board(
            name="arty-a7-35", family="xc7", device="xc7a35ticsg324-1L",
            luts=20800, block_rams=100, multipliers=90, fill=0.7,
            clock_mhz=100, loader="arty_a7_35t", **_wiring(ArtyA7_35Platform),
            bridge=Bridge(usb_ids=("0403:6010",), mark="Digilent"),
        ),
        Board(
            name="ulx3s-85f", family="ecp5", device="85k", package="CABGA381", speed="6",
            luts=83640, block_rams=208, multipliers=156, fill=0.45,
            clock_mhz=100, loader="ulx3s", **_wiring(ULX3S_85F_Platform),
            bridge=Bridge(usb_ids=("0403:6015",), mark="ULX3S"),
            # The ESP32's GPIO 0. While it floats, the ESP32 may take the FPGA back.
            held_high=(Pin(site="L2", attributes={"IO_TYPE": "LVCMOS33"}),),
        ),
        Board(
            name="pynq-z2", family="xc7", device="xc7z020clg400-1", host="pynq",
            luts=53200, block_rams=280, multipliers=220, fill=0.75, bus_bits=64,
            oscillator_mhz=50, clock_mhz=100,
        ),
    ]  # fmt: skip
    return {board.name: board for board in known}


@checked
def find_board(board: str | Path | Board) -> Board:
    """A built-in board by name, or a user's own from its TOML file or a design's ``board.json``."""
    if isinstance(board, Board):
        return board
    if Path(board).suffix.lower() == ".toml":
        return _read(Path(board))
    if Path(board).name == BOARD_FILE:
        return read_board(Path(board))[0]
    if str(board).lower() not in boards():
        raise BitmillError(
            f"there is no board '{board}'. Choose {', '.join(boards())}, or give a .toml "
            "file that describes your own."
        )
    return boards()[str(board).lower()]


def _read(path: Path) -> Board:
    if not path.is_file():
        raise BitmillError(f"there is no board file '{path}'.")
    fields = read_toml(path)
    check_keys(fields, Board.model_fields, "board")
    try:
        board = Board.model_validate(fields)
        check_part(board)
        return board
    except pydantic.ValidationError as error:
        raise BitmillError(f"'{path}' does not describe a board: {first_problem(error)}.") from None
