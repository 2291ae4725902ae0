"""The folder of a training run: its checkpoint, metrics, curves and results."""

import csv
import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch

from bitmill.errors import BitmillError
from bitmill.support import files

FORMAT = 1
VERSION = 2
"""The version of the rules for data and networks. A run keeps those that it began under."""

_DIGESTS = {
    "data_digest": "other data",
    "whole_data_digest": "other data",
    "teacher_digest": "another teacher",
    "quantizers_digest": "other quantizers",
}

Row = dict[str, float]
"""One epoch's metrics."""


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.model = self.path / "model.bml"
        self.network = self.path / "network.pt"
        self.checkpoint = self.path / "checkpoint.pt"
        self.metrics = self.path / "metrics.csv"
        self.curves = self.path / "curves.png"
        self.report = self.path / "report.json"

    @property
    def _files(self) -> tuple[Path, ...]:
        return self.model, self.network, self.checkpoint, self.metrics, self.curves, self.report

    def check_free(self, resume: bool, force: bool) -> None:
        """Stop if training would replace anything that it was not asked to."""
        if self.path.exists() and not self.path.is_dir():
            raise BitmillError(f"'{self.path}' is a file. A training run needs a folder.")
        files.check_place(self.checkpoint)
        if resume and force:
            raise BitmillError("--resume continues a run and --force starts it again. Choose one.")
        if not self.checkpoint.exists():
            files.refuse_overwrite(*self._files, force=force)
        elif not (resume or force):
            raise BitmillError(
                f"'{self.path}' already holds a training run. Continue it with --resume, "
                "start it again with --force, or choose another output."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise BitmillError(
                f"another process is training in '{self.path}'. Wait, or choose another output."
            ) from None
        with lock:
            yield

    def clear(self) -> None:
        """Remove an earlier run's files, so that none can pass for the new run's."""
        for path in self._files:
            path.unlink(missing_ok=True)

    def version(self) -> int:
        """Return the version whose rules the run began under. A new run has today's."""
        return version_of(load(self.checkpoint)) if self.checkpoint.exists() else VERSION

    def resume(self, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the checkpoint, if there is one, provided that it was made with these settings."""
        if not self.checkpoint.exists():
            return None
        saved = load(self.checkpoint)
        before, now = _flat(saved["settings"]), _flat(settings)
        for key, value in now.items():
            # An earlier version recorded less.
            if before.get(key, value) == value:
                continue
            if key in _DIGESTS:
                raise BitmillError(
                    f"the run in '{self.path}' began with {_DIGESTS[key]}. Resume it as it began "
                    "or, to go on from its weights, choose another output and give it to --start."
                )
            raise BitmillError(
                f"the run in '{self.path}' began with {key} = {before[key]}, not {value}. "
                "Resume it with its own settings, or choose another output."
            )
        return saved

    def write_history(self, history: Sequence[Row]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, history[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in history)
        files.write(self.metrics, text.getvalue())

    def plot(self, history: Sequence[Row]) -> None:
        """Draw one panel for each metric, with its training and test curves."""
        from matplotlib.figure import Figure

        panels: dict[str, list[str]] = {}
        for column in history[0]:
            if column not in ("epoch", "seconds"):
                metric = column.removeprefix("train_").removeprefix("test_")
                panels.setdefault(metric, []).append(column)
        figure = Figure((3.6 * len(panels), 3.2), layout="constrained")
        epochs = [row["epoch"] for row in history]
        all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (metric, columns) in zip(all_axes, panels.items(), strict=True):
            for column in columns:
                axes.plot(epochs, [row[column] for row in history], ".-", label=column)
            axes.set(title=metric, xlabel="epoch")
            axes.grid(alpha=0.3)
            axes.legend()
        with files.atomic(self.curves) as scratch:
            figure.savefig(scratch)


def save(path: Path, content: Mapping[str, Any]) -> None:
    with files.atomic(path) as scratch, scratch.open("wb") as file:
        torch.save({"format": FORMAT, **content}, file)


def load(path: Path) -> dict[str, Any]:
    """Return what `save` wrote. Only tensors and plain values are read, so no code can run."""
    try:
        content = torch.load(io.BytesIO(path.read_bytes()), "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError):
        content = None
    whole = isinstance(content, dict) and {"settings", "network"} <= content.keys()
    if not whole or content.get("format") != FORMAT:
        raise BitmillError(
            f"'{path}' is damaged, or this version of bitmill did not write it. Train it again."
        )
    return content


def finished(run: str | Path) -> dict[str, Any]:
    """Return the settings and the final weights of a run."""
    path = RunFolder(run).network
    if not path.is_file():
        raise BitmillError(f"'{run}' is not a finished training run: it has no {path.name}.")
    return load(path)


def latest(run: str | Path) -> dict[str, Any]:
    """Return a run's settings, finished or not, and the weights to train further from."""
    # Bi-Real Net's final weights are bare signs, which hardly flip.
    checkpoint = RunFolder(run).checkpoint
    return load(checkpoint) if checkpoint.is_file() else finished(run)


def version_of(saved: Mapping[str, Any]) -> int:
    """Return the version whose rules a run began under."""
    return saved["settings"].get("version", 1)


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= {key: "given"} | _flat(value) if isinstance(value, dict) else {key: value}
    return flat
