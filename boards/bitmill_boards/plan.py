"""Choosing a design for a board, and what to expect of it there."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.support.arguments import checked
from bitmill_boards import links, memories
from bitmill_boards.board import Board
from bitmill_boards.catalogue import find_board
from bitmill_boards.top import Shell
from bitmill_hw import area
from bitmill_hw.budget import Budget, OverBudget, TooSlow
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.design import Array, Design
from bitmill_hw.fabric import FABRICS, Area
from bitmill_hw.folder import choose_design, cycles_a_frame
from bitmill_hw.older import OlderDesign

_ALTERNATIVES = "icebreaker", "tang-primer-20k", "ulx3s-85f", "pynq-z2"
"""Common boards, from small to large, that a refusal may suggest."""
_MODEST_ARRAY = Array(rows=1, columns=8, lanes=16)
"""It shows that a board would do, more quickly than a search for that board's best."""
_XILINX_BLOCK_FILL = 0.95
"""Vivado may map a memory onto more blocks than the model does."""


ShellOf = Callable[[Board], Shell]
"""Gives what is to surround the core on a board: by default, its link."""


def budget(board: Board, luts: int | None = None, shell: ShellOf = links.of) -> Budget:
    """Return what is left for the accelerator, with room to route.

    `luts` limits the whole top level.
    """
    memory, fabric = memories.of(board), FABRICS[board.family]
    taken = shell(board).area() + memory.area()
    usable = int(board.block_rams * (_XILINX_BLOCK_FILL if board.family == "xc7" else 1))
    routable = int(board.luts * board.fill)
    return Budget(
        family=board.family,
        luts=max(1, min(routable, luts or board.luts) - taken.luts),
        memory_kib=max(0, usable - taken.blocks) * fabric.block_bits / 8192,
        multipliers=board.multipliers,
        bus_bits=board.bus_bits,
        backing=memory.backing(),
        routable=max(1, routable - taken.luts),
        ram_luts=int(board.luts * fabric.ram_share) - taken.ram_luts,
    )


def size_for(
    board: Board,
    models: Sequence[Model] = (),
    array: Array | None = None,
    *,
    fps: float | None = None,
    luts: int | None = None,
    older: OlderDesign | None = None,
    shell: ShellOf = links.of,
    **goal: Any,
) -> Design:
    """Return the fastest design that fits, or the smallest that reaches `fps`.

    The other keywords are those of `size_design`. A refusal gives the numbers, and a board that
    would do.
    """

    def sized(board: Board, array: Array | None) -> Design:
        cycles = None if fps is None else cycles_a_frame(board.clock_mhz, fps)
        room = budget(board, luts, shell)
        return choose_design(models, array, room, older, cycles=cycles, **goal)

    try:
        return sized(board, array)
    except TooSlow as refusal:
        rate = board.clock_mhz * 1e6 / refusal.cycles
        reason = f"the fastest design reaches {rate:,.1f} frames/s, of the {fps:,g} asked for"
    except OverBudget as refusal:
        reason = refusal.reason
    if budget(board, luts, shell) != budget(board, None, shell):
        taken = shell(board).area() + memories.of(board).area()
        raise BitmillError(
            f"this does not fit in {luts:,} LUTs of board '{board.name}', of which its link and "
            f"memory take {taken.luts:,}: {reason}.\nRaise --luts, or leave it out."
        )
    advice = "Try a smaller network, or --board generic --external-memory."
    if array:
        advice = "Leave --array out, to let the array be chosen."
    if fps:
        advice = "Try a lower --fps, or leave it out to get the fastest design."
    for other in _roomier(board):
        with suppress(BitmillError):
            sized(other, array or (None if fps or older else _MODEST_ARRAY))
            advice = f"It fits on --board {other.name}."
            break
    raise BitmillError(f"this does not fit on board '{board.name}': {reason}.\n{advice}")


def _roomier(board: Board) -> list[Board]:
    """Return the common boards that have clearly more logic or more memory. Each takes a search."""

    def sizes(board: Board) -> tuple[float, float]:
        has = budget(board)
        backed = has.backing.words * has.bus_bits / 8192 if has.backing else 0
        return has.luts or 0, (has.memory_kib or 0) + backed

    def has_more(other: Board) -> bool:
        return any(x > 1.25 * y for x, y in zip(sizes(other), sizes(board), strict=True))

    return list(filter(has_more, map(find_board, _ALTERNATIVES)))


@checked
def fit_check(board: str | Path | Board) -> Callable[[Model], None]:
    """Return a function for `bitmill.train.fit`, which refuses a model that does not fit."""
    found = find_board(board)

    def check(model: Model) -> None:
        size_for(found, [model])

    return check


def modelled_area(board: Board, design: Design, shell: ShellOf = links.of) -> Area:
    """Return the modelled area of the whole top level."""
    return area.estimate(design) + shell(board).area() + memories.used_by(board, design).area()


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
        sum(packed.size for packed in stream.values())
        for stream in (program.inputs, program.outputs)
    )
    seconds = links.of(board).seconds_to_move(sent, received)
    return Rates(program.frame_cycles, hertz / program.frame_cycles, program.batch / seconds)
