"""Commands and tools in surroundings that differ from a developer's."""

import asyncio
import resource
import subprocess
import sys
from pathlib import Path

import rattler

from bitmill_sim import verilator
from support.classifiers import channel_sums


def test_verilator_installs_in_an_event_loop_and_with_a_compiler_on_arm(tmp_path, monkeypatch):
    asked = []

    async def solve(channels, wanted, **_):
        asked.extend(wanted)

    async def install(packages, prefix, **_):
        prefix.mkdir()

    async def notebook():
        return verilator.installed()

    monkeypatch.setenv("BITMILL_CACHE", str(tmp_path))
    monkeypatch.setattr(rattler, "solve", solve)
    monkeypatch.setattr(rattler, "install", install)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    assert asyncio.run(notebook()).is_dir() and verilator.in_cache()
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    verilator.installed()
    assert asked == ["verilator>=5.036", "verilator>=5.036", "gxx_impl_linux-aarch64"]


def test_tools_are_found_without_a_path(monkeypatch):
    monkeypatch.delenv("PATH")
    assert "/usr/bin" in verilator.environment.__wrapped__()["PATH"]


def test_an_address_space_limit_is_a_message(tmp_path):
    train = [Path(sys.executable).with_name("bitmill"), "train", "mlp", "--data", "digits"]
    result = subprocess.run(
        [*train, "-o", tmp_path / "run"], capture_output=True, text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (300 << 20,) * 2),
    )  # fmt: skip
    assert result.returncode == 2
    assert "only 300 MiB of address space" in result.stderr and "Traceback" not in result.stderr


def test_no_path_steers_the_terminal(command, tmp_path):
    channel_sums().save(tmp_path / "net.bml")
    arguments = "--for", tmp_path / "net.bml", "--array", "1x2x16"
    result = command("generate", *arguments, "-o", tmp_path / "a\x1b[2J")
    assert "a\\x1b[2J" in result.out and "\x1b" not in result.out
