"""What a design must have for a job to run on it, and the refusal when it does not."""

from collections.abc import Sequence

from bitmill.errors import BitmillError
from bitmill_hw import isa
from bitmill_hw.compiler import windows
from bitmill_hw.compiler.steps import Step
from bitmill_hw.compiler.tasks import Task
from bitmill_hw.design import Design
from bitmill_hw.frame import Memory
from bitmill_hw.units.transfer import Format

MEMORY_NAMES = {
    Memory.CODES: "code memory",
    Memory.BYTES: "byte memory",
    Memory.VALUES: "value memory",
    Memory.BIT_WEIGHTS: "weight memory",
    Memory.BYTE_WEIGHTS: "byte weight memory",
    Memory.VECTOR_WEIGHTS: "vector weight memory",
    Memory.TAPS: "tap memory",
    Memory.BYTE_TAPS: "byte tap memory",
    Memory.AFFINES: "affine memory",
    Memory.THRESHOLDS: "threshold memory",
    Memory.BORDERS: "border memory",
    Memory.LOOKUPS: "look-up memory",
    Memory.PROGRAM: "program memory",
    Memory.BACKING: "backing store",
}


class DoesNotFit(BitmillError):
    """A layer needs something that the design lacks. If that is room, it is `words` of `memory`."""

    def __init__(
        self, layer: str, needs: str, has: str, memory: Memory | None = None, words: int = 0
    ) -> None:
        self.layer, self.needs, self.has, self.memory, self.words = layer, needs, has, memory, words
        super().__init__(
            f"{self.reason('the design')}\n"
            "Generate a design for the model: bitmill generate --for MODEL -o DESIGN"
        )

    def reason(self, design: str) -> str:
        return f"layer '{self.layer}' needs {self.needs}, and {design} has {self.has}."


def size_text(design: Design, memory: Memory, words: int) -> str:
    """Describe the size of one copy of a memory."""
    machine = isa.machine(design)
    if storage := machine.storages.get(memory):
        bits = design.lanes * storage.slots * storage.bits
    else:
        bits = sum(machine.tables.get(memory, [design.bus_bits]))
    size = -(-words * bits // 8)
    return f"{size / 1024:,.1f} KiB" if size >= 10240 else f"{size:,} bytes"


def short_of(design: Design, memory: Memory, layer: str, words: int, note: str = "") -> DoesNotFit:
    needs = f"{size_text(design, memory, words)} of {MEMORY_NAMES[memory]}{note}"
    return DoesNotFit(layer, needs, size_text(design, memory, design.depth(memory)), memory, words)


def widths(step: Step, rows: int) -> dict[str, int]:
    """Return the least widths of coordinates that admit a step."""
    spans = (tensor.span for tensor, _ in (*step.reads, *step.writes))
    return {
        "extent_bits": windows.extent(step, rows).bit_length(),
        "span_bits": max(spans).bit_length(),
    }


def check(tasks: Sequence[Task], design: Design) -> None:
    """Refuse a job for which the design lacks a unit, or has too narrow a one."""
    for task in tasks:
        layer = task.step.layer
        for name, need in task.needs().items():
            if (unit := getattr(design, name)) is None:
                raise DoesNotFit(layer, f"the {need.title}", "none")
            if gap := unit.lacks(need):
                raise DoesNotFit(layer, *gap)
        for name, bits in widths(task.step, design.rows).items():
            if bits > (have := getattr(design, name)) and (design.rows > 1 or name != "span_bits"):
                raise DoesNotFit(layer, f"{bits}-bit image coordinates", f"{have}-bit ones")


def first_format(layer: str, wanted: Sequence[Format], *offered: Sequence[Format]) -> Format:
    """Return the first of the wanted formats that is in each of the offered lists."""
    for kind in wanted:
        if all(kind in formats for formats in offered):
            return kind
    raise DoesNotFit(layer, f"transfers of {wanted[0]}", "none")
