"""The sites that block RAMs and multipliers are given."""

import json
import re
from itertools import pairwise

import numpy as np
import pytest

import bitmill_boards
from bitmill_boards import families, floorplan, flows


def cell(kind, takes, gives):
    directions = {"I": "input", "O": "output"}
    connections = {"I": takes, "O": gives}
    return {
        "type": kind,
        "attributes": {},
        "port_directions": directions,
        "connections": connections,
    }


def test_logic_between_blocks_acts_as_springs_in_series():
    kinds = "RAM", "FF", "FF", "RAM", "RAM"
    chain = [cell(kind, [net], [net + 1]) for net, kind in enumerate(kinds)]
    springs = floorplan.stiffness(chain, [0, 3, 4, -1], [])
    expected = [[1 / 3, -1 / 3, 0, 0], [-1 / 3, 4 / 3, -1, 0], [0, -1, 1, 0], [0, 0, 0, 0]]
    assert springs == pytest.approx(np.array(expected), abs=1e-5)


def test_a_chain_of_blocks_is_laid_out_from_its_pin(tmp_path):
    """On a real part's sites, with the chain's cells in no order."""
    board = bitmill_boards.find_board("ulx3s-25f")
    flow, links = families.of(board).flow(board), 20
    cells = {f"ram{k}": cell("DP16KD", [k + 2], [k + 3]) for k in range(links)}
    names = np.random.default_rng(0).permutation(list(cells))
    top = {
        "attributes": {"top": 1},
        "ports": {"rx": {"direction": "input", "bits": [2]}},
        "cells": {name: cells[name] for name in names},
    }
    (tmp_path / flows.NETLIST).write_text(json.dumps({"modules": {"top": top}}))
    (tmp_path / "bitmill.lpf").write_text('LOCATE COMP "rx" SITE "M1";\n')  # on the left edge
    floorplan.pin_blocks(tmp_path, flow, fill=0.1, seed=1)
    placed = json.loads((tmp_path / flows.NETLIST).read_text())["modules"]["top"]["cells"]
    sites = [placed[name]["attributes"]["BEL"] for name in cells]
    points = [np.array(re.fullmatch(r"X(\d+)/Y(\d+)/EBR\d", x).groups(), int) for x in sites]
    assert len(set(sites)) == links
    assert points[0][0] < 10
    assert max(abs(a - b).sum() for a, b in pairwise(points)) <= 16
