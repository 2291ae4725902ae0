"""The PYNQ driver file, in a Python of its own, against a mock of PYNQ over the simulator.

BITMILL_PYNQ_PYTHON names a Python like the board's: 3.10, with NumPy 1 and nothing else.
"""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Client, Listener
from pathlib import Path

import numpy as np
import pytest

import bitmill_boards
from bitmill import BitmillError, golden
from bitmill.batches import Layout
from bitmill.model import BIPOLAR, Rounding, signed
from bitmill_boards.folder import write_design
from bitmill_sim.simulator import Simulator
from support import boards, designs
from support.random_models import Builder, graph

MOCK = Path(boards.__file__).with_name("mock_pynq.py")
PYTHON = os.environ.get("BITMILL_PYNQ_PYTHON", sys.executable)
PORT = "ssh://xilinx@board.invalid:2222"


@pytest.fixture
def target(tmp_path):
    board = bitmill_boards.find_board("pynq-z2").replace(bus_bits=designs.EXTERNAL.bus_bits)
    made = write_design(tmp_path / "design", board, designs.EXTERNAL)
    made.bitstream.write_text(str(made.identity))
    made.bitstream.with_suffix(".hwh").touch()
    return made


@pytest.fixture
def board(tmp_path, tmp_path_factory, monkeypatch):
    """Puts an `ssh` on PATH that runs its command here. Each overlay gets a core out of reset."""
    design = designs.EXTERNAL
    (tools := tmp_path / "bin").mkdir()
    scripts = {
        "ssh": f'echo "$@" > "{tools}/asked"; echo Welcome; for last; do :; done; sh -c "$last"',
        "sudo": 'shift; exec "$@"',
        "python3": f'PYTHONPATH="{tools}" exec "{PYTHON}" -B "$@"',
    }
    shutil.copy(MOCK, tools / "pynq.py")
    for name, script in scripts.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    address = str(tmp_path_factory.mktemp("p") / "fabric")  # a socket's path must be short
    monkeypatch.setenv("BITMILL_FABRIC", address)
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    stop, write = threading.Event(), Simulator.write
    # The simulator would set the memory's base by itself, which is the driver's work.
    monkeypatch.setattr(Simulator, "write", lambda *_: None)

    def serve(listener):
        while (fabric := listener.accept()) and not stop.is_set():
            with fabric, designs.running(design) as core, suppress(EOFError):
                core.write = partial(write, core)
                core.memory_bytes = lambda: design.program_limit * design.bus_bits // 8
                while True:
                    name, *arguments = fabric.recv()
                    fabric.send(getattr(core, name)(*arguments))

    with Listener(address) as listener:
        server = threading.Thread(target=serve, args=[listener], daemon=True)
        server.start()
        yield tools
        stop.set()
        Client(address).close()
        server.join()


def test_deploy_and_every_layer_through_ssh(target, board):
    model, x = boards.two_layers()
    assert bitmill_boards.deploy(model, target.folder, PORT).loaded
    assert "-p 2222 xilinx@board.invalid" in (board / "asked").read_text()
    with bitmill_boards.Engine(model, target.folder, PORT) as engine:
        np.testing.assert_equal(engine.trace(x[:2]), golden.Engine(model).trace(x[:2]))
        with pytest.raises(BitmillError, match="another program is using"):
            bitmill_boards.Engine(model, target.folder, PORT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('self.write(self.registers["MEMORY_BASE"]', "print(0", "MEMORY_BASE was set"),
        ("sink.invalidate()", "pass", "differs from the golden model"),
        ('pynq.Clocks.fclk0_mhz = settings["clock_mhz"]', "pass", "clock is 62.5 MHz"),
    ],
)
def test_the_mock_fails_a_careless_driver(target, board, old, new, message):
    driver = target.folder / "bitmill_pynq.py"
    assert old in driver.read_text()
    driver.write_text(driver.read_text().replace(old, new))
    with pytest.raises(BitmillError, match=message):
        bitmill_boards.deploy(boards.two_layers()[0], target.folder, PORT)


def test_what_is_missing_or_stale_is_named(target, board):
    def refusal(port=PORT):
        with pytest.raises(BitmillError) as error:
            bitmill_boards.deploy(boards.two_layers()[0], target.folder, port)
        return str(error.value)

    assert "ssh://USER@HOST" in refusal(None)
    for port in "ssh://-oProxyCommand=x", "ssh://a b", "/dev/null":
        assert "does not name a PYNQ board" in refusal(port)
    target.bitstream.write_text("1")
    assert "was not built from the files" in refusal()
    (board / "ssh").write_text("#!/bin/sh\necho Permission denied >&2; exit 255\n")
    assert "Permission denied" in refusal()
    target.bitstream.unlink()
    assert "vivado -mode batch" in refusal()


NOTEBOOK = """
import sys
import numpy as np
from bitmill_pynq import DriverError, Network

first = Network()
given = np.load("inputs.npz")
for index in range(len(given)):
    net = Network(index, first.accelerator)
    y = net(given[f"arr_{index}"])
    np.savez(f"outputs{index}.npz", *(y if isinstance(y, tuple) else [y]))
for wrong in given["arr_0"] / 255, given["arr_0"][..., :2]:
    try:
        first(wrong)
    except DriverError as error:
        print(error)
print(ascii(first.classes), any(name.startswith("bitmill.") for name in sys.modules))
"""


def in_a_notebook(folder, board, inputs):
    np.savez(folder / "inputs.npz", *inputs)
    (folder / "notebook.py").write_text(NOTEBOOK)
    printed = subprocess.check_output([board / "python3", "notebook.py"], cwd=folder, text=True)
    return printed, [list(np.load(folder / f"outputs{k}.npz").values()) for k in range(len(inputs))]


def test_a_notebook_gets_goldens_outputs(target, board, command, tmp_path):
    colours = boards.colours().replace(classes=("'; exit() #", "café\n", "[str] = []\n"))
    pixels = np.random.default_rng(0).integers(256, size=(3, *Layout.of(colours.input).shape))
    dense = Builder(0, (21, 1, 1), BIPOLAR, samples=7)
    dense.layer(dense.conv(5, (1, 1), signed(8)))
    ending = {"activation": "softmax", "rounding": Rounding(step=1 / 64, low=0, high=64)}
    mlp = dense.model()
    mlp = mlp.replace(outputs=[mlp.outputs[0].model_copy(update=ending)])
    cases = [(colours, pixels.astype(np.uint8)), boards.two_layers(), (mlp, dense.x)]
    cases += [graph(seed, channels=6, size=5) for seed in range(4)]
    models, inputs = zip(*cases, strict=True)
    assert any(model.outputs[1:] for model in models)
    folder = write_design(tmp_path / "all", target.board, target.design, None, models).folder
    for path in target.folder.glob("bitmill.[bh]*"):
        shutil.copy(path, folder)

    printed, outputs = in_a_notebook(folder, board, inputs)
    for (model, x), got in zip(cases, outputs, strict=True):
        expected = golden.Engine(model)(x)
        np.testing.assert_equal(got, list(expected) if model.outputs[1:] else [expected])
    assert "takes uint8 pixels" in printed and "a sample has shape" in printed
    assert f"{list(colours.classes)!a} False" in printed

    # Retrained weights need another driver, and no other overlay.
    colours.save(tmp_path / "new.bml")
    arguments = "--design", target.folder, "-o", folder, "--force"
    assert "bitmill_pynq.py" in command("compile", tmp_path / "new.bml", *arguments).out
    np.testing.assert_equal(in_a_notebook(folder, board, inputs[:1])[1], outputs[:1])
