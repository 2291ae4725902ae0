"""A whole training run, from a network and data to an integer model."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitmill.data import Dataset, Framing, Source
from bitmill.errors import BitmillError
from bitmill.model import Model, Preprocessing
from bitmill.nn import Method
from bitmill.support import files
from bitmill.support.arguments import checked
from bitmill.support.settings import parse
from bitmill.train import devices, own_networks, runs
from bitmill.train.choices import Plan, choose_method, choose_recipe
from bitmill.train.digests import digests
from bitmill.train.display import Display
from bitmill.train.feed import Feed, in_batches, sample
from bitmill.train.loop import Trainer
from bitmill.train.preparation import open_job, prepare
from bitmill.train.recipe import read, with_rate
from bitmill.train.restoring import restore_weights
from bitmill.train.result import DetectorResult, RegressionResult, Result, convert_trained
from bitmill.train.runs import Row, RunFolder
from bitmill.train.teachers import Teacher, listed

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
    learning_rate: float | None = None,
    seed: int = 0,
    size: tuple[int, int] | None = None,
    grey: bool = False,
    preprocessing: Preprocessing | None = None,
    teacher: Teacher | Sequence[Teacher] | None = None,
    start: str | Path | None = None,
    backbone: str | Path | None = None,
    device: str = "auto",
    resume: bool = False,
    force: bool = False,
    progress: bool = True,
    before_training: Callable[[Model], None] | None = None,
) -> Result | RegressionResult | DetectorResult:
    """Train a network, convert it, and measure the integer model on the test split.

    `network` is an architecture's name, built with `method`; or ``FILE.py:NAME``, which `method`
    quantizes if it is given; or one's own module, which is trained in place and left on the CPU in
    eval mode. `data`, `size` and `grey` are as `bitmill.data.load` takes them. `recipe` is a
    preset's name, a TOML file or a mapping; `epochs`, `learning_rate` and `method` override it.
    `teacher` is a network, an integer model, a finished run or a state dict's file to distil from,
    or a list of them, whose outputs are averaged. `start` is a run or a state dict's file, whose
    weights are the starting point wherever their names and shapes fit.

    A classifier gives a `Result`, and float targets a `RegressionResult`. A detector takes a folder
    in VOC layout and a `backbone`, a ResNet's name or finished run, and gives a `DetectorResult`.

    `output` is the folder for ``model.bml``, the checkpoint and the metrics; without one, nothing
    is written. `before_training` is given the untrained network's integer model, and may raise.
    """
    run = None if output is None else RunFolder(output)
    if resume and run is None:
        raise BitmillError("to resume a run, give its folder as the output.")
    if not 0 <= seed < 1 << 63:
        raise BitmillError(f"a seed is from 0 to 2^63 - 1, not {seed}.")
    settings: dict[str, Any] = read(recipe) | ({} if epochs is None else {"epochs": epochs})
    if learning_rate is not None:
        settings = with_rate(settings, learning_rate)
    if start is not None:
        settings.setdefault("pretrain", 0)
    if table := settings.pop("preprocessing", None):
        preprocessing = preprocessing or parse(Preprocessing, table, "preprocessing")
    preset = settings.pop("method", None)
    choose_method(network, method, preset or {})  # A slip is told before the data loads.
    architecture = (
        network if isinstance(network, str) and not own_networks.is_file(network) else None
    )
    with devices.start(device) as worker, devices.within_memory(), ExitStack() as stack:
        stack.enter_context(devices.reusing_memory())
        run = run if worker.first else None
        if run:
            run.check_free(resume, force)
        version = worker.share(run.version() if run and resume else runs.VERSION)
        if version == 1:
            settings["round_real"] = False
        framing = Framing(size, 1 if grey else None)
        job, data = open_job(network, data, framing, version, backbone, settings)
        chosen = choose_method(network, method, job.method if preset is None else preset)

        stack.enter_context(torch.random.fork_rng([worker.device] * (worker.device.type == "cuda")))
        torch.manual_seed(seed)
        own = network if isinstance(network, nn.Module) else None
        if own_networks.is_file(network):
            own = own_networks.from_file(str(network), job.outputs(data), data.train.source_shape)
        if own is not None and version > 1:
            data = own_networks.arranged_for(own, data)
        preprocessing = preprocessing or job.preprocessing(data)
        steps = choose_recipe(job.recipe(settings, data), architecture, chosen, data)
        outputs = job.outputs(data)
        plan = Plan(architecture, chosen, data, outputs, preprocessing, steps, seed, version)
        train, test = (job.feed(x, preprocessing, worker.device) for x in (data.train, data.test))
        ready = prepare(job, plan, own, listed(teacher), start, train, worker, stack)
        if before_training:
            before_training(ready.untrained)

        trainer = Trainer(ready.network, ready.task, steps, worker, seed, ready.teacher is not None)
        identity = plan.settings() | job.identity | {"start": start and Path(start).resolve().name}
        if run:
            identity |= digests(data, ready.network, ready.teacher)
            stack.enter_context(run.locked())
            # Another process may have finished a run there while the data loaded.
            run.check_free(resume, force)
            if force:
                run.clear()
        saved = worker.share(run.resume(identity) if run and resume else None)
        if saved:
            restore_weights(ready.network, saved["network"], str(output))
            trainer.restore_optimizers(saved)
        display = stack.enter_context(Display(steps.epochs, progress and worker.first))
        for note in job.notes:
            display.note(note)
        _train(trainer, train, test, saved["history"] if saved else [], run, identity, display)

        result: Any = None
        if worker.first:
            trainer.finish(train)
            job.finish()
            if run:
                final = {"settings": identity, "network": ready.network.state_dict()}
                runs.save(run.network, final | ({"layers": ready.layers} if ready.layers else {}))
            trained = convert_trained(ready.network, plan, train, test, run.model if run else None)
            result = job.result(trained, plan, test, display.testing)
            result = replace(result, notes=(*job.notes, *result.notes))
            if run:
                result.model.save(run.model)
                report = {"format": runs.FORMAT, **result.summary(), "settings": identity}
                files.write(run.report, json.dumps(report, indent=2) + "\n")
        result, weights = worker.share((result, ready.network.state_dict()))
        ready.network.eval().load_state_dict(weights)
        return result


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
            runs.save(run.checkpoint, {"settings": settings, "history": history} | trainer.state())
            run.write_history(history)
            if time.monotonic() - plotted > _PLOT_SECONDS:
                run.plot(history)
                plotted = time.monotonic()
    if run:
        run.write_history(history)
        run.plot(history)
