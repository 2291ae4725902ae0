"""Commands that are interrupted, and commands that run at once."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from bitmill.support import files
from support import designs


def start(*arguments, **environment):
    return subprocess.Popen(
        [Path(sys.executable).with_name("bitmill"), *arguments],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def descendants(process):
    listing = subprocess.check_output(["ps", "-Aww", "-o", "sess=,stat=,args="], text=True)
    rows = (line.split(maxsplit=2) for line in listing.splitlines())
    return " ".join(x for id_, state, x in rows if int(id_) == process.pid and state[0] != "Z")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def interrupt(process, busy, send, number):
    try:
        wait_until(lambda: busy() or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()
        send(process.pid, number)
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    finally:
        process.kill()
    assert process.returncode == 128 + number


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGINT), (os.kill, signal.SIGTERM)],
    ids=["terminal", "parent alone", "kill"],
)
@pytest.mark.parametrize("verb", ["simulate", "run"])
def test_ctrl_c_leaves_no_process_and_no_file(target, tmp_path, verb, send, number):
    np.save(tmp_path / "many.npy", designs.chain_inputs(100_000))
    inputs = ["--inputs"] if verb == "simulate" else ["--on", "sim"]
    (scratch := tmp_path / "scratch").mkdir()
    process = start(verb, *target, *inputs, tmp_path / "many.npy", TMPDIR=scratch)

    def simulating():
        return any(scratch.glob("*/output.bin")) and "+verilator" in descendants(process)

    interrupt(process, simulating, send, number)
    assert not descendants(process)
    assert not any(scratch.iterdir())


def test_an_interrupted_build_leaves_a_cache_that_two_commands_can_share(target, tmp_path):
    cache, scratch = tmp_path / "mon caché", tmp_path / "scratch"
    for folder in cache, scratch:
        folder.mkdir()
    for name in "tools", "runtimes":
        (cache / name).symlink_to(files.cache_folder(name))
    environment = {"BITMILL_CACHE": cache, "TMPDIR": scratch}

    process = start("simulate", *target, **environment)
    interrupt(process, lambda: "cc1plus" in descendants(process), os.kill, signal.SIGINT)
    wait_until(lambda: not descendants(process), seconds=1)
    assert not any(scratch.iterdir())

    both = [start("simulate", *target, "--json", **environment) for _ in range(2)]
    first, second = (json.loads(process.communicate(timeout=300)[0]) for process in both)
    assert first["bit_exact"] is True and second == first
    assert len([path for path in (cache / "simulators").iterdir() if not path.suffix]) == 1
