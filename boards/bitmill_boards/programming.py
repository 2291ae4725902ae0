"""Sending a bitstream to one board with openFPGALoader, without losing what its flash held."""

import hashlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bitmill.errors import BitmillError
from bitmill.support import files
from bitmill_boards import families, sources
from bitmill_boards.bitstream import build
from bitmill_boards.board import Board
from bitmill_boards.catalogue import marks
from bitmill_boards.folder import BoardDesign
from bitmill_boards.links.ports import usb_ports

LOADER = "openFPGALoader"
LOADER_ADVICE = "Install it with `apt install openfpgaloader` or `brew install openfpgaloader`."

_FTDI, _FT4232H = 0x0403, 0x6011
_SECTOR_BYTES = 1 << 16
"""The largest unit in which the loader erases a flash."""


def program_fpga(
    target: BoardDesign,
    port: str | None,
    progress: Callable[[str], None] = lambda step: None,
    cable: str | None = None,
) -> Path | None:
    """Program the board on `port`, or on `cable`. Returns any backup of its flash."""
    command, backup = loader_command(target, port, progress, cable), None
    if families.of(target.board).loads_through_flash:
        progress("Saving what the flash holds")
        held = read_flash(target.board, command, 0, target.bitstream.stat().st_size)
        backup = save_backup(target.folder, 0, held)
    progress("Programming the FPGA")
    with mentioning(backup):
        _run(target.board, [*command, str(target.bitstream.resolve())])
    return backup


def loader_command(
    target: BoardDesign, port: str | None, progress: Callable[[str], None], cable: str | None
) -> list[str]:
    """Return the loader with the options that choose this board, once its bitstream has
    been built.
    """
    board, family = target.board, families.of(target.board)
    by_hand = _by_hand(target)
    built_in = (board.loader or board.cable) and (
        board.bridge.programs if board.bridge else board.host == "uart"
    )
    if cable is None and not built_in:
        raise BitmillError(
            f"the board does not hold this design, and '{board.name}' has no programmer that "
            f"bitmill can find. Name one with --cable, as `{LOADER} --list-cables` does. {by_hand}"
        )
    if cable is not None and not re.fullmatch(r"\w[\w.-]*", cable):
        raise BitmillError(f"'{cable}' is not a name from `{LOADER} --list-cables`.")
    if not shutil.which(LOADER):
        raise BitmillError(
            f"the board does not hold this design, and {LOADER}, which would program it, is not "
            f"on PATH. {LOADER_ADVICE} {by_hand}"
        )
    if family.loads_through_flash and not board.loader:
        raise BitmillError(
            f"board '{board.name}' names no `loader`, which an iCE40 needs. {by_hand}"
        )
    if cable is None:
        _select(board, port)  # refuses before the long build
    if family.flow(board).place or not target.bitstream.is_file():
        build(target.folder, progress)
    command = [LOADER, *(["--board", board.loader] if board.loader else [])]
    return command + (["--cable", cable] if cable else _select(board, port))


def _by_hand(target: BoardDesign) -> str:
    if not target.standalone:
        return f"Or program '{target.bitstream}' with another tool, and deploy again."
    store = target.standalone.store
    model = f", and put the {sources.IMAGE_FILE} of `bitmill compile` {store}"
    return (
        f"Or run `bitmill build`, program '{target.bitstream}' with another tool"
        f"{model if store.kind == 'flash' else ''}."
    )


@contextmanager
def mentioning(backup: Path | None) -> Iterator[None]:
    """Make any refusal say where the flash's old contents are."""
    try:
        yield
    except BitmillError as error:
        if backup:
            error.args = (f"{error}\nWhat the flash held before is saved in '{backup}'.",)
        raise


def _select(board: Board, port: str | None) -> list[str]:
    """Return the options that confine the loader to the board's own USB device."""
    device = _only_bridge(board) if port is None or "://" in port else _bridge_behind(board, port)
    cable = "ft4232" if device.pid == _FT4232H else board.cable
    return [*(["--cable", cable] if cable else []), *_address(device)]


