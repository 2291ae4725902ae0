"""A board's top level in Verilator, with models of its wire and its memory on its pins."""

import os
import select
import socket
import subprocess
import tty
from contextlib import ExitStack
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from bitmill.errors import BitmillError
from bitmill.support.arguments import checked
from bitmill.support.closing import Closing
from bitmill_boards import memories, pll, sources
from bitmill_boards.board import Board
from bitmill_boards.folder import BoardDesign
from bitmill_boards.links.base import PacketLink
from bitmill_boards.links.ethernet import UDP_PORT
from bitmill_boards.memories.sdram import SdramMemory
from bitmill_sim import netlist as synthesized
from bitmill_sim.executable import verilate

MOST_FAULTS = 0.01


class _Model(NamedTuple):
    """What one of the C++ models needs, when it is built and when it runs."""

    options: list[str]
    settings: dict[str, float]


class VirtualBoard(Closing):
    """A programmed board on `port`: a pseudo-terminal, or a ``udp://`` address on loopback.

    Only the PLL is replaced, by a wire. Its clock rests while no packet is under way.

    Parameters
    ----------
    design
        A folder from `generate`, for a board with a UART or Ethernet.
    faults
        The share of bytes, in each direction, that are lost or have a bit flipped. On Ethernet,
        such a byte's whole packet may be lost, repeated or overtaken instead.
    netlist
        Simulate what Yosys makes of the Verilog, with its models of the family's cells.
    round_trip
        The seconds that a host and its cables add. The default is 1 ms for USB, and 0.2 ms for
        Ethernet. With 0, the simulation is much quicker.
    frames
        The descriptor of a TAP device, to carry an Ethernet board's frames. `port` is then the
        board's own address.
    stuck_bits
        A mask of the SDRAM's data lines that are stuck high.
    """

    @checked
    def __init__(
        self,
        design: str | Path,
        *,
        faults: float = 0.0,
        seed: int = 0,
        netlist: bool = False,
        round_trip: float | None = None,
        frames: int | None = None,
        stuck_bits: int = 0,
    ) -> None:
        target = BoardDesign.load(design)
        board, link = target.board, target.shell
        if target.standalone:
            raise BitmillError(
                f"'{design}' is a stand-alone design, which serves no host. Show it some images: "
                "`bitmill virtual-board DESIGN --inputs IMAGES`, or bitmill_sim.power_up."
            )
        if not isinstance(link, PacketLink):
            raise BitmillError(
                f"board '{board.name}' has no wire to simulate. Use --on sim instead."
            )
        if not 0 <= faults <= MOST_FAULTS:
            raise BitmillError(f"the share of damaged bytes must be from 0 to {MOST_FAULTS}.")
        round_trip = link.round_trip_seconds if round_trip is None else round_trip
        if not 0 <= round_trip <= 1:
            raise BitmillError("a round trip takes from 0 to 1 second.")
        # Once the board alone holds its end of the wire, a host sees at once if it stops.
        with ExitStack() as stack, ExitStack() as its_end:
            self.port, wire = (_ethernet if board.host == "ethernet" else _serial)(
                board, frames, stack, its_end
            )
            memory = memory_model(target, stuck_bits)
            executable = _build(target, netlist, wire.options + memory.options)
            settings = {"mhz": board.clock_mhz, "faults": faults, "seed": seed % 2**30}
            settings |= {"round_trip": 1e9 * round_trip} | wire.settings | memory.settings
            self._process = stack.enter_context(
                subprocess.Popen(
                    [executable, *(f"{name}={value}" for name, value in settings.items())],
                    pass_fds=[int(settings["descriptor"])],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            stack.callback(self._process.kill)
            assert self._process.stdout is not None
            self._said = self._process.stdout
            if (said := self._said.readline()) != "ready\n":
                raise self._stopped(said)
            self._resources = stack.pop_all()

    def wait(self) -> None:
        """Serve hosts until interrupted, or until the board breaks a rule of its wire or memory."""
        raise self._stopped(self._said.read())

    def close(self) -> None:
        """Stop the board. Raises if it had stopped by itself, unless `wait` has said so."""
        with self._resources:
            # One that has broken a rule says so before it lets go of its wire.
            ended = self._process.returncode is None and select.select([self._said], [], [], 0)[0]
            if ended and (said := self._said.read()):
                raise self._stopped(said)

    def _stopped(self, said: str) -> BitmillError:
        status = self._process.wait()
        return BitmillError(
            f"the virtual board stopped: {said.strip() or f'its status is {status}'}."
        )


def _serial(
    board: Board, frames: int | None, stack: ExitStack, its_end: ExitStack
) -> tuple[str, _Model]:
    if frames is not None:
        raise BitmillError("only a design whose link is Ethernet takes frames.")
    # Holding the host's end open keeps the terminal alive from one host to the next.
    board_end, host_end = os.openpty()
    stack.callback(os.close, host_end)
    its_end.callback(os.close, board_end)
    tty.setraw(host_end)
    os.set_blocking(board_end, False)
    baud = board.bridge.nearest_baud(board.baud) if board.bridge else board.baud
    return os.ttyname(host_end), _Model(
        ["-CFLAGS", "-DSERIAL"], {"descriptor": board_end, "baud": baud}
    )


def _ethernet(
    board: Board, frames: int | None, stack: ExitStack, its_end: ExitStack
) -> tuple[str, _Model]:
    port, descriptor = f"udp://{board.ip}", frames
    if descriptor is None:
        server = its_end.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        server.bind(("127.0.0.1", 0))
        port, descriptor = "udp://{}:{}".format(*server.getsockname()), server.fileno()
    os.set_blocking(descriptor, False)
    addresses = {"ip": int(board.ip), "port": UDP_PORT, "frames": int(frames is not None)}
    return port, _Model(["-CFLAGS", "-DRGMII"], {"descriptor": descriptor, **addresses})


def memory_model(target: BoardDesign, stuck_bits: int) -> _Model:
    memory = memories.used_by(target.board, target.design)
    if not isinstance(memory, SdramMemory):
        return _Model([], {})
    wired = " ".join(f"-D{name.upper()}" for name in memory.ports())
    return _Model(
        ["--pins-inout-enables", "-CFLAGS", f"-DSDRAM {wired}"],
        {
            "clock_delay": memory.clocking.delay_ns, "column_bits": memory.geometry.column_bits,
            "data_bits": memory.geometry.data_bits, "stuck": stuck_bits,
        },
    )  # fmt: skip


def _build(target: BoardDesign, netlist: bool, options: list[str]) -> Path:
    verilog = target.read(sources.TOP_FILE) | {sources.PLL_FILE: pll.NO_PLL.encode()}
    if netlist:
        verilog, more = synthesized.with_cell_models(target, verilog)
        options = [*options, *more, "-DNETLIST"]
    folder = resources.files("bitmill_sim") / "board_models"
    models = {file.name: file.read_bytes() for file in sorted(folder.iterdir(), key=str)}
    return verilate(sources.TOP, verilog | models, options)
