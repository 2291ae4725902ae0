"""Simulating a model, and comparing every layer of the Verilog's with the golden model's."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill import golden
from bitmill.batches import as_batch, random_values
from bitmill.errors import BitmillError
from bitmill.model import INPUT, Model
from bitmill.support import files
from bitmill.support.arguments import checked
from bitmill_hw.compiler.program import Program
from bitmill_hw.driver import Device
from bitmill_hw.fabric import ceil_div
from bitmill_hw.performance import predict, utilization
from bitmill_sim.simulator import Simulator
from bitmill_sim.target import DesignSource, prepare

DEFAULT_SAMPLES = 4
_OTHER_TRACES = ".fst", ".ghw", ".gz", ".saif", ".fsdb"


@dataclass(frozen=True)
class Mismatch:
    """The first value of a layer that differs."""

    layer: str
    sample: int
    position: tuple[int, int, int]
    """The value's channel, y and x."""
    hardware: int
    golden: int
    wrong: NDArray[np.bool_] = field(repr=False)
    """A mask of every value that differs in that sample."""

    def __str__(self) -> str:
        channel, y, x = self.position
        return (
            f"layer '{self.layer}' differs at sample {self.sample}, channel {channel}, y {y}, "
            f"x {x}: the hardware gave {self.hardware} and golden {self.golden} "
            f"({self.wrong.sum():,} of that sample's {self.wrong.size:,} values differ)."
        )


@dataclass
class LayerResult:
    """One layer's cycles in the simulator, and its first wrong value if it has one."""

    name: str
    op: str
    shape: tuple[int, int, int]
    bits: int
    modelled_cycles: int
    bottleneck: str
    cycles: int = 0
    """The hardware's count for one batch. A layer that is fused into another has none."""
    utilization: float = 0.0
    mismatch: Mismatch | None = None

    def compare(self, hardware: NDArray[Any], expected: NDArray[Any], first_sample: int) -> None:
        """Keep the first difference in a batch, unless an earlier batch had one."""
        wrong = hardware != expected
        if self.mismatch is None and wrong.any():
            sample, channel, y, x = place = tuple(map(int, np.argwhere(wrong)[0]))
            values = int(hardware[place]), int(expected[place])
            self.mismatch = Mismatch(
                self.name, first_sample + sample, (channel, y, x), *values, wrong[sample]
            )


@dataclass(frozen=True)
class Report:
    """What a simulation found."""

    program: Program
    samples: int
    cycles_per_frame: float
    """The cycles from a run's first input word to its last output word, divided by its samples."""
    latency_cycles: int
    """The same count for a single sample. For one layer, both are that layer's own cycles."""
    layers: list[LayerResult]
    earlier_layers: int = 0
    """How many layers ran first, to make the input of the one that was asked for."""

    @property
    def mismatch(self) -> Mismatch | None:
        """The earliest wrong layer's mismatch, which explains those after it."""
        return next((layer.mismatch for layer in self.layers if layer.mismatch), None)

    @property
    def bit_exact(self) -> bool:
        return self.mismatch is None

    @property
    def verdict(self) -> str:
        """Whether the layers matched, and on how many samples, as the start of a sentence."""
        subject = "Every layer" if len(self.layers) > 1 else "The layer"
        found = f"{subject} is bit-exact" if self.bit_exact else "NOT bit-exact"
        return f"{found} on {self.samples:,} sample{'s' * (self.samples != 1)}"

    def summary(self) -> dict[str, Any]:
        """Return the report as JSON values."""
        layers = [
            vars(layer)
            | {"match": not layer.mismatch, "mismatch": layer.mismatch and str(layer.mismatch)}
            for layer in self.layers
        ]
        return {
            "bit_exact": self.bit_exact,
            "cycles_per_frame": self.cycles_per_frame,
            "latency_cycles": self.latency_cycles,
            "samples": self.samples,
            "array": str(self.program.design.array),
            "layers": layers,
        }


