"""The link on a Zynq board that runs PYNQ: an AXI DMA engine, and a driver on its processor."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from amaranth.lib.wiring import In

from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill_boards import families, identity, sources
from bitmill_boards.families.xc7 import SCRIPT_FILE, vivado_script
from bitmill_boards.links import pynq_driver, pynq_file
from bitmill_boards.links.base import Connection, Link
from bitmill_boards.links.ssh import SshTransport
from bitmill_boards.top import core_signature
from bitmill_hw import verilog
from bitmill_hw.design import Design
from bitmill_hw.fabric import Area

_IO_PLL_MHZ = 1000
_SHELL = Area(luts=5_000, multipliers=0, blocks=8, memory_kib=16)
"""An allowance for Vivado's DMA engine and interconnects."""


class Pynq(Link):
    loads_the_bitstream = True

    def __str__(self) -> str:
        return "AXI DMA"

    def check(self) -> None:
        self._dividers()

    def sources(self) -> tuple[str, ...]:
        return sources.OVERLAY_FILE, SCRIPT_FILE

    def files(self, design: Design) -> dict[str, str]:
        board, (first, second) = self.board, self._dividers()
        script = vivado_script(
            "pynq", part=board.device, oscillator=f"{board.oscillator_mhz:g}",
            clock=f"{board.clock_mhz:g}", multiplier=round(_IO_PLL_MHZ / board.oscillator_mhz),
            first_divider=first, second_divider=second, bus_bits=design.bus_bits,
            external_memory=int(design.has_axi_master),
        )  # fmt: skip
        return {
            SCRIPT_FILE: script,
            sources.OVERLAY_FILE: _overlay(design) + identity.VERILOG,
        }

    def host_files(self, design: Design, models: Sequence[Model]) -> dict[str, str]:
        return {sources.DRIVER_FILE: pynq_file.driver_file(self.board, design, models)}

    def area(self) -> Area:
        return _SHELL

    def seconds_to_move(self, sent: float, received: float) -> float:
        return max(sent, received) * 8 / self.board.bus_bits / (1e6 * self.board.clock_mhz)

    def connect(self, port: str | None, folder: Path, design: Design) -> Connection:
        if port is None and not importlib.util.find_spec("pynq"):
            raise BitmillError(
                f"board '{self.board.name}' is driven by its own processor. Give --port "
                "ssh://USER@HOST."
            )
        bitstream = folder / families.of(self.board).bitstream_file
        for path in bitstream, folder / sources.HANDOFF_FILE:
            if not path.is_file():
                raise BitmillError(
                    f"'{path}' is missing. In '{folder}', run: "
                    f"vivado -mode batch -source {SCRIPT_FILE}"
                )
        if port is None:
            return _OnTheBoard(bitstream, pynq_file.settings(self.board, design))
        return SshTransport(port, folder, bitstream)

    def _dividers(self) -> tuple[int, int]:
        """Return the two that make the board's clock from the I/O PLL that PYNQ boots with."""
        mhz, pairs = self.board.clock_mhz, product(range(1, 64), repeat=2)
        second, first = min(pairs, key=lambda pair: abs(_IO_PLL_MHZ / (pair[0] * pair[1]) - mhz))
        if abs((nearest := _IO_PLL_MHZ / (first * second)) - mhz) > 1e-3:
            raise BitmillError(
                f"board '{self.board.name}' divides {_IO_PLL_MHZ:,} MHz by a whole number, and "
                f"cannot make {mhz:g} MHz. The nearest clock is {nearest:.3f}."
            )
        return first, second


@contextmanager
def _as_bitmill_errors() -> Iterator[None]:
    try:
        yield
    except pynq_driver.DriverError as error:
        raise BitmillError(str(error)) from None


class _OnTheBoard(pynq_driver.Accelerator):
    """The driver in this process, where bitmill itself runs on the board."""

    retries, simulated_cycles = 0, None
    __init__ = _as_bitmill_errors()(pynq_driver.Accelerator.__init__)
    read = _as_bitmill_errors()(pynq_driver.Accelerator.read)
    exchange = _as_bitmill_errors()(pynq_driver.Accelerator.exchange)


def _overlay(design: Design) -> str:
    """Return the core with the clock and reset that IP integrator expects.

    It infers buses by name.
    """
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
    nets = {"clk": "aclk", "rst": "!aresetn"} | {x: x for x in ports} | {"s_axi_rdata": "register"}
    header, body = (
        ",\n    ".join(x) for x in (declarations, [f".{k}({v})" for k, v in nets.items()])
    )
    return f"""module {sources.OVERLAY} (
    {header}
);
  wire [31:0] register, identity;
  reg identifying;
  {identity.MODULE} stamp (.value(identity));
  always @(posedge aclk)
    if (s_axi_arvalid && s_axi_arready) identifying <= s_axi_araddr == {identity.ADDRESS};
  assign s_axi_rdata = identifying ? identity : register;
  {verilog.TOP} core (
    {body}
  );
endmodule
"""
