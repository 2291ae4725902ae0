"""Design folders of release 0.1 are never driven as they are, and `--from` carries them over."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import bitmill
from bitmill_boards import BoardDesign, plan
from bitmill_hw import Design, compile_model, isa
from bitmill_hw.frame import Memory

HOME = Path(__file__).with_name("version1") / "designs"
LENET, RESNET = "pretrained:lenet5-tbn", "pretrained:resnet20-bireal"
MADE_FOR = {"icebreaker": LENET, "ulx3s": LENET, "external": LENET, "core": RESNET, "pynq": RESNET}


@pytest.fixture
def no_verilog(monkeypatch):
    """Writing it takes seconds, and is the same for any design."""
    monkeypatch.setattr("bitmill_hw.folder.accelerator_verilog", lambda design: b"")


def stored(folder, name="design.json"):
    return json.loads((folder / name).read_text())


def assert_kept(old, new):
    was, design = stored(old), Design.load(new)
    assert (design.family, design.bus_bits) == (was["family"], was["bus_bits"])
    assert stored(new)["backing"] == (was["backing"] and was["backing"] | {"cycles_per_beat": 0})
    assert (old / "board.json").exists() == (new / "board.json").exists()
    if (old / "board.json").exists():
        board, had = BoardDesign.load(new).board, stored(old, "board.json")
        for name in "name", "device", "clock_mhz", "host", "baud":
            assert getattr(board, name) == had[name]
        used = plan.modelled_area(board, design)
        assert used.luts <= board.luts * board.fill
        assert used.blocks <= board.block_rams
    if old.name != "icebreaker":
        assert dict(design.array) == was["array"]
        weight_bits = was["weight_words"] * design.array.columns * design.array.lanes
        words = design.depth(Memory.BIT_WEIGHTS)
        assert words * sum(isa.machine(design).tables[Memory.BIT_WEIGHTS]) >= weight_bits


@pytest.mark.parametrize("name", MADE_FOR)
def test_a_folder_alone_gives_a_design_that_holds_its_model(command, tmp_path, no_verilog, name):
    assert command("generate", "--from", HOME / name, "-o", tmp_path).code == 0
    assert_kept(HOME / name, tmp_path)
    assert compile_model(bitmill.load(MADE_FOR[name]), Design.load(tmp_path)).streams


@pytest.mark.parametrize("name", ["icebreaker", "ulx3s"])
def test_with_its_model(command, tmp_path, no_verilog, name):
    assert command("generate", "--from", HOME / name, "--for", LENET, "-o", tmp_path).code == 0
    assert_kept(HOME / name, tmp_path)
    assert compile_model(bitmill.load(LENET), Design.load(tmp_path)).streams


@pytest.mark.parametrize(
    "arguments",
    [
        ["simulate", LENET, "--design"],
        ["inspect", LENET, "--design"],
        ["compile", LENET, "-o", "streams", "--design"],
        ["deploy", LENET, "--port", "unused", "--design"],
        ["build"],
    ],
)
def test_nothing_else_takes_an_old_folder(command, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HOME / "ulx3s", "my design")
    result = command(*arguments, "my design")
    assert result.code == 2
    assert "bitmill generate --from 'my design' -o NEW" in result.err


def test_the_advised_command_gives_a_design_that_is_exact(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    advice = command("build", HOME / "icebreaker").err.split(": bitmill ")[1]
    assert command(*shlex.split(advice)).code == 0
    report = json.loads(command("simulate", LENET, "--design", "NEW", "--samples", 2, "--json").out)
    assert report["bit_exact"] is True


def test_a_damaged_old_folder_is_named(command, tmp_path):
    (tmp_path / "design.json").write_text(json.dumps(stored(HOME / "core") | {"weight_words": -1}))
    result = command("generate", "--from", tmp_path, "-o", tmp_path / "new")
    assert result.code == 2
    assert "is damaged: weight_words" in result.err
