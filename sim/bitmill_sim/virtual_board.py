"""A board's top level in Verilator, behind a pseudo-terminal."""

import os
import subprocess
import tty
from importlib import resources
from pathlib import Path

from bitmill.arguments import checked
from bitmill.closing import Closing
from bitmill.errors import BitmillError
from bitmill_boards import pll, sources
from bitmill_boards.folder import BoardDesign
from bitmill_sim import netlist as synthesized
from bitmill_sim.executable import verilate

MOST_FAULTS = 0.01

_MAIN = "virtual_board.cpp"


class VirtualBoard(Closing):
    """A programmed board, with its UART on `port`. Only the PLL is replaced, by a wire.

    Parameters
    ----------
    design
        A folder from `generate`, for a board with a UART.
    faults
        The share of bytes, in each direction, that are lost or have a bit flipped.
    netlist
        Simulate what Yosys makes of the Verilog, with its models of the family's cells.
    """

    @checked
    def __init__(
        self, design: str | Path, *, faults: float = 0.0, seed: int = 0, netlist: bool = False
    ) -> None:
        target = BoardDesign.load(design)
        board = target.board
        if board.host != "uart":
            raise BitmillError(
                f"board '{board.name}' has no serial link to simulate. Use --on sim instead."
            )
        if not 0 <= faults <= MOST_FAULTS:
            raise BitmillError(f"the share of damaged bytes must be from 0 to {MOST_FAULTS}.")
        verilog = target.read(sources.TOP_FILE) | {sources.PLL_FILE: pll.NO_PLL.encode()}
        options: list[str] = []
        if netlist:
            verilog, options = synthesized.with_cell_models(target, verilog)
        main = resources.files("bitmill_sim").joinpath(_MAIN).read_bytes()
        executable = verilate(sources.TOP, verilog | {_MAIN: main}, options)

        # Holding the host's end open keeps the terminal alive from one host to the next.
        board_end, self._host_end = os.openpty()
        tty.setraw(self._host_end)
        os.set_blocking(board_end, False)
        self.port = os.ttyname(self._host_end)
        settings = board_end, board.clock_mhz * 1e6 / board.baud, faults, seed % 2**30
        self._process = subprocess.Popen(
            [executable, *map(str, settings)],
            pass_fds=[board_end],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        os.close(board_end)
        assert self._process.stdout is not None
        try:
            if not self._process.stdout.readline():
                self.wait()
        except BaseException:
            self.close()
            raise

    def wait(self) -> None:
        """Serve hosts until interrupted."""
        status = self._process.wait()
        raise BitmillError(f"the virtual board stopped unexpectedly, with status {status}.")

    def close(self) -> None:
        if self._host_end >= 0:
            with self._process:
                self._process.kill()
            os.close(self._host_end)
            self._host_end = -1
