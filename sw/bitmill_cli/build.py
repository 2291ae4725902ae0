"""`bitmill build`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from bitmill_cli.common import (
    DesignArgument,
    JsonOption,
    print_json,
    print_table,
)
from bitmill_cli.progress import steps

if TYPE_CHECKING:
    from bitmill_boards.bitstream import Build


def build(design: DesignArgument, as_json: JsonOption = False) -> None:
    """Make a design's bitstream with open tools. It fails if timing is not met.

    JSON: bitstream, clock_mhz, fmax_mhz, link_fmax_mhz, resources, cached.
    """
    import bitmill_boards

    with steps() as progress:
        result = bitmill_boards.build(design, progress)
    if as_json:
        print_json(asdict(result))
    else:
        print_build(result)


def print_build(result: "Build") -> None:
    print_table(
        ("resource", ">used", ">of", ">share"),
        (
            (name, f"{n['used']:,}", f"{n['available']:,}", f"{n['used'] / n['available']:.0%}")
            for name, n in result.resources.items()
        ),
    )
    print(
        f"\nWrote {result.bitstream}{', from the cache' * result.cached}. It runs at "
        f"{result.clock_mhz:g} MHz, and could reach {result.fmax_mhz:.1f} (post-route)."
    )
    if result.link_fmax_mhz:
        print(f"Its Ethernet runs at 125 MHz, and could reach {result.link_fmax_mhz:.1f}.")
