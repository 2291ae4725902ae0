"""`deploy` for a stand-alone design, against a script that keeps a flash in a file."""

import json
import os
import threading
import tty

import numpy as np
import pytest

import bitmill_boards
from bitmill import BitmillError, MismatchError
from bitmill_boards import programming, serial_check
from bitmill_boards.standalone.answers import Expectation
from support.standalone import classifier

HEADER, CONFIGURATION = b"\xff\x00a comment\x00\xff", b"\x7e\xaa\x99\x7e" + bytes(range(200))
OLD = np.random.default_rng(0).bytes(4 << 20)
LOADER = """#!/bin/bash
at=0 flash="${0%/*}/flash" file="${@: -1}"
while (($#)); do
  case $1 in --offset) at=$2;; --file-size) size=$2;; --dump-flash | --write-flash) job=$1;; esac
  shift
done
((at %= $(stat -c %s "$flash")))
case $job in
  --dump-flash) tail -c +$((at + 1)) "$flash" | head -c $size > "$file";;
  --write-flash) [ -e "$flash.protected" ] ||
    dd "if=$file" "of=$flash" bs=64K seek=$((at >> 16)) conv=notrunc,sync;;
  *) exit 1;;
esac
"""


@pytest.fixture
def flash(tmp_path, monkeypatch, with_camera, with_uart):
    def build(folder, _):
        bitmill_boards.BoardDesign.load(folder).bitstream.write_bytes(HEADER + CONFIGURATION)

    monkeypatch.setattr(programming, "build", build)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "openFPGALoader").write_text(LOADER)
    (tmp_path / "openFPGALoader").chmod(0o755)
    (tmp_path / "flash").write_bytes(OLD)
    yield tmp_path / "flash"
    for target in with_camera, with_uart:
        for path in target.folder.glob("flash-backup*"):
            path.unlink()


def test_both_are_written_after_a_backup_and_new_weights_alone(command, with_camera, flash):
    def deploy(seed):
        classifier(seed).save(net := flash.with_name("net.bml"))
        options = "--design", with_camera.folder, "--cable", "ft2232", "--json"
        report = json.loads(command("deploy", net, *options).out)
        assert flash.read_bytes()[1 << 20 :].startswith(with_camera.image_of(classifier(seed)))
        assert flash.read_bytes().startswith(HEADER + CONFIGURATION)
        return report

    first, again, retrained = deploy(0), deploy(0), deploy(1)
    written = [(x["programmed"], x["loaded"]) for x in (first, again, retrained)]
    assert written == [(True, True), (False, False), (False, True)]
    assert (first["bit_exact"], again["model_backup"], retrained["flash_backup"]) == (None,) * 3
    restored = bytearray(flash.read_bytes())
    for address, key in (0, "flash_backup"), (1 << 20, "model_backup"):
        saved = (with_camera.folder / first[key]).read_bytes()
        restored[address : address + len(saved)] = saved
    assert restored == OLD and "at-0x100000" in first["model_backup"]


@pytest.mark.parametrize("protected", [True, False])
def test_a_protected_or_small_flash_is_found_out(with_camera, flash, protected):
    flash.with_suffix(".protected").touch() if protected else flash.write_bytes(OLD[: 1 << 20])
    with pytest.raises(MismatchError, match=r"not hold the bitstream.*\n.*saved in.*\n.*saved in"):
        bitmill_boards.deploy(classifier(), with_camera.folder, cable="ft2232")


def test_without_the_loader_the_advice_says_where_the_model_goes(with_camera, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BitmillError, match=r"bitmill_model.bin .* in flash at 0x100000\.$"):
        bitmill_boards.deploy(classifier(), with_camera.folder)


def test_a_model_that_does_not_fit_writes_nothing(with_camera, flash):
    with pytest.raises(BitmillError, match="Generate a design for the model"):
        bitmill_boards.deploy(
            classifier(0, (3, 4, 5), (3, 4, 5)), with_camera.folder, cable="ft232"
        )
    assert flash.read_bytes() == OLD


@pytest.mark.parametrize(("seed", "problem"), [(0, None), (1, "differs at"), (None, "no answer")])
def test_a_board_without_a_camera_is_tested_on_its_uart(
    with_uart, flash, monkeypatch, seed, problem
):
    def serve():
        while frame := os.read(board, 72):
            expected = Expectation(
                model := classifier(seed), np.frombuffer(frame, "u1").reshape(1, 4, 6, 3)
            )
            values, output = expected.values[0], model.outputs[0]
            words = "".join(f"{x & 0xFFFF:04x} " for x in values.tolist())
            os.write(
                board, f"{words}>{(values * output.scale + output.bias).argmax()}\r\n".encode()
            )

    def serve_until_closed():
        with pytest.raises(OSError):
            serve()

    monkeypatch.setattr(serial_check, "START_SECONDS", 0 if seed is None else 10)
    board, host = os.openpty()
    tty.setraw(host)
    server = threading.Thread(target=None if seed is None else serve_until_closed)
    server.start()
    try:
        arguments = classifier(), with_uart.folder, os.ttyname(host)
        if problem:
            with pytest.raises(BitmillError, match=problem):
                bitmill_boards.deploy(*arguments, cable="ft232")
        else:
            assert bitmill_boards.deploy(*arguments, cable="ft232").samples == 2
    finally:
        os.close(host)
        server.join()
        os.close(board)
