"""A whole training run, from a network and data to an integer model."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitmill import files, tracing, zoo
from bitmill.arguments import checked
from bitmill.batches import as_batch
from bitmill.data import Dataset, Framing, Source
from bitmill.data.splits import Rules
from bitmill.errors import BitmillError
from bitmill.model import Model, Preprocessing
from bitmill.nn import Method
from bitmill.train import devices, folder
from bitmill.train.feed import Feed, in_batches, sample
from bitmill.train.folder import Row, RunFolder
from bitmill.train.identity import digests
from bitmill.train.job import Job
from bitmill.train.loop import Trainer
from bitmill.train.plan import Plan, arranged_for, choose_method, choose_recipe
from bitmill.train.progress import Display
from bitmill.train.recipe import read
from bitmill.train.result import DetectorResult, Result
from bitmill.train.weights import restore_weights, start_from

_MONITORED_SAMPLES = 2000
_PLOT_SECONDS = 60


@checked
def fit(
    network: str | nn.Module,
    data: Source | Dataset,
    output: str | Path | None = None,
    *,
    method: str | Method | Mapping[str, Any] | None = None,
    recipe: str | Path | Mapping[str, Any] | None = None,
    epochs: int | None = None,
    seed: int = 0,
    size: tuple[int, int] | None = None,
    grey: bool = False,
    preprocessing: Preprocessing | None = None,
    teacher: nn.Module | str | Path | None = None,
    start: str | Path | None = None,
    backbone: str | Path | None = None,
    device: str = "auto",
    resume: bool = False,
    force: bool = False,
    progress: bool = True,
    before_training: Callable[[Model], None] | None = None,
) -> Result | DetectorResult:
    """Train a network, convert it, and measure the integer model on the test split.

    `network` is an architecture's name, built with `method` (TBN by default), or one's own module,
    which is trained in place and left on the CPU in eval mode. `data`, `size` and `grey` are as
    `bitmill.data.load` takes them. `recipe` is a preset's name, a TOML file or a mapping; `epochs`
    and `method` override it. `teacher` is a network or a finished run to distil from. `start` is a
    run, finished or not, whose weights are the starting point wherever their names and shapes fit.

    A classifier gives a `Result`. A detector takes a folder in VOC layout and a `backbone`, which
    is a ResNet's name or its finished run, and gives a `DetectorResult`.

    `output` is the folder for ``model.bml``, the checkpoint and the metrics; without one, nothing
    is written. `before_training` is given the untrained network's integer model, and may raise.
    """
    run = None if output is None else RunFolder(output)
    if resume and run is None:
        raise BitmillError("to resume a run, give its folder as the output.")
    if not 0 <= seed < 1 << 63:
        raise BitmillError(f"a seed is from 0 to 2^63 - 1, not {seed}.")
    settings = read(recipe) | ({} if epochs is None else {"epochs": epochs})
    if start is not None:
        settings.setdefault("pretrain", 0)
    job = _job(network, backbone)
    chosen = choose_method(network, method, settings.pop("method", job.method))
    architecture = network if isinstance(network, str) else None
    with devices.start(device) as worker, devices.within_memory(), ExitStack() as stack:
        run = run if worker.first else None
        if run:
            run.check_free(resume, force)
        if isinstance(data, Dataset) and (size or grey):
            raise BitmillError(
                "the data is already loaded. Give size and grey to bitmill.data.load."
            )
        version = worker.share(run.version() if run and resume else folder.VERSION)
        rules = Rules(ranked=version == 1, first_layout=version == 1)
        data = job.open(data, Framing(size, 1 if grey else None), rules)
        if not isinstance(network, str) and version > 1:
            data = arranged_for(network, data)
        preprocessing = preprocessing or job.preprocessing(data)
        steps = choose_recipe(job.recipe(settings, data), architecture, chosen, data)
        plan = Plan(architecture, chosen, data, preprocessing, steps, seed, version)

        gpus = [worker.device] if worker.device.type == "cuda" else []
        stack.enter_context(torch.random.fork_rng(gpus))
        torch.manual_seed(seed)
        if isinstance(network, str):
            network = job.build(plan)
        if start is not None and worker.first:
            start_from(start, network)
        stack.callback(_hand_back, network)
        train, test = (job.feed(x, preprocessing, worker.device) for x in (data.train, data.test))
        teacher = None if teacher is None else job.teacher(plan, teacher)
        task = job.task(plan, network, teacher, train.images(sample(data.train, 2)))
        untrained = tracing.check(network, plan.shape)
        if preprocessing:
            # Floats that contradict it would otherwise be refused only after the last epoch.
            as_batch(
                untrained.replace(preprocessing=preprocessing), train.images(sample(data.train, 16))
            )
        if before_training:
            before_training(untrained)

        trainer = Trainer(network, task, steps, worker, seed)
        identity = plan.settings() | job.identity
        identity["start"] = start and Path(start).resolve().name
        if run:
            identity |= digests(data, network, teacher)
            stack.enter_context(run.locked())
            # Another process may have finished a run there while the data loaded.
            run.check_free(resume, force)
            if force:
                run.clear()
        saved = worker.share(run.resume(identity) if run and resume else None)
        if saved:
            restore_weights(network, saved["network"], str(output))
            trainer.restore_optimizers(saved)
        history: list[Row] = saved["history"] if saved else []
        display = stack.enter_context(Display(steps.epochs, progress and worker.first))
        _train(trainer, train, test, history, run, identity, display)

        result = None
        if worker.first:
            trainer.finish(train)
            if run:
                folder.save(run.network, {"settings": identity, "network": network.state_dict()})
            path = run.model if run else None
            result = job.result(plan, network, train, test, path, display.testing)
            if run:
                result.model.save(run.model)
                report = {"format": folder.FORMAT, **result.summary(), "settings": identity}
                files.write(run.report, json.dumps(report, indent=2) + "\n")
        result, weights = worker.share((result, network.state_dict()))
        network.eval().load_state_dict(weights)
        assert result
        return result


def _hand_back(network: nn.Module) -> None:
    network.cpu().to(memory_format=torch.contiguous_format)


def _job(network: str | nn.Module, backbone: str | Path | None) -> Job:
    zoo.check_backbone(network, backbone)
    if not (isinstance(network, str) and network in zoo.DETECTORS):
        return Job()
    from bitmill.detection.training import DetectorJob

    return DetectorJob(network, backbone)


def _train(
    trainer: Trainer,
    train: Feed,
    test: Feed,
    history: list[Row],
    run: RunFolder | None,
    settings: Mapping[str, Any],
    display: Display,
) -> None:
    """Run the epochs that `history` lacks. Nothing is chosen by the test figures."""
    monitored = in_batches(sample(test.split, _MONITORED_SAMPLES), trainer.recipe.batch_size)
    plotted = time.monotonic()
    for number in range(len(history), trainer.recipe.epochs):
        start = time.monotonic()
        metrics = trainer.epoch(number, train, display.training)
        row: Row = {"epoch": number + 1} | {f"train_{name}": x for name, x in metrics.items()}
        if trainer.worker.first:
            metrics = trainer.measure(test.batches(monitored))
            row |= {f"test_{name}": x for name, x in metrics.items()}
            if (zeros := trainer.ternary_zeros(test.images(monitored[0][:32]))) is not None:
                row["ternary_zeros"] = zeros
        history.append(row | {"seconds": time.monotonic() - start})
        display.epoch(history[-1])
        if run:
            folder.save(
                run.checkpoint, {"settings": settings, "history": history} | trainer.state()
            )
            run.write_history(history)
            if time.monotonic() - plotted > _PLOT_SECONDS:
                run.plot(history)
                plotted = time.monotonic()
    if run:
        run.write_history(history)
        run.plot(history)
