"""The install for running models only. tests/boards has its run on a board."""

import json
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support import light
from support.classifiers import COLOURS, channel_sums, colour_folder


@pytest.fixture(autouse=True)
def users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    channel_sums(classes=COLOURS).save("net.bml")
    colour_folder(tmp_path / "photos", COLOURS, each=5)


def test_it_is_part_of_the_whole_install():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    whole = {
        (needed.name, needed.specifier) for needed in map(Requirement, project["dependencies"])
    }
    assert {(needed.name, needed.specifier) for needed in light.REQUIREMENTS} < whole


@pytest.mark.parametrize(
    "line",
    ["run net.bml photos", "eval net.bml --data photos", "inspect net.bml",
     "export net.bml --to aarch64-linux -o net.o --force"],
)  # fmt: skip
def test_a_command_gives_what_it_gives_in_the_whole_install(command, line):
    def report(text):
        return {key: value for key, value in json.loads(text).items() if "second" not in key}

    result = light.run(*line.split(), "--json")
    assert result.returncode == 0, result.stderr
    assert report(result.stdout) == report(command(*line.split(), "--json").out)


def test_doctor_works():
    assert "Verilator" in light.run("doctor").stdout


@pytest.mark.parametrize(
    ("line", "package"),
    [
        ("train mlp --data photos -o run", "torch"),
        ("eval net.bml --data digits", "scikit-learn"),
        ("import net.onnx -o other.bml", "onnx"),
        ("boards", "amaranth-boards"),
    ],
)
def test_any_other_says_what_to_install(line, package):
    result = light.run(*line.split())
    assert result.returncode == 2 and f"`pip install {package}`" in result.stderr
