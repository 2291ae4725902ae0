"""Progress on standard error. Bars are drawn only on a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(title: str, logged: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Yield a function to call with the steps done and their total.

    A `logged` job prints its title where no bar can be drawn.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    if logged and not console.is_terminal:
        console.out(f"{title}…")
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def steps() -> Iterator[Callable[[str], None]]:
    """Yield a function to call with the name of each long step, as it begins."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    if not console.is_terminal:
        yield lambda step: console.out(f"{step}…")
        return
    with Progress(*columns, console=console, transient=True) as line:
        task = line.add_task("", total=None)
        yield lambda step: line.update(task, description=step)
