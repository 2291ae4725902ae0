"""`--name` and `--bus-bits`."""

import json

import pytest

import bitmill_hw
from bitmill_hw import Design
from support import boards


@pytest.fixture
def generate(command, tmp_path):
    boards.two_layers()[0].save(tmp_path / "net.bml")
    return lambda *options: command(
        "generate", "--for", tmp_path / "net.bml", "--array", boards.ARRAY, *options
    )


@pytest.fixture
def no_verilog(monkeypatch):
    monkeypatch.setattr("bitmill_hw.folder.accelerator_verilog", lambda design: b"")


@pytest.mark.parametrize("name", ["", "7seg", "wake-word", "_x", "a__b", "a_", "é", "../x", "a\n"])
def test_a_name_that_is_no_identifier_is_refused(generate, tmp_path, name):
    result = generate("--name", name, "-o", tmp_path / "core")
    assert result.code and "cannot begin the names" in result.err
    assert not (tmp_path / "core").exists()


@pytest.mark.parametrize("option", [("--name", "eye"), ("--bus-bits", 64)])
def test_a_board_has_its_own_width_and_name(generate, tmp_path, option):
    result = generate("--board", "icebreaker", *option, "-o", tmp_path / "core")
    assert result.code and f"{option[0]} is for --board generic" in result.err


def test_the_name_and_the_width_carry_over_and_change(generate, tmp_path, no_verilog):
    old, new = tmp_path / "old", tmp_path / "new"
    made = generate("--name", "eye", "--bus-bits", 32, "--external-memory", "-o", old, "--json")
    assert json.loads(made.out)["verilog"] == str(old / "eye_accelerator.v")
    assert not generate("--from", old, "-o", new).code
    assert (Design.load(new).name, Design.load(new).bus_bits) == ("eye", 32)
    assert not generate("--from", old, "--name", "ear", "--bus-bits", 64, "-o", new, "--force").code
    assert {path.name for path in new.iterdir()} == {"design.json", "ear_accelerator.v"}
    assert Design.load(new).backing.words * 8 == Design.load(old).backing.words * 4


def test_two_models_for_one_core_share_a_folder(generate, command, tmp_path, no_verilog):
    generate("--name", "eye", "-o", tmp_path / "core")
    model = boards.two_layers()[0].replace(classes=("bitmill_run", "BITMILL_OK", *"abc"))
    first = bitmill_hw.compile_to(model, tmp_path / "core", tmp_path / "c")[1]
    assert all(path.name.startswith("eye_") for path in first)
    options = "--design", tmp_path / "core", "-o", tmp_path / "c", "--name", "night"
    assert not command("compile", tmp_path / "net.bml", *options).code
    assert "bitmill_" not in (tmp_path / "c" / "night_model.h").read_text().lower()
    assert '"bitmill_run",\n  "BITMILL_OK"' in (tmp_path / "c" / "eye_model.h").read_text()