def _bridge_behind(board: Board, port: str) -> Any:
    place = Path(port).resolve()
    device = next((x for x in usb_ports() if Path(x.device).resolve() == place), None)
    if device is None or not _is_bridge(board, device):
        found = f"{device.description}, {_usb_id(device)}" if device else "not a USB device"
        raise BitmillError(
            f"'{port}' ({found}) is not the USB bridge of board '{board.name}', so nothing was "
            "programmed. `bitmill doctor` lists the ports."
        )
    return device


def _only_bridge(board: Board) -> Any:
    """Find the one bridge. No serial port says which board is meant, so there must be no choice."""
    devices = {tuple(_address(x)): x for x in usb_ports() if _is_bridge(board, x)}
    if len(devices) != 1:
        raise BitmillError(
            f"the board does not hold this design, and {len(devices)} USB devices could be the "
            f"programmer of '{board.name}'. Plug in that board alone, or give --cable."
        )
    return devices.popitem()[1]


def _address(device: Any) -> list[str]:
    if sysfs := getattr(device, "usb_device_path", None):
        bus, address = (int(Path(sysfs, name).read_text()) for name in ("busnum", "devnum"))
        return ["--busdev-num", f"{bus}:{address}"]
    if device.serial_number:
        return [f"--ftdi-serial={device.serial_number}"]
    raise BitmillError(
        f"the USB device behind '{device.device}' has no serial number, so {LOADER} cannot "
        "tell it from others. Program it yourself, and deploy again."
    )


def _usb_id(device: Any) -> str:
    return f"{device.vid:04x}:{device.pid:04x}"


def _is_bridge(board: Board, device: Any) -> bool:
    """Many boards share one chip, so a device that gives another board's name is refused too."""
    if board.bridge is None:
        return bool(device.vid == _FTDI)
    given = f"{device.manufacturer} {device.product}".lower()
    foreign = any(mark.lower() in given for mark in marks() if mark != board.bridge.mark)
    return _usb_id(device) in board.bridge.usb_ids and not foreign


def read_flash(board: Board, command: Sequence[str], address: int, size: int) -> bytes:
    """Return the sectors that writing so many bytes from `address` may erase."""
    size = (size // _SECTOR_BYTES + 1) * _SECTOR_BYTES
    with tempfile.TemporaryDirectory(prefix="bitmill-") as name:
        dump = Path(name, "flash.bin")
        _run(board, [*command, "--dump-flash", "--file-size", str(size), *_at(address), str(dump)])
        held = dump.read_bytes() if dump.exists() else b""
    if len(held) < size:  # the loader exits with 0 all the same
        raise BitmillError(
            f"{LOADER} read {len(held):,} of the {size:,} bytes of flash that programming would "
            "erase, so nothing more was programmed. Check the cable, and deploy again."
        )
    return held


def save_backup(folder: Path, address: int, held: bytes) -> Path:
    """Save a backup.

    Its name has any address other than 0, and a hash, so that no backup is lost.
    """
    place = f"at-{address:#x}-" * bool(address)
    backup = folder / f"flash-backup-{place}{hashlib.sha256(held).hexdigest()[:8]}.bin"
    files.write(backup, held)
    return backup


def write_flash(board: Board, command: Sequence[str], address: int, file: Path) -> None:
    """Write the flash, and read it back: the loader may exit with 0 after a failure."""
    _run(board, [*command, "--write-flash", *_at(address), str(file.resolve())])


def _at(address: int) -> list[str]:
    return ["--offset", str(address)] * bool(address)


def _run(board: Board, command: Sequence[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        said = "\n".join((result.stdout + result.stderr).strip().splitlines()[-5:])
        raise BitmillError(
            f"{LOADER} could not program board '{board.name}':\n{said}\nCheck that it is plugged "
            f"in. On Linux, install {LOADER}'s udev rules, so that you may open the device."
        )
