"""Where each tensor lives, and which passes run together, a band of rows at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from bitmill_hw.compiler.passes import Pass, reload_weights
from bitmill_hw.compiler.tensors import Tensor


@dataclass(frozen=True)
class Job:
    """Passes to run, between tensors that come from the host and tensors that go back."""

    passes: Sequence[Pass]
    inputs: Mapping[str, Tensor]
    outputs: Sequence[Tensor]
    layers: Mapping[str, Tensor]
    """These are always stored whole, so that they can be read back."""


def first_fit(size: int, taken: Iterable[range]) -> range:
    start = 0
    for other in sorted(taken, key=lambda span: span.start):
        if start + size <= other.start:
            break
        start = max(start, other.stop)
    return range(start, start + size)


def _allocate(sizes: Mapping[Tensor, int], lives: Mapping[Tensor, range]) -> dict[Tensor, range]:
    """Largest first, each as low as it can go beside those that are alive with it."""
    placed: dict[Tensor, range] = {}
    for tensor in sorted(sizes, key=lambda tensor: -sizes[tensor]):
        life = lives[tensor]
        rivals = (
            span
            for other, span in placed.items()
            if lives[other].start < life.stop and life.start < lives[other].stop
        )
        placed[tensor] = first_fit(sizes[tensor], rivals)
    return placed


def _hides_transfers(step: Pass) -> bool:
    """Whether a pass keeps the array busy for much longer than its output takes to move."""
    moving = step.planes * step.design.beats(step.design.word_bits) // step.design.array.slices
    return step.terms(0) * step.arithmetic.step_count >= 2 * moving


def _joins(stage: list[Pass], step: Pass, on_chip_limit: float, trailing: bool) -> bool:
    """Whether a pass can follow the others band by band, and so save or hide transfers.

    One that needs neighbouring rows can only trail behind, and fetch them back from their store.
    """
    lead = max(index for index, other in enumerate(stage) if not index or not other.row_wise)
    made = [other.target for other in stage if other.writes]
    shared = [tensor for tensor in step.reads if tensor.storage in made]
    abreast = [other.target for other in stage[lead:]]
    if not shared or not all(tensor in abreast for tensor in shared):
        return False
    # Δ needs a whole tensor first. It has one sum, so a stage cannot use it and start the next.
    if step.ternarize and (step.writes or any(other.ternarize for other in stage)):
        return False
    if reload_weights([*stage, step]):
        return False
    if step.row_wise:
        touched = (x for other in (*stage, step) for x in (*other.reads, other.target))
        return any(tensor.words > on_chip_limit for tensor in touched)
    # A strip's first rows need its neighbour's last, which are made at the end.
    large = step.source.words > on_chip_limit and not step.source.strip
    return trailing and large and not lead and not step.conv and _hides_transfers(stage[0])


class Placement:
    """Tensors of up to `on_chip_limit` words stay in the activation memory, and others go off chip.

    Attributes
    ----------
    stages : list
        Of passes that run together. Inputs arrive at stage -1, and outputs leave after the last.
    on_chip, off_chip : dict
        Each tensor's words, or its beats in the backing store. A tensor in neither exists only in
        bands.
    """

    def __init__(self, job: Job, on_chip_limit: float, prefetch: bool, trailing: bool) -> None:
        self.stages: list[list[Pass]] = []
        for step in job.passes:
            if self.stages and _joins(self.stages[-1], step, on_chip_limit, trailing):
                self.stages[-1].append(step)
            else:
                self.stages.append([step])

        born = dict.fromkeys(job.inputs.values(), -1)
        last_read = dict(born)
        for index, stage in enumerate(self.stages):
            for step in stage:
                last_read |= {tensor.storage: index for tensor in step.reads}
                if step.writes:
                    born.setdefault(step.target, index)
        last_read |= dict.fromkeys(job.outputs, len(self.stages))
        self.lives = {
            tensor: range(birth, last_read.get(tensor, birth) + 1) for tensor, birth in born.items()
        }

        self.prefetch_after: int | None = None
        """The stage after which the next batch's inputs may arrive, if they have their own room."""
        if prefetch and all(tensor.words <= on_chip_limit for tensor in job.inputs.values()):
            self.prefetch_after = max(last_read[tensor] for tensor in job.inputs.values())
            self.lives |= dict.fromkeys(job.inputs.values(), range(-1, len(self.stages) + 1))

        small = {tensor: tensor.words for tensor in born if tensor.words <= on_chip_limit}
        kept = {*job.layers.values(), *(step.source for step in job.passes if not step.row_wise)}
        large = {
            tensor: tensor.beats
            for tensor, life in self.lives.items()
            if tensor not in small and (len(life) > 1 or tensor in kept)
        }
        self.on_chip = _allocate(small, self.lives)
        self.off_chip = _allocate(large, self.lives)

    def taken(self, stage: int) -> list[range]:
        """The on-chip words that are in use during a stage."""
        return [span for tensor, span in self.on_chip.items() if stage in self.lives[tensor]]
