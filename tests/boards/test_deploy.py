"""`deploy`, `virtual-board` and `--on board`, and what they say when the board is not there."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import serial

import bitmill_boards
import bitmill_sim
import reference
from bitmill import BitmillError, MismatchError
from bitmill_boards import deployment, programming
from bitmill_boards.links import session
from bitmill_boards.links.uart import Uart
from bitmill_hw import compile_model
from bitmill_hw.registers import Register
from support import boards
from support.classifiers import colour_folder


@pytest.fixture
def model(tmp_path):
    boards.colours().save(tmp_path / "colours.bml")
    return tmp_path / "colours.bml"


@pytest.fixture
def silent(tmp_path, monkeypatch):
    """A link to a terminal with nothing behind it."""
    monkeypatch.setattr(session, "_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(Uart, "start_seconds", 0)
    ends = os.openpty()
    (tmp_path / "port").symlink_to(os.ttyname(ends[1]))
    yield tmp_path / "port"
    for end in ends:
        os.close(end)


@pytest.fixture
def usb(silent, tmp_path, monkeypatch):
    """Lets the silent terminal pass for the second port of an FT2232H."""
    (tmp_path / "busnum").write_text("3\n")
    (tmp_path / "devnum").write_text("12\n")
    device = SimpleNamespace(
        device=str(silent.resolve()), vid=0x0403, pid=0x6010, description="a bridge",
        manufacturer="FTDI", product="Dual RS232-HS", usb_device_path=str(tmp_path),
    )  # fmt: skip
    monkeypatch.setattr("serial.tools.list_ports.comports", lambda: [device])
    monkeypatch.setattr(Uart, "is_virtual", lambda *_: False)
    return device


@pytest.fixture
def loader(usb, icebreaker, tmp_path, monkeypatch):
    """Puts a script on an empty PATH as openFPGALoader. Its board has a flash full of zeros."""
    monkeypatch.setattr(programming, "build", lambda *_: icebreaker.bitstream.write_bytes(b"bits"))
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(script, dump='/usr/bin/head -c "$7" /dev/zero > "$8"'):
        (tmp_path / "openFPGALoader").write_text(
            f'#!/bin/sh\necho "$@" >> "{tmp_path}/asked"\n'
            f'if [ "$5" = --dump-flash ]; then {dump}; exit; fi\n{script}\n'
        )
        (tmp_path / "openFPGALoader").chmod(0o755)

    yield install
    for path in icebreaker.folder.glob("*.bin"):
        path.unlink()


def test_deploy_run_and_eval_through_a_faulty_link(command, icebreaker, model, tmp_path):
    start = [sys.executable, "-c", "from bitmill_cli.main import main; main()", "virtual-board"]
    arguments = [icebreaker.folder, "--faults", "0.002", "--json"]
    with subprocess.Popen([*start, *arguments], stdout=subprocess.PIPE) as server:
        try:
            port = json.loads(server.stdout.readline())["port"]
            where = "--design", icebreaker.folder, "--port", port, "--json"
            first, again = (json.loads(command("deploy", model, *where).out) for _ in range(2))
            assert (first["programmed"], first["loaded"], again["loaded"]) == (False, True, False)
            assert first.keys() == set(reference.json_keys("deploy"))
            assert first["retries"] + again["retries"] > 0

            images = colour_folder(tmp_path / "images")
            scored = command(
                "eval", model, "--data", images, "--split", "all", "--on", "board", *where
            )
            assert (json.loads(scored.out)["accuracy"], json.loads(scored.out)["samples"]) == (
                1,
                15,
            )
            picture = images / "blue" / "0.png"
            on_golden = command("run", model, picture, "--on", "golden", "--json").out
            on_board = json.loads(command("run", model, picture, "--on", "board", *where).out)
            assert on_board.pop("simulated") and 0 < on_board.pop("frames_per_second") < 1000
            assert on_board == json.loads(on_golden)
        finally:
            server.terminate()
    assert server.returncode == 128 + signal.SIGTERM


def test_the_self_test_finds_wrong_contents_and_a_second_deploy_mends_them(icebreaker, virtual):
    model, other = (boards.two_layers(seed)[0] for seed in (0, 1))
    bitmill_boards.deploy(other, icebreaker.folder, virtual.port)
    with boards.connect(icebreaker, virtual.port) as host:
        host.write(Register.MODEL, compile_model(model, icebreaker.design).tag)
    with pytest.raises(MismatchError, match="differs from the golden model"):
        bitmill_boards.deploy(model, icebreaker.folder, virtual.port)
    assert bitmill_boards.deploy(model, icebreaker.folder, virtual.port).loaded


def test_a_silent_board_is_saved_and_programmed(icebreaker, virtual, silent, loader, tmp_path):
    loader(f'/bin/ln -sf {virtual.port} "{silent}"')
    result = bitmill_boards.deploy(boards.colours(), icebreaker.folder, silent)
    assert result.programmed and result.flash_backup.read_bytes() == bytes(1 << 16)
    dump, write = (tmp_path / "asked").read_text().splitlines()
    assert dump.startswith("--board ice40_generic --busdev-num 3:12 --dump-flash")
    assert write == f"--board ice40_generic --busdev-num 3:12 {icebreaker.bitstream}"


@pytest.mark.parametrize("other", [{"pid": 0x6015}, {"manufacturer": "Digilent"}, {"vid": None}])
def test_another_device_is_never_programmed(icebreaker, silent, usb, loader, tmp_path, other):
    loader("true")
    vars(usb).update(other)
    with pytest.raises(BitmillError, match="is not the USB bridge of board 'icebreaker'"):
        bitmill_boards.deploy(boards.colours(), icebreaker.folder, silent)
    assert not (tmp_path / "asked").exists()


def test_a_flash_that_cannot_be_read_is_not_written(icebreaker, silent, loader, tmp_path):
    loader("true", dump='echo part > "$8"')
    with pytest.raises(BitmillError, match="read 5 of the 65,536 bytes"):
        bitmill_boards.deploy(boards.colours(), icebreaker.folder, silent)
    assert len((tmp_path / "asked").read_text().splitlines()) == 1


def test_another_clock_or_edited_verilog_is_another_design(icebreaker, virtual, tmp_path):
    edited = shutil.copytree(icebreaker.folder, tmp_path / "edited")
    core = edited / "bitmill_accelerator.v"
    core.write_bytes(core.read_bytes().replace(b"\n", b"\r\n"))
    bitmill_boards.Engine(boards.colours(), edited, virtual.port).close()
    core.write_text(core.read_text() + "module extra; endmodule\n")
    for folder in edited, boards.generate(tmp_path, clock_mhz=18).folder:
        with pytest.raises(BitmillError, match="their Verilog, clock or link differ"):
            bitmill_boards.Engine(boards.colours(), folder, virtual.port)
    stamp = b"32'h%08x" % bitmill_boards.BoardDesign.load(edited).identity
    assert stamp in bitmill_boards.BoardDesign.load(edited).read("bitmill_top.v")["bitmill_top.v"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "apt install openfpgaloader"),
        ("echo unable to open ftdi device; exit 1", "ftdi device\n.*udev rules.*\n.*flash-backup"),
        ("true", "was programmed, but nothing answers"),
    ],
)
def test_programming_fails(icebreaker, silent, loader, script, message):
    if script:
        loader(script)
    with pytest.raises(BitmillError, match=message):
        bitmill_boards.deploy(boards.colours(), icebreaker.folder, silent)


def test_another_design_on_a_virtual_board_programs_nothing(
    command, virtual, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(deployment, "program_fpga", lambda *_: pytest.fail("it programmed"))
    other = boards.generate(tmp_path, array="1x4x16")
    where = "--design", other.folder, "--port", virtual.port
    assert "no virtual board for" in command("deploy", model, *where).err
    refused = command(
        "eval", model, "--data", colour_folder(tmp_path / "x"), "--on", "board", *where
    )
    assert refused.code == 2
    assert f"is design {other.identity:08x}" in refused.err


def test_wrong_ports(command, icebreaker, virtual, model, tmp_path, monkeypatch):
    def refusal(*port):
        result = command("deploy", model, "--design", icebreaker.folder, *port)
        assert result.code == 2
        return result.err

    monkeypatch.setattr("serial.tools.list_ports.comports", list)
    assert "give the board's serial port with --port" in refusal()
    assert "there is no serial port" in refusal("--port", tmp_path / "ttyUSB9")
    assert "is not a serial port" in refusal("--port", model)
    with serial.Serial(virtual.port, exclusive=True):
        assert "another program is using" in refusal("--port", virtual.port)

    def forbidden(*_, **__):
        raise serial.SerialException(errno.EACCES, "could not open port")

    monkeypatch.setattr(serial, "Serial", forbidden)
    assert "usermod -aG dialout" in refusal("--port", virtual.port)


def test_options_that_do_not_go_together(command, icebreaker, model, tmp_path):
    images = colour_folder(tmp_path / "images")
    assert "needs --design" in command("run", model, images, "--on", "board").err
    assert "--port has no effect" in command("run", model, images, "--port", "x").err
    with pytest.raises(BitmillError, match="share of damaged bytes"):
        bitmill_sim.VirtualBoard(icebreaker.folder, faults=0.5)
