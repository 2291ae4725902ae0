"""What a design must have for a pass to run on it, and the refusal when it does not."""

from collections.abc import Callable

from bitmill.errors import BitmillError
from bitmill_hw import isa
from bitmill_hw.compiler.passes import Pass
from bitmill_hw.design import Design, ceil_div
from bitmill_hw.isa import Finish, Memory

MEMORY_NAMES = {
    Memory.ACTIVATIONS: "activation",
    Memory.WEIGHTS: "weight",
    Memory.PARAMETERS: "threshold",
    Memory.STEPS: "step-table",
    Memory.PROGRAM: "program",
}


class DoesNotFit(BitmillError):
    """A layer needs something that the design lacks."""

    def __init__(self, layer: str, needs: str, has: str) -> None:
        self.layer, self.needs, self.has = layer, needs, has
        super().__init__(
            f"{self.reason('the design')}\n"
            "Generate a design for the model: bitmill generate --for MODEL -o DESIGN"
        )

    def reason(self, design: str) -> str:
        return f"layer '{self.layer}' needs {self.needs}, and {design} has {self.has}."


def _kib(size: int) -> str:
    return f"{size / 1024:,.1f} KiB" if size >= 10240 else f"{size:,} bytes"


def short_of(design: Design, memory: Memory, layer: str, words: int, note: str = "") -> DoesNotFit:
    word = isa.word_beats(design, memory) * design.bus_bits // 8
    needs = f"{_kib(words * word)} of {MEMORY_NAMES[memory]} memory{note}"
    return DoesNotFit(layer, needs, _kib(isa.depth(design, memory) * word))


def short_of_backing(design: Design, layer: str, beats: int) -> DoesNotFit:
    size = design.bus_bits // 8
    needs = f"{_kib(beats * size)} of backing store, with the rest of the model"
    return DoesNotFit(layer, needs, _kib(design.program_limit * size))


def widths_needed(step: Pass) -> dict[str, int]:
    """The least value of each design parameter that admits a pass."""
    measures = step.finish == Finish.MEASURE
    steps = 1
    if step.threshold:
        steps = max(step.threshold.encoding.count - 1, ceil_div(step.threshold.levels.shape[1], 2))
    return {
        "affine": step.affine is not None,
        "delta_bits": (step.source.type.size << 15).bit_length() if measures else 0,
        "accumulator_bits": step.accumulator_bits,
        "code_bits": 1 if step.finish == Finish.BARE else step.planes,
        "extent_bits": step.extent.bit_length(),
        "pool_bits": (max(step.pooling.kernel) - 1).bit_length(),
        "code_steps": steps,
    }


_DESCRIPTIONS: dict[str, Callable[[int], str]] = {
    "affine": lambda _: "an affine unit",
    "delta_bits": lambda bits: f"{bits}-bit sums for an input-dependent Δ",
    "accumulator_bits": lambda bits: f"{bits}-bit accumulators",
    "code_bits": lambda bits: f"{bits}-bit outputs",
    "extent_bits": lambda bits: f"{bits}-bit image coordinates",
    "pool_bits": lambda bits: f"pool windows of up to {1 << bits}",
    "code_steps": lambda steps: f"{steps + 1}-level thresholds",
}


def check_units(step: Pass) -> None:
    for parameter, need in widths_needed(step).items():
        have, describe = getattr(step.design, parameter), _DESCRIPTIONS[parameter]
        if need > have:
            raise DoesNotFit(step.layer, describe(need), describe(have) if have else "none")
