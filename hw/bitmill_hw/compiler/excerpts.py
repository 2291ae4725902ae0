"""Jobs that run one layer of a model just as the whole job does, for `simulate --layer`."""

from collections.abc import Iterator, Sequence

from bitmill.model import INPUT
from bitmill_hw import isa
from bitmill_hw.compiler.steps import Job, Passage, Step
from bitmill_hw.design import Design
from bitmill_hw.units.transfer import Format, Transfers


def loading_any_tensor(design: Design) -> Design:
    """Return the design with a way into each tensor memory, so that any layer can run alone."""
    loads = tuple(
        Format(memory.key, 1 << (storage.bits - 1).bit_length(), 1)
        for memory, storage in isa.machine(design).storages.items()
    )
    return design.replace(transfers=design.transfers.widest(Transfers(loads=loads)))


def _excerpt(job: Job, work: Sequence[Step | Passage], layer: str) -> Job:
    """Return some of a job's work, with passages for what it reads from elsewhere and
    for a layer.
    """
    names = {tensor: name for name, tensor in job.layers.items()}
    written = [held for x in work for held in x.writes]
    given = dict.fromkeys(held for x in work for held in x.reads if held not in written)
    result = next(held for held in written if held.tensor is job.layers[layer])
    whole = [
        *(Passage(names.get(x.tensor, INPUT), x, outward=False, private=True) for x in given),
        *work,
        Passage(layer, result, outward=True, private=True),
    ]
    inputs = {x.layer: x.result for x in whole if isinstance(x, Passage) and not x.outward}
    made = {held.tensor for held in written} - {held.tensor for held in given}
    layers = {name: tensor for name, tensor in job.layers.items() if tensor in made}
    return Job(whole, inputs, {layer: result.tensor}, layers, job.batch)


def excerpts(job: Job, layer: str) -> Iterator[Job]:
    """Yield the layer alone, with any that it is fused to.

    Then, for a design that cannot load what those read, everything up to them.
    """
    tensor = job.layers[layer]
    host = next(x.layer for x in job.steps if any(held.tensor is tensor for held in x.writes))
    # What is left once the layer is whole only copies it to other memories.
    steps = [x for x in job.steps if x.layer == host and x.source is not tensor]
    alone = _excerpt(job, steps, layer)
    # The input stream cannot bring one tensor to two memories.
    if len(alone.inputs) == len(alone.work) - len(steps) - 1:
        yield alone
    before = job.work[: job.work.index(steps[-1]) + 1]
    yield _excerpt(job, before, layer)
