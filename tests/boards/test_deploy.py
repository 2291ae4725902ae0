"""`deploy`, `virtual-board` and `--on board`, and what they say when the board is not there."""

import errno
import json
import os
import signal
import subprocess
import sys

import pytest
import serial

import bitmill_boards
import bitmill_sim
import reference
from bitmill import BitmillError, MismatchError
from bitmill_boards import deployment, link
from bitmill_boards.link import SerialLink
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
    monkeypatch.setattr(link, "_FIRST_WAIT_SECONDS", 0.1)
    ends = os.openpty()
    (tmp_path / "port").symlink_to(os.ttyname(ends[1]))
    yield tmp_path / "port"
    for end in ends:
        os.close(end)


@pytest.fixture
def loader(tmp_path, monkeypatch):
    """Puts a shell script on an empty PATH as openFPGALoader, and lets terminals pass for USB."""
    monkeypatch.setattr(deployment, "is_virtual", lambda port: False)
    monkeypatch.setattr(deployment, "build", lambda *_: None)
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(script):
        (tmp_path / "openFPGALoader").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "openFPGALoader").chmod(0o755)

    return install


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
            assert command("run", model, picture, "--on", "board", *where).out == on_golden
        finally:
            server.terminate()
    assert server.returncode == 128 + signal.SIGTERM


def test_the_self_test_finds_wrong_contents_and_a_second_deploy_mends_them(icebreaker, virtual):
    model, other = (boards.two_layers(seed)[0] for seed in (0, 1))
    bitmill_boards.deploy(other, icebreaker.folder, virtual.port)
    with SerialLink(virtual.port, icebreaker.board, 32) as host:
        host.write(Register.MODEL, compile_model(model, icebreaker.design).tag)
    with pytest.raises(MismatchError, match="differs from the golden model"):
        bitmill_boards.deploy(model, icebreaker.folder, virtual.port)
    assert bitmill_boards.deploy(model, icebreaker.folder, virtual.port).loaded


def test_a_silent_board_is_programmed(icebreaker, virtual, silent, loader, tmp_path):
    loader(f'echo "$@" > "{tmp_path}/asked"; /bin/ln -sf {virtual.port} "{silent}"')
    assert bitmill_boards.deploy(boards.colours(), icebreaker.folder, silent).programmed
    assert (tmp_path / "asked").read_text() == f"--board ice40_generic {icebreaker.bitstream}\n"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "apt install openfpgaloader"),
        ("echo unable to open ftdi device; exit 1", "unable to open ftdi device\n.*udev rules"),
        ("true", "was programmed, but the design does not answer"),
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
    assert f"is design {other.design.hash:08x}" in refused.err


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
