import json
from dataclasses import make_dataclass

import numpy as np
import pytest

import bitmill
import bitmill_boards
import reference
from bitmill.support import files
from bitmill_cli import demo


def test_the_demo_goes_from_digits_to_a_virtual_board(command, tmp_path, monkeypatch):
    """All but placing and routing, which test_bitstreams.py and bench/installs.py do."""
    asked = []
    routed = {"bitstream": "", "clock_mhz": 0, "fmax_mhz": 0, "link_fmax_mhz": 0, "resources": {}}

    def build(design, progress):
        asked.append(bitmill_boards.BoardDesign.load(design).board.name)
        return make_dataclass("Build", routed)(**routed)

    monkeypatch.setattr(bitmill_boards, "build", build, raising=False)
    folder = tmp_path / "ma démo"
    result = command("demo", "-o", folder, "--json")
    assert (result.code, asked) == (0, ["icebreaker"]), result.err
    report = json.loads(result.out)
    assert set(reference.json_keys("demo")) <= report.keys()
    assert report["accuracy"] > 0.95 and report["bit_exact"] is True
    scores = bitmill.golden.Engine(bitmill.load(report["model"]))(np.load(folder / "digits.npy"))
    assert report["answers"] == scores.argmax(axis=1).tolist()
    assert np.mean(np.equal(report["answers"], report["labels"])) > 0.9


@pytest.fixture
def tour(monkeypatch):
    """In place of the demo's work, this writes a model, and is interrupted if `stop` is set."""

    def write(run, *others):
        write.count += 1
        files.write(run / "model.bml", f"the demo's {write.count}")
        if write.stop:
            raise KeyboardInterrupt

    write.count, write.stop = 0, False
    monkeypatch.setattr(demo, "_tour", write)
    return write


def test_it_replaces_its_own_files_even_after_ctrl_c(command, tmp_path, tour):
    for tour.stop, code in (False, 0), (True, 130), (False, 0):
        assert command("demo", "-o", tmp_path).code == code
    assert (tmp_path / "run" / "model.bml").read_text() == "the demo's 3"


@pytest.mark.parametrize("earlier_demo", [False, True])
def test_it_keeps_a_run_that_is_not_its_own(command, tmp_path, tour, earlier_demo):
    if earlier_demo:
        command("demo", "-o", tmp_path)
    files.write(tmp_path / "run" / "model.bml", "mine")
    for _ in range(2):
        refused = command("demo", "-o", tmp_path)
        assert refused.code == 2 and "--force" in refused.err
    assert (tmp_path / "run" / "model.bml").read_text() == "mine"
    assert command("demo", "-o", tmp_path, "--force").code == 0
