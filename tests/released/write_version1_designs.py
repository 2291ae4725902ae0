"""Writes the design folders in version1/designs. It ran once, on the code of release 0.1.0
(commit e9fd547):

    PYTHONPATH=RELEASE/sw:RELEASE/hw:RELEASE/boards python tests/released/write_version1_designs.py

Only their JSON files are kept: nothing else of a folder is carried over.
"""

import shutil
import tempfile
from pathlib import Path

import bitmill
import bitmill_boards
import bitmill_hw
from bitmill_hw.budget import Budget, external_memory

HOME = Path(__file__).with_name("version1") / "designs"

if __name__ == "__main__":
    lenet, resnet = ([bitmill.load(f"pretrained:{x}")] for x in ("lenet5-tbn", "resnet20-bireal"))
    external = Budget("xc7", bus_bits=32, backing=external_memory(32), needs_backing=True)
    with tempfile.TemporaryDirectory() as scratch:
        made = Path(scratch)
        bitmill_boards.generate(made / "icebreaker", "icebreaker", lenet)
        slower = {"clock_mhz": 50, "baud": 1_000_000}
        bitmill_boards.generate(made / "ulx3s", "ulx3s-85f", lenet, "1x8x32", **slower)
        bitmill_boards.generate(made / "pynq", "pynq-z2", resnet, "2x16x32")
        bitmill_hw.generate(made / "core", resnet, "1x8x32")
        bitmill_hw.generate(made / "external", lenet, "2x4x22", external, latency=True)
        for path in made.glob("*/*.json"):
            (HOME / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, HOME / path.parent.name)
