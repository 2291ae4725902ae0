"""Choosing the sites of a netlist's block RAMs and multipliers, before nextpnr places its logic.

On a full part nextpnr throws these blocks far from their logic, which doubles the wire. Here each
connection is a spring. The logic settles wherever its springs pull it, so it can be eliminated,
which leaves a small assignment problem among the blocks.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import splu

from bitmill_boards import flows
from bitmill_boards.families.base import Flow

Floats = NDArray[np.float64]
Module = dict[str, Any]
"""As Yosys and nextpnr write one in JSON."""

_GLOBAL_FANOUT = 300
"""A net with more sinks than this, such as a clock, goes everywhere."""
_SLACK_SPRING = 1e-6
"""It holds logic that no block or pin does."""
_LOGIC_DENSITY = 0.7
"""The share of LUTs that nextpnr fills where it places logic."""
_MOVES_PER_BLOCK = 1000


def pin_blocks(folder: Path, flow: Flow, fill: float, seed: int) -> None:
    """Give each block in a folder's netlist a site. `fill` is the share of the LUTs in use."""
    if not flow.blocks:
        return
    design = json.loads((folder / flows.NETLIST).read_bytes())
    top = next(x for x in design["modules"].values() if x["attributes"].get("top"))
    cells, survey = list(top["cells"].values()), _survey(folder, flow, top)
    blocks, sites, kinds = [], [], []
    for kind, count in flow.blocks.items():
        ours = [index for index, cell in enumerate(cells) if cell["type"] == kind]
        if len(ours) > count:
            return  # nextpnr says that it does not fit
        found = sorted((_site(x) for x in survey["cells"].values() if x["type"] == kind), key=_at)
        # Blocks that are packed tighter than their logic can be would leave it no room.
        kept = min(count, round(len(ours) / min(1, fill / _LOGIC_DENSITY)))
        sites += [found[index * count // kept] for index in range(kept)]
        blocks += ours + [-1] * (kept - len(ours))
        kinds += [kind] * kept
    if not sites:
        return
    pins = _pins(top, survey)
    springs = stiffness(cells, blocks, list(pins))
    points = np.array([_at(site) for site in (*sites, *pins.values())], float)
    chosen = anneal(springs, points, np.array(kinds), seed)
    for block, site in zip(blocks, chosen, strict=True):
        if block >= 0:
            cells[block]["attributes"]["BEL"] = sites[site]
    (folder / flows.NETLIST).write_text(json.dumps(design))


def _survey(folder: Path, flow: Flow, top: Module) -> Any:
    """Place a module with the same pins and a cell for every site, to learn where they are."""
    cells = {
        f"{kind}{index}": {"type": kind, "port_directions": {}, "connections": {}}
        for kind, count in flow.blocks.items()
        for index in range(count)
    }
    nets = itertools.count(2)
    ports = {
        name: {"direction": "input", "bits": [next(nets) for _ in port["bits"]]}
        for name, port in top["ports"].items()
    }
    module = {"attributes": top["attributes"], "ports": ports, "cells": cells, "netnames": {}}
    (folder / "sites.json").write_text(json.dumps({"modules": {"sites": module}}))
    flows.run([*flow.survey, "--quiet", "--json", "sites.json", "--write", "sited.json"], folder)
    (placed,) = json.loads((folder / "sited.json").read_bytes())["modules"].values()
    return placed


def _site(cell: Any) -> str:
    return str(cell["attributes"]["NEXTPNR_BEL"])


def _at(site: str) -> tuple[int, int]:
    x, y = re.findall(r"\d+", site)[:2]
    return int(x), int(y)


def _pins(top: Module, survey: Module) -> dict[int, str]:
    """The site of each net that is a port's."""
    buffers = {name.partition("$")[0]: cell for name, cell in survey["cells"].items()}
    return {
        net: _site(buffers[f"{name}[{index}]" if port["bits"][1:] else name])
        for name, port in top["ports"].items()
        for index, net in enumerate(port["bits"])
        if isinstance(net, int)
    }


def stiffness(cells: Sequence[Any], blocks: Sequence[int], pins: Sequence[int]) -> Floats:
    """The stiffness matrix of the blocks and then the pins. A block of −1 is an empty site."""
    ends: dict[int, list[int]] = defaultdict(list)
    for index, cell in enumerate(cells):
        for port, nets in cell["connections"].items():
            drives = cell["port_directions"][port] == "output"
            for net in nets:
                if isinstance(net, int):
                    ends[net].insert(0 if drives else len(ends[net]), index)
    for index, net in enumerate(pins, len(cells)):
        ends[net].insert(0, index)
    drivers, sinks, weights = np.array(
        [
            (driver, sink, len(rest) ** -0.5)
            for driver, *rest in ends.values()
            if len(rest) <= _GLOBAL_FANOUT
            for sink in rest
        ]
    ).T
    # One more node, with no springs, stands for every empty site.
    size = len(cells) + len(pins) + 1
    links = sparse.csr_array((weights, (drivers.astype(int), sinks.astype(int))), (size, size))
    whole = sparse.csgraph.laplacian(links + links.T).tocsr()
    held = np.array([*blocks, *range(len(cells), size - 1)]) % size
    free = np.setdiff1d(np.arange(size), held)
    logic = whole[free][:, free] + _SLACK_SPRING * sparse.eye_array(len(free))
    factors = splu(logic.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    pulls = whole[free][:, held].tocsc()
    eased = [pulls.T @ factors.solve(pulls[:, [k]].toarray().ravel()) for k in range(len(held))]
    springs: Floats = whole[held][:, held].toarray() - np.array(eased)
    return springs - np.diag(springs.sum(axis=1))


def anneal(springs: Floats, points: Floats, kinds: NDArray[Any], seed: int) -> NDArray[np.intp]:
    """For each block, the index of its site. Only blocks of one kind change places."""
    count, random = len(kinds), np.random.default_rng(seed)
    order, at = np.arange(count), points @ [1, 1j]
    force, own = springs @ at, springs.diagonal()
    peers = {kind: np.flatnonzero(kinds == kind) for kind in kinds}
    real = np.flatnonzero(own[:count] > 0)
    hottest = own[real].mean() * at[:count].var()
    for temperature in np.geomspace(hottest, hottest / 1000, _MOVES_PER_BLOCK * len(real)):
        a = real[random.integers(len(real))]
        others = peers[kinds[a]]
        step = at[others] - at[a]
        gain = 2 * (step.conj() * (force[a] - force[others])).real
        cost = gain + abs(step) ** 2 * (own[a] + own[others] - 2 * springs[a, others])
        b = others[np.argmin(cost - temperature * random.gumbel(size=len(others)))]
        force += (springs[a] - springs[b]) * (at[b] - at[a])
        at[[a, b]], order[[a, b]] = at[[b, a]], order[[b, a]]
    return order
