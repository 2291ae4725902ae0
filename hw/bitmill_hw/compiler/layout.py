"""Deciding how each tensor is spread over the banks, and which memories hold it.

A core's rows take pixels that lie a span apart. A step with a stride of 2 therefore needs a source
with twice its result's span. Where two steps disagree, a copy lays the tensor out anew.
"""

import math
from collections import defaultdict
from dataclasses import replace
from fractions import Fraction

from bitmill.model import INPUT, Model, Threshold
from bitmill_hw.compiler import moves
from bitmill_hw.compiler.lowering import Choices, Lowering, takes_batches
from bitmill_hw.compiler.steps import LARGE_ELEMENTS, Held, Job, Passage, Step, Tensor
from bitmill_hw.frame import Memory
from bitmill_hw.units.core import Combine


class _Ratios:
    """Sets of tensors whose spans are fixed multiples of one another."""

    def __init__(self) -> None:
        self._sets: dict[Tensor, dict[Tensor, Fraction]] = {}
        self._factors: dict[Tensor, int] = defaultdict(lambda: 1)

    def _set(self, tensor: Tensor) -> dict[Tensor, Fraction]:
        return self._sets.setdefault(tensor, {tensor: Fraction(1)})

    def tie(self, source: Tensor, result: Tensor, ratio: Fraction, factor: int = 1) -> bool:
        """Ask that `source` has `ratio` times the span of `result`, a multiple of `factor`."""
        ours, theirs = self._set(source), self._set(result)
        scale = ratio * theirs[result] / ours[source]
        if ours is theirs and scale != 1:
            return False
        self._factors[result] = math.lcm(self._factors[result], factor)
        if ours is not theirs:
            if len(ours) > len(theirs):
                ours, theirs, scale = theirs, ours, 1 / scale
            for tensor, share in ours.items():
                theirs[tensor], self._sets[tensor] = share * scale, theirs
        return True

    def assign(self) -> None:
        """Give each set the smallest whole spans."""
        for shares in {id(shares): shares for shares in self._sets.values()}.values():
            units = [share / self._factors[tensor] for tensor, share in shares.items()]
            scale = Fraction(
                math.lcm(*(x.denominator for x in units)), math.gcd(*(x.numerator for x in units))
            )
            for tensor, share in shares.items():
                tensor.span = int(share * scale)


def _spread(steps: list[Step], narrowest: int) -> list[Step]:
    ratios, spread = _Ratios(), []

    def anew(step: Step, tensor: Tensor) -> Tensor:
        spread.append(
            replace(moves.copy(step.layer, tensor), result=replace(tensor, name=step.layer))
        )
        return spread[-1].result

    for step in steps:
        run = max(step.columns, key=lambda run: run.count)
        if run.count > 1 and run.stride > 0:
            wish = step.result, Fraction(run.stride, run.step), run.step
            loose = run.stride > 1 and step.result.width <= narrowest
            if loose or not ratios.tie(step.source, *wish):
                step.source = anew(step, step.source)
                ratios.tie(step.source, *wish)
        alike = step.other and not step.broadcasts and step.result.width > 1
        if alike and step.other and not ratios.tie(step.other, step.result, Fraction(1)):
            step.other = anew(step, step.other)
            ratios.tie(step.other, step.result, Fraction(1))
        spread.append(step)
    ratios.assign()
    return spread


def _house(
    steps: list[Step], inputs: dict[str, Tensor], outputs: dict[str, Tensor]
) -> list[Step | Passage]:
    """Have each tensor written to every memory that it is read from."""
    wanted: dict[Tensor, list[Memory]] = defaultdict(list)
    for tensor, memory in [
        *(x for step in steps for x in step.reads),
        *((x, Memory.VALUES) for x in outputs.values()),
    ]:
        wanted[tensor] += [memory] * (memory not in wanted[tensor])

    work: list[Step | Passage] = []
    for name, tensor in inputs.items():
        memories, encoding = wanted[tensor], tensor.type.encoding
        as_it_comes = not encoding.narrow or (encoding.low == 0 and encoding.step == 1)
        if len(memories) == 1 and (memories != [Memory.VALUES] or as_it_comes):
            work.append(Passage(name, Held(tensor, memories[0]), outward=False))
            continue
        arrived = replace(tensor, coded=encoding.narrow)
        work.append(Passage(name, Held(arrived, Memory.VALUES), outward=False))
        work += [
            replace(moves.copy(steps[0].layer, arrived), result=tensor, destinations=(x,))
            for x in memories
        ]

    last = {step.result: step for step in steps}
    for step in steps:
        memories = wanted[step.result] or [Memory.VALUES]
        narrow = [memory for memory in memories if memory != Memory.VALUES]
        if memories[1:]:
            memories = [Memory.VALUES, *narrow[: isinstance(step.quantize, Threshold)]]
        step.destinations = () if step.measures else tuple(memories)
        work.append(step)
        if last[step.result] is step:
            copy = moves.copy(step.layer, step.result)
            work += [replace(copy, destinations=(x,)) for x in narrow if x not in memories]
    return work + [
        Passage(name, Held(x, Memory.VALUES), outward=True) for name, x in outputs.items()
    ]


def _fuse(work: list[Step | Passage]) -> list[Step | Passage]:
    """Give a lone threshold layer to the step that makes its source."""
    makers: dict[Tensor, list[Step | Passage]] = defaultdict(list)
    for step in work:
        for tensor, _ in step.writes:
            makers[tensor].append(step)
    fused = []
    for step in work:
        if isinstance(step, Step) and _is_lone_threshold(step):
            (maker, *others) = makers[step.source]
            plain = isinstance(maker, Step) and not (others or maker.quantize or maker.kept)
            if (
                plain
                and isinstance(maker, Step)
                and not _is_large_pool(maker)
                and maker.destinations == (Memory.VALUES,)
                and step.source.span == step.result.span
            ):
                maker.kept, maker.result = maker.result, step.result
                maker.quantize, maker.destinations = step.quantize, step.destinations
                continue
        fused.append(step)
    return fused


def _is_large_pool(step: Step) -> bool:
    """Return whether a pool is large.

    Its result is then apt to leave the chip, and codes are quicker to make later than to carry.
    """
    return step.combine == Combine.MAXIMUM and step.result.type.size > LARGE_ELEMENTS


def _is_lone_threshold(step: Step) -> bool:
    plain = moves.copy(step.layer, step.source)
    copies = (step.rows, step.columns, step.channels) == (plain.rows, plain.columns, plain.channels)
    copies &= step.combine == Combine.SUM and not (step.filters or step.source_slot)
    alone = isinstance(step.quantize, Threshold) and not (step.affine or step.other)
    return copies and alone and Memory.VALUES not in step.destinations


def lower(model: Model, choices: Choices) -> Job:
    batch = choices.rows if takes_batches(model) else 1
    lowering = Lowering(model, choices, batch)
    for layer in model.layers:
        lowering.add(layer)
    tensors, steps = lowering.tensors, lowering.steps
    if choices.rows > 1:
        steps = _spread(steps, choices.narrowest)
    inputs, outputs = {INPUT: tensors[INPUT]}, {x.layer: tensors[x.layer] for x in model.outputs}
    work = _fuse(_house(steps, inputs, outputs))
    return Job(work, inputs, outputs, {x.name: tensors[x.name] for x in model.layers}, batch)
