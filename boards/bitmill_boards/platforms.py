"""Boards from amaranth-boards, which gives their parts and pins."""

import pkgutil
from typing import Any

from bitmill_boards.board import attributes_of, pins_of

_ECP5_SERIES = {"LFE5U": "", "LFE5UM": "um-", "LFE5UM5G": "um5g-"}
_ECP5_PACKAGES = {"BG": "CABGA", "MG": "CSFBGA", "TG": "TQFP"}
_RGMII_NAMES = {"rx_ctrl": "rx_ctl", "tx_ctrl": "tx_ctl", "rst": "reset_n"}
_SDRAM_NAMES = {"clk_en": "cke", "cs": "cs_n", "we": "we_n", "ras": "ras_n", "cas": "cas_n"}
_FLASH_NAMES = {"cs": "cs_n", "wp": "wp_n", "hold": "hold_n"}
_UNUSED = "mdc", "mdio", "int"


def describe(name: str) -> dict[str, Any]:
    """Return the fields of a `Board` that follow from a platform, such as
    ``ulx3s:ULX3S_85F_Platform``.

    `rgmii` and `sdram` have only their pins.
    """
    platform = pkgutil.resolve_name(f"amaranth_boards.{name}")()
    fields = _part(platform) | {
        "pins": pins_of(platform).model_dump(),
        "oscillator_mhz": platform.default_clk_frequency / 1e6,
    }
    for field, resource, names in (
        ("rgmii", "eth_rgmii", _RGMII_NAMES),
        ("sdram", "sdram", _SDRAM_NAMES),
    ):
        if fields["family"] == "ecp5" and (group := platform.resources.get((resource, 0))):
            fields[field] = {"attributes": attributes_of(platform, group)} | {
                names.get(signal.name, signal.name): " ".join(signal.ios[0].names)
                for signal in group.ios
                if signal.name not in _UNUSED
            }
    flash = platform.resources.get(("spi_flash_1x", 0), platform.resources.get(("spi_flash", 0)))
    if flash and fields["family"] != "gowin":
        # Only on an iCE40 is the configuration clock's pin an ordinary one.
        fields["flash"] = {"attributes": attributes_of(platform, flash)} | {
            _FLASH_NAMES.get(signal.name, signal.name): signal.ios[0].names[0]
            for signal in flash.ios
            if signal.name != "clk" or fields["family"] == "ice40"
        }
    return fields | {"leds": _leds(platform)}


def _leds(platform: Any) -> list[dict[str, Any]]:
    """Return a platform's plain LEDs or, if it has none, each colour of the others."""
    resources = platform.resources.values()
    plain = [(x, x) for x in resources if x.name == "led" and hasattr(x.ios[0], "names")]
    coloured = [(x, colour) for x in resources if x.name == "rgb_led" for colour in x.ios]
    return [
        {
            "site": signal.ios[0].names[0],
            "active_low": signal.ios[0].invert,
            "attributes": attributes_of(platform, resource, signal),
        }
        for resource, signal in plain or coloured
    ]


def _part(platform: Any) -> dict[str, Any]:
    """Return the part, as the place-and-route tool names it."""
    match platform.family:
        case "iCE40":
            device = platform.device.removeprefix("iCE40").lower()
            return {"family": "ice40", "device": device, "package": platform.package.lower()}
        case "ecp5":
            series, size = platform.device.removesuffix("F").split("-")
            package = _ECP5_PACKAGES[platform.package[:2]] + platform.package[2:]
            device = f"{_ECP5_SERIES[series]}{size}k"
            return {"family": "ecp5", "device": device, "package": package, "speed": platform.speed}
        case "series7":
            device = f"{platform.device}{platform.package}".lower()
            return {"family": "xc7", "device": f"{device}-{platform.speed}"}
        case die:
            return {"family": "gowin", "device": platform.part, "package": die}
