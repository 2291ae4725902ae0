"""What a run shows on standard error: a bar on a terminal, a line an epoch in a log."""

from typing import Self

from rich.console import Console
from rich.progress import Progress

from bitmill.train.runs import Row


class Display:
    def __init__(self, epochs: int, shown: bool) -> None:
        self._epochs = epochs
        self._console = Console(stderr=True, quiet=not shown, highlight=False, markup=False)
        self._live = shown and self._console.is_terminal
        self._bar = Progress(
            console=self._console, disable=not self._live, transient=True, redirect_stdout=False
        )
        self._task = self._bar.add_task("training", total=epochs)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._bar.stop()

    def training(self, elapsed_epochs: float) -> None:
        self._bar.update(self._task, completed=elapsed_epochs)

    def epoch(self, row: Row) -> None:
        parts = [f"epoch {row['epoch']}/{self._epochs}", f"loss {row['train_loss']:.3f}"]
        parts += [
            f"{split} {row[f'{split}_top1']:.1%}"
            for split in ("train", "test")
            if f"{split}_top1" in row
        ]
        parts += [f"test error {row['test_mae']:.4g}"] if "test_mae" in row else []
        if self._live:
            self._bar.update(self._task, description=", ".join(parts))
        else:
            self._console.print(", ".join(parts), soft_wrap=True)

    def note(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def testing(self, share: float) -> None:
        self._bar.update(
            self._task, description="testing the integer model", total=1, completed=share
        )
