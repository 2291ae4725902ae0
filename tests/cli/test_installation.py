"""What a wheel holds and needs, and how little the command loads before it has work to do."""

import ast
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import reference

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [
    ROOT / path for path in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
]


def test_the_wheel_has_every_file_of_every_package(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {
        path.relative_to(package.parent).as_posix()
        for package in ROOT.glob("*/bitmill*/")
        for path in package.rglob("*")
        if package.parent.name in ("sw", "hw", "boards", "sim")
        and path.is_file()
        and path.suffix != ".pyc"
    }


@pytest.mark.parametrize("extra", [None, "litex"])
def test_every_import_is_a_declared_dependency(extra):
    imported = set()
    for path in (path for package in PACKAGES for path in package.rglob("*.py")):
        if (path.parent.name == "litex") != bool(extra):
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    # pynq is on the board's own image.
    imported -= {*sys.stdlib_module_names, *(package.name for package in PACKAGES), "pynq"}
    project = PROJECT["project"]
    required = project["dependencies"] + project["optional-dependencies"].get(extra, [])
    declared = {canonicalize_name(Requirement(x).name) for x in required}
    homes = metadata.packages_distributions()
    assert not [
        name for name in imported if declared.isdisjoint(map(canonicalize_name, homes[name]))
    ]


def test_help_loads_no_large_library():
    """That is what keeps it quick. bench/scaling.py times it."""
    script = (
        "import sys; from bitmill_cli.main import app\n"
        f"for command in [[], *zip({list(reference.commands())})]:\n"
        "    app([*command, '--help'], standalone_mode=False)\n"
        "print({'numpy', 'PIL', 'torch', 'amaranth', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")


@pytest.mark.parametrize("option", ["-h", "--help"])
def test_help_says_in_full_what_each_command_does(command, monkeypatch, option):
    monkeypatch.setenv("COLUMNS", "80")
    listing = command(option).out.partition("Commands:")[2]
    assert [line.split()[0] for line in listing.strip().splitlines()] == list(reference.commands())
    assert "..." not in listing


def test_version(command):
    assert command("--version").out == f"bitmill {PROJECT['project']['version']}\n"