@checked
def simulate(
    model: Model,
    design: DesignSource = None,
    inputs: ArrayLike | None = None,
    samples: int | None = None,
    *,
    layer: str | None = None,
    waves: str | Path | None = None,
    stalls: float = 0.0,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Run a model on a design's Verilog, and compare every layer with golden.

    The samples go through twice: with every layer read back as it is made, and then in one
    unbroken run, which gives the cycles a frame. Each layer is also timed on its own.

    Parameters
    ----------
    design
        A folder from `generate`, or a `Design`. By default one is sized for the model.
    inputs, samples
        A batch as an engine takes it, and how many of it to use. By default, random inputs.
    layer
        Run only this layer, from golden's values of what it reads. If the design cannot load
        those, the layers before it make them, outside the trace and the counts.
    waves
        Write a VCD trace here.
    stalls
        The share of cycles in which each bus stalls at random.
    progress
        Called with the cycles simulated so far, and the modelled total.
    """
    if waves:
        _check_waves(Path(waves))
    program, verilog = prepare(model, design, layer)
    rows = program.batch
    values = _input_values(model, inputs, samples, rows, seed)
    results = {
        cost.name: LayerResult(
            cost.name,
            cost.op,
            model.types[cost.name].shape,
            model.types[cost.name].encoding.bits,
            cost.cycles,
            cost.bottleneck,
        )
        for cost in predict(model, program)
    }
    reference = golden.Engine(model)
    batches = ceil_div(len(values), rows)
    total, done = (2 * batches + 2 if layer is None else batches) * program.cycles(), 0

    def advance(cycles: int) -> None:
        nonlocal done
        done += cycles
        if progress:
            progress(min(done, total), total)

    with Simulator(
        program.design, verilog, stalls=stalls, seed=seed, waves=Path(waves) if waves else None
    ) as simulator:

        def trace(making: Container[str] = ()) -> None:
            simulator.tracing = bool(waves) and (layer is None or layer in making)

        trace()
        device = Device(program.design, simulator)
        device.load(program)
        simulator.on_progress = advance
        for start in range(0, len(values), rows):
            expected = reference.compute(
                values[start : start + rows], [*program.job.inputs, *results]
            )
            given = {name: expected[name] for name in program.job.inputs}
            for run in device.step(program, given, trace):
                for name, tensor in run.tensors.items():
                    results[name].compare(tensor, expected[name], start)
        trace()
        # A fused layer is timed with the one in whose pass it is made, which comes last.
        timed = dict(device.time_layers(program, [program.job.steps[-1].layer] if layer else ()))
        for name, cycles in timed.items():
            results[name].cycles = cycles
            results[name].utilization = utilization(model, program, name, cycles)
        if layer is not None:
            # A layer that had to run before the one asked for is shown only if it is to blame.
            shown = [x for x in results.values() if x.name == layer or x.mismatch]
            (cycles,), earlier = timed.values(), len(program.by_layer) - 1
            return Report(program, len(values), cycles / rows, cycles, shown, earlier)

        whole = device.run(program, {INPUT: values})
        for name, tensor in reference.compute(values, list(whole.tensors)).items():
            results[name].compare(whole.tensors[name], tensor, 0)
        single = whole if batches == 1 else device.run(program, {INPUT: values[:1]})
    frame_cycles = whole.cycles / len(values)
    return Report(program, len(values), frame_cycles, single.cycles, list(results.values()))


def _check_waves(path: Path) -> None:
    if path.suffix.lower() in _OTHER_TRACES:
        raise BitmillError(f"traces are in VCD format. Name '{path}' '{path.with_suffix('.vcd')}'.")
    files.check_place(path)


def _input_values(
    model: Model, inputs: ArrayLike | None, samples: int | None, rows: int, seed: int
) -> NDArray[np.int32]:
    if samples is not None and samples < 1:
        raise BitmillError(f"simulate needs at least one sample, not {samples}.")
    if seed < 0:
        raise BitmillError(f"a seed is 0 or more, not {seed}.")
    if inputs is not None:
        return model.input.quantize(as_batch(model, inputs)[:samples])
    return random_values(model, samples or rows * ceil_div(DEFAULT_SAMPLES, rows), seed)
