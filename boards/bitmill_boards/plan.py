"""Choosing a design for a board, and what to expect of it there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bitmill.arguments import checked
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill_boards import link
from bitmill_boards.board import Board
from bitmill_boards.catalogue import boards, find_board
from bitmill_hw import area, fabric, sizing
from bitmill_hw.budget import Budget, OverBudget
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.design import Array, Backing, Design

PYNQ_MEMORY_BYTES = 1 << 26
"""Half of the contiguous memory that PYNQ's image sets aside."""

_LINK_LUTS = 420
_PYNQ_SHELL = fabric.Area(luts=5_000, multipliers=0, blocks=8, memory_kib=16)
"""An allowance for Vivado's DMA engine and interconnects."""
_PYNQ_BYTES_A_CYCLE = 8


def shell(board: Board) -> fabric.Area:
    """What the board's top level takes, beside the accelerator."""
    if board.host == "pynq":
        return _PYNQ_SHELL
    kind = fabric.FABRICS[board.family]
    luts, buffer = round(kind.logic_share * _LINK_LUTS), fabric.Ram(2 * board.frame_bytes, 8, 8)
    if buffers_in_luts(board):
        return fabric.Area(luts + kind.ram_luts(buffer), 0, 0, 0)
    return fabric.Area(luts, 0, 0, 0) + fabric.ram_area(kind, buffer)


def buffers_in_luts(board: Board) -> bool:
    """Whether the link's buffer is so small that a block RAM would be wasted on it."""
    kind = fabric.FABRICS[board.family]
    return kind.lut_ram_bits > 0 and 2 * 8 * board.frame_bytes <= kind.block_bits // 4


def budget(board: Board) -> Budget:
    """What is left for the accelerator, with room to route."""
    taken = shell(board)
    backing = None
    if board.host == "pynq":
        backing = Backing(kind="axi", words=PYNQ_MEMORY_BYTES * 8 // board.bus_bits)
    elif board.spram_kib:
        backing = Backing(kind="internal", words=board.spram_kib * 8192 // board.bus_bits)
    return Budget(
        family=board.family,
        luts=max(1, int(board.luts * board.fill) - taken.luts),
        memory_kib=(board.block_rams - taken.blocks)
        * fabric.FABRICS[board.family].block_bits
        / 8192,
        multipliers=board.multipliers,
        bus_bits=board.bus_bits,
        backing=backing,
    )


def size_for(
    board: Board, models: Sequence[Model] = (), array: Array | None = None, *, latency: bool = False
) -> Design:
    """The fastest design that fits. A refusal gives the numbers, and a board that would do."""
    try:
        return sizing.size_design(models, array, budget(board), latency=latency)
    except OverBudget as refusal:
        others = (other for other in boards().values() if other.name != board.name)
        roomier = next((other for other in others if _holds(other, models, array, latency)), None)
        advice = "Try a smaller network, or --board generic --external-memory."
        if roomier:
            advice = f"It fits on --board {roomier.name}."
        raise BitmillError(
            f"this does not fit on board '{board.name}': {refusal.reason}.\n{advice}"
        ) from None


@checked
def fit_check(board: str | Path | Board) -> Callable[[Model], None]:
    """A function that refuses a model which does not fit, for `bitmill.train.fit` to call."""
    found = find_board(board)

    def check(model: Model) -> None:
        size_for(found, [model])

    return check


def _holds(board: Board, models: Sequence[Model], array: Array | None, latency: bool) -> bool:
    try:
        sizing.size_design(models, array, budget(board), latency=latency)
    except OverBudget:
        return False
    return True


def modelled_area(board: Board, design: Design) -> fabric.Area:
    """Of the whole top level."""
    return area.estimate(design) + shell(board)


@dataclass(frozen=True)
class Rates:
    """Modelled, for a long run."""

    cycles_per_frame: float
    frames_per_second: float
    """Of the accelerator, if the host keeps it fed."""
    link_frames_per_second: float
    """The most that the host link can carry."""


def rates(board: Board, design: Design, model: Model) -> Rates:
    program, hertz = compile_model(model, design), board.clock_mhz * 1e6
    sent, received = (
        sum(packed.size for packed in tensors.values())
        for tensors in (program.inputs, program.outputs)
    )
    if board.host == "pynq":
        seconds = max(sent, received) / _PYNQ_BYTES_A_CYCLE / hertz
    else:
        seconds = link.seconds_to_move(board, sent, received)
    return Rates(program.frame_cycles, hertz / program.frame_cycles, program.batch / seconds)
