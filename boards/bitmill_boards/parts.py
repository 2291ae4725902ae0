"""The FPGAs that the tools know, and what each holds."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

from bitmill_hw.design import Family


@dataclass(frozen=True)
class Part:
    """The devices that share a die and its data-sheet resources."""

    family: Family
    name: str
    devices: str
    """A regular expression for the names that the place-and-route tool takes."""
    luts: int
    block_rams: int
    multipliers: int = 0
    packages: str = ""
    """Its packages, separated by spaces. A Xilinx part has its package in its name."""
    spram_kib: int = 0
    die: str | None = None
    """A larger part with the same die, all of which the open tools will use."""


RESOURCES = ("luts", "block_rams", "multipliers", "spram_kib")

_ICE40_1K = "cb81 cb121 cb132 cm36 cm49 cm81 cm121 qn84 swg16tr tq144 vq100"
_ICE40_4K = "bg121 cb132 cm81 cm121 cm225 tq144"
_ICE40_8K = "bg121 cb132 cm81 cm121 cm225 ct256 " + " ".join(f"{p}:4k" for p in _ICE40_4K.split())
_ECP5_25 = "CABGA256 CABGA381 CSFBGA285 TQFP144"
_ECP5_85 = "CABGA381 CABGA554 CABGA756 CSFBGA285"
_ECP5_SPEEDS = ("6", "7", "8")


def _ecp5(size: int, luts: int, block_rams: int, multipliers: int, packages: str) -> Part:
    return Part("ecp5", f"{size}k", f"(um-|um5g-)?{size}k", luts, block_rams, multipliers, packages)


def _gowin(series: str, size: int, luts: int, block_rams: int, multipliers: int, dies: str) -> Part:
    devices = rf"{series}-[LUZ][VX]{size}C?[A-Z]{{2}}\d+[A-Z]*(C\d/I\d|ES|A\d|I\d)"
    return Part("gowin", dies.split()[0], devices, luts, block_rams, multipliers, dies)


def _xc7(name: str, luts: int, block_rams: int, multipliers: int) -> Part:
    devices = rf"(?i)xc7{name}[a-z]{{3,5}}\d+-[123][a-z]*"
    return Part("xc7", f"xc7{name}", devices, luts, block_rams, multipliers)


PARTS = (
    Part("ice40", "hx1k", "(hx|lp)1k", 1280, 16, 0, _ICE40_1K),
    Part("ice40", "hx4k", "(hx|lp)4k", 3520, 20, 0, _ICE40_4K, die="hx8k"),
    Part("ice40", "hx8k", "(hx|lp)8k", 7680, 32, 0, _ICE40_8K),
    Part("ice40", "u4k", "u4k", 3520, 20, 4, "sg48"),
    Part("ice40", "up3k", "up3k", 2800, 20, 4, "sg48 uwg30", 128, die="up5k"),
    Part("ice40", "up5k", "up5k", 5280, 30, 8, "sg48 uwg30", 128),
    Part("ecp5", "12k", "12k", 12_096, 32, 28, _ECP5_25, die="25k"),
    _ecp5(25, 24_288, 56, 28, _ECP5_25),
    _ecp5(45, 43_848, 108, 72, f"{_ECP5_25} CABGA554"),
    _ecp5(85, 83_640, 208, 156, _ECP5_85),
    _gowin("GW1N", 1, 1152, 4, 0, "GW1N-1"),
    _gowin("GW1NR?", 4, 4608, 10, 16, "GW1N-4"),
    _gowin("GW1NSE?R?", 4, 4608, 10, 16, "GW1NS-4"),
    _gowin("GW1NR?", 9, 8640, 26, 20, "GW1N-9C GW1N-9"),
    _gowin("GW2AN?R?", 18, 20_736, 46, 48, "GW2A-18C GW2A-18"),
    _xc7("a12t", 8000, 40, 40),
    _xc7("a15t", 10_400, 50, 45),
    _xc7("a25t", 14_600, 90, 80),
    _xc7("a35t", 20_800, 100, 90),
    _xc7("a50t", 32_600, 150, 120),
    _xc7("a75t", 47_200, 210, 180),
    _xc7("a100t", 63_400, 270, 240),
    _xc7("a200t", 134_600, 730, 740),
    _xc7("s6", 3750, 10, 10),
    _xc7("s15", 8000, 20, 20),
    _xc7("s25", 14_600, 90, 80),
    _xc7("s50", 32_600, 150, 120),
    _xc7("s75", 48_000, 180, 140),
    _xc7("s100", 64_000, 240, 160),
    _xc7("k70t", 41_000, 270, 240),
    _xc7("k160t", 101_400, 650, 600),
    _xc7("k325t", 203_800, 890, 840),
    _xc7("k410t", 254_200, 1590, 1540),
    _xc7("vx485t", 303_600, 2060, 2800),
    _xc7("vx690t", 433_200, 2940, 3600),
    _xc7("z007s", 14_400, 100, 66),
    _xc7("z010", 17_600, 120, 80),
    _xc7("z014s", 40_600, 214, 170),
    _xc7("z015", 46_200, 190, 160),
    _xc7("z020", 53_200, 280, 220),
    _xc7("z030", 78_600, 530, 400),
    _xc7("z035", 171_900, 1000, 900),
    _xc7("z045", 218_600, 1090, 900),
)


def find(family: str, device: str) -> Part | None:
    return next((p for p in PARTS if p.family == family and re.fullmatch(p.devices, device)), None)


def unknown(family: str, device: str) -> str:
    """Say that there is no such part, and which there are."""
    names = ", ".join(part.name for part in PARTS if part.family == family)
    if not names:
        return f"there is no family '{family}'. Choose {', '.join(get_args(Family))}"
    whole = "a whole part number of " if family in ("gowin", "xc7") else ""
    return f"the {family} tools have no device '{device}'. Give {whole}{names}"


def problem(
    family: str, device: str, package: str | None, speed: str | None, claims: Mapping[str, int]
) -> str | None:
    """Say why no such part exists, or which of `RESOURCES` is more than it has."""
    part = find(family, device)
    if part is None:
        return unknown(family, device)
    if part.packages and package not in part.packages.split():
        choices = ", ".join(part.packages.split())
        return f"device '{device}' has no package '{package}'. Choose {choices}"
    speeds = _ECP5_SPEEDS[-1:] if device.startswith("um5g") else _ECP5_SPEEDS
    if family == "ecp5" and speed not in (None, *speeds):
        return f"device '{device}' has no speed '{speed}'. Choose {', '.join(speeds)}"
    die = next(other for other in PARTS if other.name == (part.die or part.name))
    for name, claimed in claims.items():
        if claimed > (limit := getattr(die, name)):
            return f"{name} is {claimed:,}, and device '{device}' has {limit:,}"
    return None
