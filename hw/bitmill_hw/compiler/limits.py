"""What a design must have for a pass to run on it, and the refusal when it does not."""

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
    return {
        "affine": step.affine is not None,
        "delta_bits": (step.source.type.size << 15).bit_length() if measures else 0,
        "accumulator_bits": step.accumulator_bits,
        "code_bits": 1 if step.finish == Finish.BARE else step.planes,
        "extent_bits": step.extent.bit_length(),
    }


_WIDTH_NAMES = {
    "delta_bits": "sums for its input-dependent Δ",
    "accumulator_bits": "accumulators",
    "code_bits": "outputs",
    "extent_bits": "image coordinates",
}


def check_units(step: Pass) -> None:
    design, needed = step.design, widths_needed(step)
    if needed["affine"] and not design.affine:
        raise DoesNotFit(step.layer, "an affine unit", "none")
    for parameter, name in _WIDTH_NAMES.items():
        need, have = needed[parameter], getattr(design, parameter)
        if need > have:
            raise DoesNotFit(
                step.layer, f"{need}-bit {name}", f"{have}-bit ones" if have else "none"
            )
    if step.rounds > ceil_div(isa.MAX_THRESHOLDS, design.comparators):
        assert step.threshold is not None
        needs = f"{step.threshold.levels.shape[1]} thresholds a channel"
        raise DoesNotFit(step.layer, needs, f"{isa.MAX_THRESHOLDS} at most, like every design")
