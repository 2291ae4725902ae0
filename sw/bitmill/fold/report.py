"""How closely an integer model follows the network that it came from."""

import math
from dataclasses import dataclass

import numpy as np

from bitmill import golden
from bitmill.fold.float_steps import Floats
from bitmill.fold.folding import Folded
from bitmill.fold.graph import Convolution, Graph
from bitmill.fold.observation import Run, batches
from bitmill.model import INPUT


@dataclass(frozen=True)
class Report:
    """How closely an integer model follows its network."""

    samples: int
    """How many inputs the figures rest on. None of them set the ranges."""
    agreement: float
    """The share of samples whose first output is largest at the same place as the source's."""
    error: float
    """The outputs' root-mean-square difference from the source's, relative to their size."""
    saturation: dict[str, float]
    """For each layer with a calibrated range, the share of its values that reach the limit."""
    plain_layers: tuple[str, ...]
    """The layers whose float weights were rounded to 8 bits."""
    rounded: dict[str, int]
    """The layers, and perhaps "input", whose results the source leaves in float; and their bits."""
    constant: bool
    """Whether several samples all got the same first output."""

    def __str__(self) -> str:
        lines = [
            f"The integer model agrees with its source on {self.agreement:.1%} of {self.samples} "
            f"held-out samples, and its outputs differ by {self.error:.2%} (RMS)."
        ]
        if self.constant:
            lines.append("It gave all of them the same output: is the network trained?")
        if self.plain_layers:
            lines.append(f"Float layers, deployed at 8 bits: {', '.join(self.plain_layers)}.")
        if any(self.saturation.values()):
            name, share = max(self.saturation.items(), key=lambda item: item[1])
            lines.append(f"Most saturated: '{name}', with {share:.3%} of its values at a limit.")
        return "\n".join(lines)


def compare(graph: Graph, folded: Folded, run: Run, samples: Floats) -> Report:
    """Run the integer model and the source network on the same samples."""
    model = folded.model
    engine = golden.Engine(model)
    names = list({*folded.limits, *(output.layer for output in model.outputs)})
    agreed, difference, size, answers = 0, 0.0, 0.0, set()
    saturated = dict.fromkeys(folded.limits, 0)
    for batch in batches(graph, samples):
        layers = engine.compute(model.input.quantize(batch), names)
        for name, limits in folded.limits.items():
            saturated[name] += sum(int((layers[name] == limit).sum()) for limit in limits)
        ours = [output.dequantize(layers[output.layer]) for output in model.outputs]
        theirs = run(batch, lambda view, tensor: None)
        first, second = (y[0].reshape(len(batch), -1).argmax(axis=1) for y in (ours, theirs))
        agreed += int((first == second).sum())
        answers |= {hash(y.tobytes()) for y in ours[0]}
        for a, b in zip(ours, theirs, strict=True):
            difference += np.square(a - b, dtype=np.float64).sum()
            size += np.square(b, dtype=np.float64).sum()
    count = len(samples)
    return Report(
        samples=count,
        agreement=agreed / count,
        error=math.sqrt(difference / (size or 1)),
        saturation={name: n / (count * model.types[name].size) for name, n in saturated.items()},
        plain_layers=tuple(
            node.name
            for node in graph.nodes
            if isinstance(node.op, Convolution) and node.op.encoding is None
        ),
        rounded=_rounded(folded),
        constant=len(answers) == 1 < count,
    )


def _rounded(folded: Folded) -> dict[str, int]:
    model, claims = folded.model, folded.claims.results
    ops = [(INPUT, model.input), *((layer.name, op) for layer in model.layers for op in layer.ops)]
    return {name: bits for name, op in ops if id(op) in claims and (bits := claims[id(op)].bits)}
