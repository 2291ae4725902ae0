"""Building and running the C++ programs that simulate stand-alone designs."""

import subprocess
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path

from bitmill.errors import BitmillError
from bitmill_boards.standalone.parameters import Standalone
from bitmill_boards.standalone.stores import FlashStore

_BOARD_MODELS = "board.h", "sdram.h", "ecp5_pins.v"
_SLOWEST_SPI_MHZ = 12.5
_START_CYCLES = 50_000


def models(*names: str) -> dict[str, bytes]:
    """Return some sources of this package's, with those that every virtual board has."""
    package = resources.files("bitmill_sim")
    paths = [package / "board_models" / name for name in _BOARD_MODELS]
    paths += [package / "standalone" / "models" / name for name in ("flash.h", *names)]
    return {path.name: path.read_bytes() for path in paths}


def flash_address(standalone: Standalone) -> int:
    return standalone.store.address if isinstance(standalone.store, FlashStore) else 0


def load_cycles(standalone: Standalone, image_bytes: int) -> int:
    """More than a design takes to read a model twice."""
    in_flash = isinstance(standalone.store, FlashStore)
    a_byte = 8 * max(2, standalone.clock_mhz / _SLOWEST_SPI_MHZ) + 1 if in_flash else 6
    return round(2 * a_byte * max(image_bytes, standalone.image_bytes)) + _START_CYCLES


def events(
    executable: Path, folder: Path, contents: Mapping[str, bytes], settings: Mapping[str, float]
) -> Iterator[tuple[str, list[int]]]:
    """Run a program on some files. Each line that it prints is a word and some numbers."""
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    with subprocess.Popen(
        [executable, *(f"{name}={value}" for name, value in settings.items())],
        cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True,
    ) as process:  # fmt: skip
        try:
            for line in process.stdout or ():
                word, *numbers = line.split()
                if not all(number.lstrip("-").isdecimal() for number in numbers):
                    raise BitmillError(f"the simulation stopped: {line.strip()}.")
                yield word, list(map(int, numbers))
            if process.wait():
                raise BitmillError(f"the simulation stopped: its status is {process.returncode}.")
        finally:
            process.kill()
