"""How much work a model is, which decides how it is shared among samples and threads."""

from typing import NamedTuple, Self

from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.kernels import choice
from bitmill.model import Conv, Model

CYCLES_WORTH_A_THREAD = 300_000
_CYCLES_TO_MEET = 10_000


class Workload(NamedTuple):
    """Rough counts for one sample."""

    cycles: float
    dense_cycles: float
    """The part of the cycles that layers of one pixel take."""
    layers: int

    @classmethod
    def of(cls, model: Model, isa: InstructionSet) -> Self:
        types, total, dense = model.types, 0.0, 0.0
        for layer in model.layers:
            x = types[layer.source]
            total += (x.size + types[layer.name].size) / isa.lanes
            if isinstance(layer.gather, Conv):
                cost = min(choice.cycles(layer.gather, x, isa).values())
                total += cost
                dense += cost * (layer.gather.result(x).shape[1:] == (1, 1))
        return cls(total, dense, sum(layer.gather is not None for layer in model.layers))

    def threads(self, available: int) -> int:
        """Choose the threads for one sample. Each must repay its waking, and its waits."""
        worth = self.cycles / (CYCLES_WORTH_A_THREAD + _CYCLES_TO_MEET * self.layers)
        return max(1, min(available, int(worth)))
