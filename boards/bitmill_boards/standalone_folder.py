"""Sizing a stand-alone design for its model, and writing its folder."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from bitmill.batches import crop_of, picture_shape
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.support import files
from bitmill.support.arguments import checked
from bitmill_boards import families, folder, plan, sources, top
from bitmill_boards.board import Board
from bitmill_boards.catalogue import find_board
from bitmill_boards.standalone import module, stored
from bitmill_boards.standalone.camera import Camera
from bitmill_boards.standalone.design import StandaloneDesign
from bitmill_boards.standalone.edges import Edges
from bitmill_boards.standalone.gateware.camera import FrontEnd
from bitmill_boards.standalone.image import image
from bitmill_boards.standalone.parameters import Pace, Standalone
from bitmill_boards.standalone.shell import StandaloneShell, camera_area, camera_queue
from bitmill_boards.standalone.stores import BitstreamStore, FlashStore
from bitmill_hw import area
from bitmill_hw import folder as core
from bitmill_hw.budget import Budget, OverBudget
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.design import Array, Design
from bitmill_hw.fabric import FABRICS, Area, ceil_div
from bitmill_hw.naming import DEFAULT_NAME, checked_name, renamed
from bitmill_hw.older import OlderDesign
from bitmill_hw.sizing import Progress

ModelPlace = Literal["flash", "bitstream"]

GENERIC_MHZ = 100.0
_GENERIC_ADDRESS = 1 << 20
_QUEUE_BLOCKS = 2
_CAMERA_MODULE = "bitmill_camera"


class _Generic:
    """The module alone, for a top level of the user's own."""

    def __init__(self, budget: Budget, clock_mhz: float | None, name: str) -> None:
        self._budget, self.name = budget, checked_name(name)
        self.clock_mhz = GENERIC_MHZ if clock_mhz is None else clock_mhz
        core.cycles_a_frame(self.clock_mhz, 1)  # refuses a clock that is none
        self.family, self.usual_place, self.address = budget.family, "bitstream", _GENERIC_ADDRESS

    def check_writable(self, output: Path, force: bool) -> None:
        core.check_writable(output, force, self.name)

    def around(self, standalone: Standalone) -> Area:
        return _module_area(standalone, self._budget)

    def size(self, standalone: Standalone, model: Model, fps: float | None, **goal: Any) -> Design:
        budget, taken = self._budget, self.around(standalone)
        left: dict[str, Any] = {}
        for name, unit in ("luts", "LUTs"), ("memory_kib", "KiB of block RAM"):
            if (limit := getattr(budget, name)) is not None:
                left[name] = limit - (need := getattr(taken, name))
                if left[name] <= 0:
                    raise OverBudget(
                        f"what surrounds the core, with the model {standalone.store}, needs about "
                        f"{need:,.0f} {unit}, and the budget is {limit:,}"
                    )
        cycles = None if fps is None else core.cycles_a_frame(self.clock_mhz, fps)
        design = core.choose_design([model], budget=replace(budget, **left), cycles=cycles, **goal)
        return design.replace(name=self.name)

    def write(self, made: StandaloneDesign, contents: dict[str, str | bytes]) -> None:
        standalone, output = made.standalone, made.folder
        if camera := standalone.camera:
            front = FrontEnd(camera, standalone.format.shape, camera_queue(standalone, camera))
            text = renamed(top.own_modules(front, _CAMERA_MODULE), self.name)
            contents = contents | {renamed(sources.CAMERA_FILE, self.name): text}
        contents = contents | core.design_files(made.design)
        stale = [*core.verilog_paths(output), *folder.stale_paths(output)]
        files.write_all({output / name: content for name, content in contents.items()}, stale)


class _OnBoard:
    """The module in a board's top level."""

    name = DEFAULT_NAME

    def __init__(self, board: str | Path | Board, luts: int | None, **options: Any) -> None:
        found = find_board(board)
        host = "uart" if found.pins and found.pins.tx else None
        self._board = found = folder.configured(found, host=host, **options)
        self._asked_as, self._luts, self.clock_mhz = folder.option(board), luts, found.clock_mhz
        self.family, self.usual_place = found.family, "flash" if found.flash else "bitstream"
        past_bitstream = ceil_div(families.of(found).longest_bitstream(found), 1 << 20) << 20
        self.address = (found.flash and found.flash.address) or past_bitstream

    def check_writable(self, output: Path, force: bool) -> None:
        folder.check_writable(output, force)

    def around(self, standalone: Standalone) -> Area:
        return StandaloneShell(self._board, standalone).area()

    def size(self, standalone: Standalone, model: Model, fps: float | None, **goal: Any) -> Design:
        board, blocks = self._board, self.around(standalone).blocks
        if blocks >= board.block_rams:
            in_bitstream = isinstance(standalone.store, BitstreamStore)
            raise BitmillError(
                f"this does not fit on board '{board.name}': with the model {standalone.store}, "
                f"what surrounds the core needs {blocks} block RAMs of {board.block_rams}.\nTry "
                + ("--model-in flash." if in_bitstream and board.flash else "a smaller network.")
            )
        return plan.size_for(
            board, [model], fps=fps, luts=self._luts,
            shell=lambda board: StandaloneShell(board, standalone), **goal,
        )  # fmt: skip

    def write(self, made: StandaloneDesign, contents: dict[str, str | bytes]) -> None:
        target = folder.BoardDesign(made.folder, self._board, made.design, made.standalone)
        folder.write_files(target, self._asked_as, contents)


