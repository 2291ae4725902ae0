"""From what `fit` was given to a network and a task that are ready for the first step."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitmill import plugins, tracing, zoo
from bitmill.batches import as_batch
from bitmill.data import Dataset, Framing, Source, load_framed
from bitmill.data.splits import Rules
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.nn import starting
from bitmill.nn.rounded import remove_rounding, round_real_layers, stored
from bitmill.quantization import quantize
from bitmill.train import own_networks, state_dicts
from bitmill.train.choices import Plan
from bitmill.train.classification import ClassificationJob
from bitmill.train.devices import Worker
from bitmill.train.feed import Feed, sample
from bitmill.train.job import Job
from bitmill.train.loop import Task
from bitmill.train.regression import RegressionJob
from bitmill.train.result import calibration_count
from bitmill.train.teachers import Ensemble, Teacher

_PICTURES_TO_START, _VECTORS_TO_START = 128, 2048


def open_job(
    network: str | nn.Module,
    source: Source | Dataset,
    framing: Framing,
    version: int,
    backbone: str | Path | None,
    settings: Mapping[str, Any],
) -> tuple[Job, Dataset]:
    """Return the job that the architecture or the data calls for, and the data as that reads it."""
    zoo.check_backbone(network, backbone)
    if isinstance(source, Dataset) and framing != Framing():
        raise BitmillError("the data is already loaded. Give size and grey to bitmill.data.load.")
    rules = Rules(ranked=version == 1, first_layout=version == 1)
    if isinstance(network, str) and network in zoo.DETECTORS:
        return plugins.detection("open_job")(network, backbone, source, framing, rules)
    data = load_framed(source, framing, rules)
    regression = not data.classes or settings.get("loss") == "squared-error"
    job = RegressionJob() if regression else ClassificationJob()
    job.check_data(data)
    train, test = (f"{split.dtype} {split.shape}" for split in (data.train, data.test))
    if train != test:
        raise BitmillError(
            f"the training samples of '{data.name}' are {train}, and its test samples are "
            f"{test}. Save both in the same way."
        )
    shape = data.train.shape
    if framing != Framing() and (not data.train.pictures or shape != framing.shape(shape)):
        raise BitmillError(f"'{data.name}' gives tensors. Resize them in its own transform.")
    return job, data


@dataclass(frozen=True)
class Prepared:
    network: nn.Module
    teacher: nn.Module | None
    task: Task
    untrained: Model
    """The integer model before training, which has the final one's size."""
    layers: list[str] | None
    """The modules from which `round_real_layers` can round the network again, if it is rounded."""


def prepare(
    job: Job,
    plan: Plan,
    own: nn.Module | None,
    teachers: Sequence[Teacher],
    start: str | Path | None,
    train: Feed,
    worker: Worker,
    stack: ExitStack,
) -> Prepared:
    """Build or adapt the network. Closing `stack` hands it back as its owner expects it."""
    split = plan.data.train
    count = calibration_count(split, _PICTURES_TO_START if split.pictures else _VECTORS_TO_START)
    batch = next(train.batches([sample(split, count)]))
    samples = batch[0]
    with torch.no_grad():
        ready = [
            x if isinstance(x, nn.Module) else job.teacher(plan, x, own, batch) for x in teachers
        ]
    teacher = Ensemble(ready) if len(ready) > 1 else next(iter(ready), None)
    network = job.build(plan) if own is None else own
    if own is not None and plan.method:
        _start_from(start, own, worker)
        network = quantize(own, plan.method, calibration=samples.cpu())
    stack.callback(lambda: network.cpu().to(memory_format=torch.contiguous_format))
    job.notes += _start_from(start, network, worker)
    task = job.task(plan, network, teacher, batch)

    layers = None
    if plan.recipe.round_real:
        called = own_networks.calls(network, samples[:2])
        layers = [name for name, _ in called]
        stack.enter_context(stored(round_real_layers(module for _, module in called)))
    else:
        remove_rounding(network)
    starting.start(network, samples, batch_statistics=True)
    untrained = tracing.check(network, plan.shape)
    if plan.preprocessing:
        # Floats that contradict it would otherwise be refused only after the last epoch.
        as_batch(untrained.replace(preprocessing=plan.preprocessing), samples)
    return Prepared(network, teacher, task, untrained, layers)


def _start_from(start: str | Path | None, network: nn.Module, worker: Worker) -> list[str]:
    """Load the start's weights, and return a note on them. One process alone reads the file."""
    if start is None:
        return []
    note = worker.share(state_dicts.start_from(start, network) if worker.first else "")
    if worker.count > 1:
        network.load_state_dict(worker.share(network.state_dict()))
    return [note]
