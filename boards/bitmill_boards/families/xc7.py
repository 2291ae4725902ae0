"""Xilinx 7 series. Yosys can synthesize for it, and only Vivado can place and route."""

from collections.abc import Iterator, Mapping
from importlib import resources
from itertools import product
from string import Template
from typing import ClassVar

from amaranth import Const, Instance, Value

from bitmill_boards.board import Board
from bitmill_boards.families.base import Family, Flow, PllSetting
from bitmill_boards.pins import Pin, Port

SCRIPT_FILE = "vivado.tcl"

_SLOWEST_PLL_INPUT_MHZ = 19
_REFERENCE_VOLTS = {"SSTL135": 0.675, "SSTL15": 0.75}
"""For an oscillator that shares a bank with DDR3."""


class _Script(Template):
    delimiter = "@"


def vivado_script(name: str, **values: object) -> str:
    """Return one of the templates, filled in."""
    templates = resources.files("bitmill_boards") / "templates"
    finish = (templates / "finish.tcl").read_text().rstrip()
    return _Script((templates / f"{name}.tcl").read_text()).substitute(values, finish=finish)


class Xc7(Family):
    constraints_file, bitstream_file = "bitmill.xdc", "bitmill.bit"
    defaults: ClassVar = {"clock_mhz": 100, "fill": 0.7}

    def pll_settings(self, board: Board) -> Iterator[PllSetting]:
        """List the settings within the ranges of the slowest speed grade.

        Only an MMCM takes a slow oscillator.
        """
        ports = {
            "CLKIN1": "oscillator", "CLKOUT0": "unbuffered", "LOCKED": "locked",
            "CLKFBOUT": "feedback", "CLKFBIN": "feedback", "RST": "1'b0", "PWRDWN": "1'b0",
        }  # fmt: skip
        before = "wire feedback, unbuffered;\n  BUFG buffer (.I(unbuffered), .O(clock));"
        if board.pins and board.pins.oscillator.negative:
            ports["CLKIN1"] = "single"
            before += "\n  wire single;"
            before += "\n  IBUFDS pair (.I(oscillator[0]), .IB(oscillator[1]), .O(single));"
        oscillator = board.oscillator_mhz
        period = {"CLKIN1_PERIOD": f"{1000 / oscillator:.3f}"}
        for reference, feedback, output in product(range(1, 11), range(2, 65), range(1, 129)):
            phase = oscillator / reference
            if _SLOWEST_PLL_INPUT_MHZ <= phase <= 450 and 800 <= (vco := phase * feedback) <= 1600:
                dividers = {
                    "DIVCLK_DIVIDE": reference, "CLKFBOUT_MULT": feedback, "CLKOUT0_DIVIDE": output,
                }  # fmt: skip
                yield PllSetting(vco / output, "PLLE2_BASE", period | dividers, ports, before)
        if 10 <= oscillator < _SLOWEST_PLL_INPUT_MHZ:
            # Its dividers count in eighths.
            for feedback, output in product(range(512, 15, -1), range(16, 1025)):
                if 600 <= (vco := oscillator * feedback / 8) <= 1200:
                    eighths = {"CLKFBOUT_MULT_F": feedback / 8, "CLKOUT0_DIVIDE_F": output / 8}
                    yield PllSetting(
                        8 * vco / output, "MMCME2_BASE", period | eighths, ports, before
                    )

    def flow(self, board: Board) -> Flow:
        # Flat, as Vivado has it: only then are a RAM's unused bits left out.
        return Flow("synth_xilinx -flatten -abc9 -nowidelut")

    def longest_bitstream(self, board: Board) -> int:
        return max(3 << 20, 75 * board.luts)  # small parts have the die of a larger one

    def configuration_clock(self, level: Value) -> Instance:
        low = dict.fromkeys(("CLK", "GSR", "GTS", "PACK", "USRCCLKTS"), 0)
        high = dict.fromkeys(("KEYCLEARB", "USRDONEO", "USRDONETS"), 1)
        tied = {f"i_{name}": Const(bit, 1) for name, bit in (low | high).items()}
        return Instance("STARTUPE2", i_USRCCLKO=level, **tied)

    def oscillator_pins(self, oscillator: Pin) -> tuple[Pin, ...]:
        if not oscillator.negative:
            return (oscillator,)
        return oscillator, Pin(site=oscillator.negative, attributes=oscillator.attributes)

    def place_pin(self, port: str, pin: Pin) -> list[str]:
        properties = {"PACKAGE_PIN": pin.site} | pin.attributes
        lines = [f"set_property {k} {v} [get_ports {{{port}}}]" for k, v in properties.items()]
        if volts := _REFERENCE_VOLTS.get(pin.attributes.get("IOSTANDARD", "")):
            bank = f"[get_iobanks -of_objects [get_package_pins {pin.site}]]"
            lines.append(f"set_property INTERNAL_VREF {volts} {bank}")
        return lines

    def constrain_timing(self, ports: Mapping[str, Port]) -> list[str]:
        """Vivado derives the PLL's clock from the oscillator's. The UART is asynchronous."""
        pins, mhz = ports["oscillator"]
        assert mhz is not None
        source = "oscillator[0]" if pins[1:] else "oscillator"
        lines = [f"create_clock -period {1000 / mhz:.3f} [get_ports {{{source}}}]"]
        for name, port in ports.items():
            if port.clock_mhz and name != "oscillator":
                lines += [
                    f"create_clock -period {1000 / port.clock_mhz:.3f} [get_ports {name}]",
                    f"set_clock_groups -asynchronous -group [get_clocks {name}]",
                    f"set_property CLOCK_DEDICATED_ROUTE FALSE [get_nets -of [get_ports {name}]]",
                ]
        lines += ["set_false_path -from [get_ports rx]"] * ("rx" in ports)
        return [*lines, "set_false_path -to [get_ports tx]"]

    def files(self, board: Board, ports: Mapping[str, Port], verilog: list[str]) -> dict[str, str]:
        script = vivado_script("uart", part=board.device, verilog=" ".join(verilog))
        return super().files(board, ports, verilog) | {SCRIPT_FILE: script}