@checked
def generate_standalone(
    output: str | Path,
    board: str | Path | Board | Budget,
    model: Model,
    array: Array | str | None = None,
    *,
    model_in: ModelPlace | None = None,
    camera: str | None = None,
    crop: str | None = None,
    latency: bool = False,
    fps: float | None = None,
    luts: int | None = None,
    older: str | Path | None = None,
    clock_mhz: float | None = None,
    baud: int | None = None,
    name: str | None = None,
    force: bool = False,
    progress: Callable[[Progress], None] | None = None,
) -> StandaloneDesign:
    """Write a design that holds `model` and needs no host. Other keywords are as for `generate`.

    Parameters
    ----------
    board
        As for `generate`. Given a `bitmill_hw.Budget`, or ``generic``, only the module is written.
    model_in
        ``flash`` or ``bitstream``. The default is the board's flash, if it has one.
    camera, crop
        Add a front end for ``WIDTHxHEIGHT:FORMAT``, which looks at ``WIDTHxHEIGHT+LEFT+TOP``.
    name
        Without a board, what the modules and files begin with.
    """
    old = None if older is None else OlderDesign(older)
    given = {"model_in": model_in, "camera": camera, "crop": crop}
    asked = stored.asked(older) if older else {}
    if camera:
        asked.pop("crop", None)
    asked |= {option: value for option, value in given.items() if value is not None}
    place: _Generic | _OnBoard
    if isinstance(board, Budget) or board == "generic":
        if baud is not None:
            raise BitmillError("--baud needs a board: `bitmill boards` lists them.")
        budget = board if isinstance(board, Budget) else old.budget if old else Budget()
        name = (old.name if old else DEFAULT_NAME) if name is None else name
        place = _Generic(replace(budget, luts=luts or budget.luts), clock_mhz, name)
    elif name is not None:
        raise BitmillError("--name is for --board generic.")
    else:
        place = _OnBoard(board, luts, clock_mhz=clock_mhz, baud=baud)
    edges, output = Edges(model), Path(output)
    in_flash = asked.get("model_in", place.usual_place) == "flash"
    # An iCE40 has no cell to spare, and its core is too slow to gain from faster edges.
    frugal, frame_bits = place.family == "ice40", edges.format.samples * edges.format.code_bits
    standalone = Standalone(
        format=edges.format,
        store=FlashStore(address=place.address) if in_flash else BitstreamStore(),
        clock_mhz=place.clock_mhz,
        digit_bits=1 if frugal else 4,
        queue_bits=0
        if frugal
        else min(frame_bits, _QUEUE_BLOCKS * FABRICS[place.family].block_bits),
        camera=_camera(asked, edges),
        image_bytes=edges.weight_bytes,
    )
    goal = {"array": Array.parse(array) if isinstance(array, str) else array, "older": old}
    with files.reserved(output):
        place.check_writable(output, force)
        files.refuse_overwrite(*(output / x for x in stored.names(place.name)), force=force)
        # What surrounds the core depends on its program, and may turn out to need more room.
        while True:
            room = place.around(standalone)
            design = place.size(
                standalone, edges.core_model, fps, latency=latency, progress=progress, **goal
            )
            program = compile_model(edges.core_model, design)
            contents, pace = image(edges, program, standalone), Pace.of(program)
            pace = pace.model_copy(update={"steady": pace.steady and standalone.pace.steady})
            standalone = standalone.model_copy(update={"pace": pace, "image_bytes": len(contents)})
            if place.around(standalone).blocks <= room.blocks:
                break
        made = StandaloneDesign(output, design, standalone)
        text = top.own_modules(module.StandaloneModule(design, standalone, contents), module.NAME)
        own: dict[str, str | bytes] = {
            made.module_path.name: renamed(text, design.name),
            made.image_path.name: contents,
            core.STANDALONE_FILE: stored.to_json(standalone, design, asked),
        }
        place.write(made, own)
    return made


def modelled_area(made: StandaloneDesign) -> Area:
    """Return the modelled area of all that the folder holds."""
    design = made.design
    if (made.folder / core.BOARD_FILE).exists():
        return folder.BoardDesign.load(made.folder).modelled_area()
    ports = Budget(design.family, bus_bits=design.bus_bits)
    return area.estimate(design) + _module_area(made.standalone, ports)


def _module_area(standalone: Standalone, budget: Budget) -> Area:
    fabric, camera = FABRICS[budget.family], standalone.camera
    front = camera_area(standalone, camera, fabric) if camera else Area(0)
    return module.area(standalone, fabric, budget.bus_bits) + front


def _camera(asked: dict[str, str], edges: Edges) -> Camera | None:
    if "camera" not in asked:
        if "crop" in asked:
            raise BitmillError("--crop is a window in a camera's frames. Give --camera too.")
        return None
    shape = picture_shape(edges.model, "a camera")
    return Camera.parse(asked["camera"], asked.get("crop"), shape, crop_of(edges.model))
