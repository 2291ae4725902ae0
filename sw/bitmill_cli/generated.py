"""What `bitmill generate` says of the design that it has written."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitmill_cli.common import print_json

if TYPE_CHECKING:
    from bitmill import Model
    from bitmill_boards import Board, BoardDesign, StandaloneDesign
    from bitmill_hw import Design
    from bitmill_hw.fabric import Area
    from bitmill_hw.sizing import Alternative


@dataclass
class Summary:
    folder: Path
    design: "Design"
    used: "Area"
    clock_mhz: float
    cycles: dict[str, float]
    """For a frame of each model."""
    board: "Board | None" = None
    link: str = "The host link"
    link_rates: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    more: dict[str, Any] = field(default_factory=dict)
    """For the JSON report."""

    def show(self, alternatives: Sequence["Alternative"], as_json: bool) -> None:
        from bitmill_hw import area

        # The search counts the core alone, and --luts counts what surrounds it too.
        around = self.used.luts - area.estimate(self.design).luts
        alternatives = [x._replace(luts=x.luts + around) for x in alternatives]
        (self._print_json if as_json else self._print)(alternatives)

    def _print_json(self, alternatives: Sequence["Alternative"]) -> None:
        design, hertz = self.design, 1e6 * self.clock_mhz
        speeds = {
            "clock_mhz": self.clock_mhz,
            "modelled_frames_per_second": {path: hertz / x for path, x in self.cycles.items()},
            "link_frames_per_second": self.link_rates,
        }
        print_json(
            {
                "design": self.folder,
                "verilog": self.folder / design.verilog_file,
                "hash": f"{design.hash:08x}",
                "board": self.board.name if self.board else "generic",
                "array": str(design.array),
                "units": list(design.units),
                "modelled_area": asdict(self.used),
                "modelled_cycles_per_frame": self.cycles,
                "alternatives": [x._asdict() for x in alternatives],
                **(speeds if self.board else {}),
                **self.more,
            }
        )

    def _print(self, alternatives: Sequence["Alternative"]) -> None:
        design, used, mhz = self.design, self.used, self.clock_mhz
        limit = f" of {self.board.luts:,}" if self.board else ""
        print(f"Wrote {self.folder / design.verilog_file}: {_description(design)}.")
        print(
            f"Modelled on {design.family}: {used.luts:,}{limit} LUTs, {used.memory_kib:,.0f} KiB "
            f"of block RAM, {_multipliers(used.multipliers)}."
        )
        for path, cycles in self.cycles.items():
            print(
                f"{path}: {cycles:,.0f} cycles a frame, or {_rate(mhz * 1e6 / cycles)} at "
                f"{mhz:g} MHz (modelled)."
            )
            if path in self.link_rates:
                print(f"  {self.link} allows {_rate(self.link_rates[path])}.")
        if alternatives:
            print("Smaller designs, which --luts or --fps can ask for:")
        for x in alternatives:
            rate = mhz * 1e6 / x.cycles_per_frame
            print(f"  {x.luts:,} LUTs, {_multipliers(x.multipliers)}: {_rate(rate)}")
        for note in self.notes:
            print(note)
        folder = shlex.quote(str(self.folder))
        if self.board and self.board.family == "xc7":
            print(f"Next: cd {folder} && vivado -mode batch -source vivado.tcl")
        elif self.board:
            print(f"Next: bitmill build {folder}")


def core(folder: Path, design: "Design", models: Mapping[str, "Model"], mhz: float) -> Summary:
    from bitmill_hw import area, compile_model

    cycles = {path: compile_model(x, design).frame_cycles for path, x in models.items()}
    return Summary(folder, design, area.estimate(design), mhz, cycles)


def hosted(made: "BoardDesign", models: Mapping[str, "Model"]) -> Summary:
    from bitmill_boards import plan

    board, design = made.board, made.design
    rates = {path: plan.rates(board, design, x) for path, x in models.items()}
    return Summary(
        made.folder, design, plan.modelled_area(board, design), board.clock_mhz,
        {path: rate.cycles_per_frame for path, rate in rates.items()}, board,
        link_rates={path: rate.link_frames_per_second for path, rate in rates.items()},
    )  # fmt: skip


def standalone(made: "StandaloneDesign", path: str, model: "Model") -> Summary:
    from bitmill_boards import BoardDesign
    from bitmill_boards.standalone_folder import modelled_area
    from bitmill_hw.folder import BOARD_FILE

    own, (height, width, channels) = made.standalone, made.standalone.format.shape
    cycles = max(made.compile(model).frame_cycles, own.format.samples)
    summary = Summary(made.folder, made.design, modelled_area(made), own.clock_mhz, {path: cycles})
    summary.more = {
        "module": made.module_path,
        "image": made.image_path,
        "flash_address": getattr(own.store, "address", None),
        "camera": own.camera and own.camera.model_dump(),
    }
    summary.notes.append(
        f"{made.module_path} takes frames of {width}x{height}x{channels} samples. It loads "
        f"{own.image_bytes:,} bytes of model {own.store}."
    )
    summary.notes += [f"The camera is {own.camera}."] * bool(own.camera)
    if (made.folder / BOARD_FILE).exists():
        target = BoardDesign.load(made.folder)
        summary.board = target.board
        summary.link = "The fastest pixel clock" if own.camera else "The UART"
        summary.link_rates = {path: 1 / target.shell.seconds_to_move(0, 0)}
    return summary


def _rate(frames: float) -> str:
    return f"{frames:{',.0f' if frames >= 10 else '.2g'}} frames/s"


def _multipliers(count: int) -> str:
    return f"{count} multiplier{'s' * (count != 1)}"


def _description(design: "Design") -> str:
    cores = [f"a {size} {title}" for title, size in design.core_sizes.items()]
    cores[0] += " (rows × columns × lanes)" * bool(design.bit_core)
    return " and ".join(filter(None, [", ".join(cores[:-1]), cores[-1]]))
