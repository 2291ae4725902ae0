"""A board as a back end."""

from pathlib import Path

from bitmill.arguments import checked
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill_boards import identity
from bitmill_boards.folder import BoardDesign
from bitmill_boards.link import SerialLink
from bitmill_boards.ports import serial_ports
from bitmill_boards.pynq_link import PynqLink
from bitmill_hw.driver import Device, DeviceEngine
from bitmill_hw.folder import compile_for_folder

Link = SerialLink | PynqLink


class OtherDesign(BitmillError):
    """The FPGA answers, but holds another design."""


def connect(target: BoardDesign, port: str | Path | None) -> Link:
    """A link to a board that holds this design."""
    board = target.board
    if board.host == "pynq":
        if port is not None:
            raise BitmillError(f"board '{board.name}' has no serial link. Leave --port out.")
        return PynqLink(target)
    if port is None:
        found = ", ".join(serial_ports()) or "no USB serial port"
        raise BitmillError(f"give the board's serial port with --port. This computer has {found}.")
    expected = target.identity
    link = SerialLink(str(port), board, target.design.bus_bits)
    try:
        if (held := link.read(identity.ADDRESS)) != expected:
            raise OtherDesign(
                f"the board on '{port}' holds design {held:08x}, and '{target.folder}' is design "
                f"{expected:08x}: their Verilog, clock or link differ. Program the board with "
                "`bitmill deploy`."
            )
    except BaseException:
        link.close()
        raise
    return link


class Engine(DeviceEngine):
    """Runs a model on a programmed board. The model is loaded unless the board holds it."""

    @checked
    def __init__(self, model: Model, design: str | Path, port: str | Path | None = None) -> None:
        target = BoardDesign.load(design)
        program = compile_for_folder(model, target.design, design)
        self.link = connect(target, port)
        try:
            super().__init__(model, Device(target.design, self.link), program)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.link.close()
