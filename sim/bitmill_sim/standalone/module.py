"""`simulate` for a stand-alone design: its module from reset, against the golden model."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill.batches import as_batch
from bitmill.errors import BitmillError, MismatchError
from bitmill.model import Model
from bitmill.support import files
from bitmill.support.arguments import checked
from bitmill_boards.standalone.answers import Answer, Expectation
from bitmill_boards.standalone.design import StandaloneDesign
from bitmill_boards.standalone.edges import Edges
from bitmill_hw.compiler.cycles import MEMORY_LATENCY
from bitmill_sim.comparison import DEFAULT_SAMPLES
from bitmill_sim.executable import verilate
from bitmill_sim.standalone import running

AWAIT_IDLE = np.array([1 << 9], np.uint16)
"""In a script: send no more until the module has become idle."""

_FIRST = 1 << 8
_PATIENCE = 4
"""How many times its modelled cycles a frame may take before the design counts as hung."""


def marked(samples: NDArray[np.uint8]) -> NDArray[np.uint16]:
    """Return the part of a script that sends some samples, of which the first starts a frame."""
    words = samples.ravel().astype(np.uint16)
    words[:1] |= _FIRST
    return words


@dataclass(frozen=True)
class Trace:
    answers: list[Answer]
    cycles: dict[str, list[int]]
    """When each of these happened: loaded, error, first, dropped, answer, finished."""


def play(
    target: StandaloneDesign,
    image: bytes,
    script: Sequence[NDArray[np.uint16]],
    *,
    stalls: float = 0.0,
    seed: int = 0,
    waves: Path | None = None,
    memory_bytes: int | None = None,
    progress: Callable[[int], None] = lambda answers: None,
) -> Trace:
    """Run the module on a script, with `image` in any flash, until it ends or nothing happens."""
    design, standalone = target.design, target.standalone
    flags = ["-DFLASH"] * bool(standalone.store.members()) + ["-DAXI"] * design.has_axi_master
    options = [x for flag in flags + ["-DWAVES"] * bool(waves) for x in ("-CFLAGS", flag)]
    sources = target.read_verilog() | running.models("module.cpp")
    executable = verilate(target.module_path.stem, sources, options + ["--trace"] * bool(waves))
    pace, slowdown = standalone.pace, 1 / (1 - stalls)
    patience = _PATIENCE * (pace.latency + standalone.format.samples + pace.patience + pace.startup)
    settings = {
        "mhz": standalone.clock_mhz, "seed": seed % 2**30, "stalls": stalls,
        "load": slowdown * running.load_cycles(standalone, len(image)),
        "patience": slowdown * patience, "address": running.flash_address(standalone),
        "latency": MEMORY_LATENCY,
        "memory_bytes": memory_bytes or design.program_limit * design.bus_bits // 8,
    }  # fmt: skip
    contents = {"flash.bin": image, "samples.bin": np.concatenate(script).tobytes()}
    trace, values = Trace([], defaultdict(list)), []
    with tempfile.TemporaryDirectory(prefix="bitmill-") as folder:
        for event, (number,) in running.events(executable, Path(folder), contents, settings):
            if event == "value":
                values.append(number)
            elif event == "best":
                best = number if standalone.format.classes else None
                trace.answers.append(Answer(tuple(values), best))
                values.clear()
                progress(len(trace.answers))
            else:
                trace.cycles[event].append(number)
        if waves:
            with files.atomic(waves) as scratch:
                shutil.move(Path(folder, "waves.vcd"), scratch)
    return trace


@dataclass(frozen=True)
class StandaloneReport:
    """What a simulation with no host found."""

    array: str
    samples: int
    load_cycles: int
    """From reset until the model was loaded."""
    cycles_per_frame: float
    """From the first sample to the last score, over frames that come as fast as they are taken."""
    latency_cycles: int
    """The same count for a single frame."""
    classes: list[int | None]
    """The hardware's, for each frame."""
    layers: list[str]
    """Those whose values were compared: the outputs."""
    mismatch: str | None

    @property
    def bit_exact(self) -> bool:
        return self.mismatch is None

    def summary(self) -> dict[str, Any]:
        """Return the report as JSON values."""
        layers = [{"name": name, "match": self.bit_exact} for name in self.layers]
        return vars(self) | {"bit_exact": self.bit_exact, "layers": layers}


@checked
def simulate_standalone(
    model: Model,
    design: str | Path,
    inputs: ArrayLike | None = None,
    samples: int | None = None,
    *,
    waves: str | Path | None = None,
    stalls: float = 0.0,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> StandaloneReport:
    """Let a stand-alone module load `model` itself, and compare its answers with golden's.

    After the frames come a lone one, and a short and a long one, each followed by a good one. The
    arguments are as for `simulate`, but `inputs` are pixels, and `progress` counts answers.
    """
    if waves:
        files.check_place(Path(waves))
    if not 0 <= stalls <= 0.9:
        raise BitmillError(f"the share of stalled cycles must be from 0 to 0.9, not {stalls}.")
    if (samples is not None and samples < 1) or seed < 0:
        raise BitmillError("simulate needs at least one sample, and a seed of 0 or more.")
    target, edges = StandaloneDesign.load(design), Edges(model)
    image = target.image_of(model)
    if inputs is None:
        shape = samples or DEFAULT_SAMPLES, *edges.format.shape
        pixels = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    else:
        pixels = edges.pixels(as_batch(model, inputs)[:samples])
    count, first, last = len(pixels), marked(pixels[0]), marked(pixels[-1])
    short, long = marked(~pixels[0])[:-1], marked(np.append(~pixels[0], np.uint8(0)))
    script = [AWAIT_IDLE, *map(marked, pixels), AWAIT_IDLE, first, AWAIT_IDLE]
    script += [short, last, long, first, AWAIT_IDLE]
    answered, drops = [*range(count), 0, count - 1, 0], 1 + bool(len(short))
    trace = play(
        target, image, script,
        stalls=stalls, seed=seed, waves=Path(waves) if waves else None,
        progress=lambda done: progress(done, len(answered)) if progress else None,
    )  # fmt: skip
    at = trace.cycles
    if at["error"] or not at["finished"] or len(trace.answers) <= count:
        cause = "raised its error pin" if at["error"] else "stopped answering"
        raise MismatchError(f"the design {cause} after {len(trace.answers)} frames.")
    expected = Expectation(model, pixels)
    problems = list(map(expected.problem, answered, trace.answers))
    if (len(trace.answers), len(at["dropped"])) != (len(answered), drops):
        problems.append(
            f"the design answered {len(trace.answers)} frames and dropped {len(at['dropped'])}, "
            f"of {len(answered)} good ones and {drops} of the wrong length."
        )
    starts, ends = at["first"], at["answer"]
    return StandaloneReport(
        str(target.design.array), count, at["loaded"][0],
        (ends[count - 1] - starts[0]) / count, ends[count] - starts[count],
        [answer.best for answer in trace.answers[:count]], edges.layers,
        next(filter(None, problems), None),
    )  # fmt: skip
