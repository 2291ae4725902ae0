"""Choosing a design for a board, and what to expect of it there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bitmill.arguments import checked
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill_boards import links, memories
from bitmill_boards.board import Board
from bitmill_boards.catalogue import find_board
from bitmill_hw import area, sizing
from bitmill_hw.budget import Budget, OverBudget
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.design import Array, Design

_ALTERNATIVES = "icebreaker", "tang-primer-20k", "arty-a7-35", "ulx3s-85f", "pynq-z2"
"""Common boards, from small to large, that a refusal may suggest."""


def budget(board: Board) -> Budget:
    """What is left for the accelerator, with room to route."""
    memory = memories.of(board)
    taken = links.of(board).area() + memory.area()
    blocks = max(0, board.block_rams - taken.blocks)
    return Budget(
        family=board.family,
        luts=max(1, int(board.luts * board.fill) - taken.luts),
        memory_kib=blocks * area.FABRICS[board.family].block_bits / 8192,
        multipliers=board.multipliers,
        bus_bits=board.bus_bits,
        backing=memory.backing(),
    )


def size_for(
    board: Board, models: Sequence[Model] = (), array: Array | None = None, *, latency: bool = False
) -> Design:
    """The fastest design that fits. A refusal gives the numbers, and a board that would do."""
    try:
        return sizing.size_design(models, array, budget(board), latency=latency)
    except OverBudget as refusal:
        others = (find_board(name) for name in _ALTERNATIVES if name != board.name)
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


def modelled_area(board: Board, design: Design) -> area.Area:
    """Of the whole top level."""
    return area.estimate(design) + links.of(board).area() + memories.used_by(board, design).area()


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
        sum(tensor.beats for tensor in tensors) * design.bus_bits // 8
        for tensors in (program.job.inputs.values(), program.job.outputs)
    )
    seconds = links.of(board).seconds_to_move(sent, received)
    return Rates(program.frame_cycles, hertz / program.frame_cycles, design.batch / seconds)
