"""A user's own network: finding it in a Python file, and seeing how it runs."""

import contextlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from bitmill.data import Dataset
from bitmill.errors import BitmillError
from bitmill.support.settings import unknown

_PROBES = 7
"""With so odd a count, no convolution takes the batch for one sample's channels."""


def is_file(network: object) -> bool:
    """Return whether a network's name is of the form ``FILE.py:NAME``, or meant to be."""
    return isinstance(network, str) and (".py:" in network or network.endswith(".py"))


def from_file(source: str, outputs: int, shape: tuple[int, ...]) -> nn.Module:
    """Return the module that ``FILE.py:NAME`` is, or that it returns when it is called.

    It is given ``classes``, ``num_classes`` and ``shape`` if it has parameters of those names.
    """
    file, _, name = source.rpartition(":") if ".py:" in source else (source, "", "")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise BitmillError(f"there is no Python file '{file}'.")
    spec = importlib.util.spec_from_file_location(f"bitmill_own_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _running(path):
        spec.loader.exec_module(module)
    names = [key for key, x in vars(module).items() if callable(x) and not key.startswith("_")]
    if not name:
        raise BitmillError(f"say which network in the file to train, as in '{file}:Net'.")
    if not hasattr(module, name):
        raise unknown(f"name in '{file}' like", name, names)
    made = getattr(module, name)
    if callable(made) and not isinstance(made, nn.Module):
        offered = {"classes": outputs, "num_classes": outputs, "shape": shape}
        with _running(path):
            wanted = inspect.signature(made).parameters
            made = made(**{key: value for key, value in offered.items() if key in wanted})
    if not isinstance(made, nn.Module):
        raise BitmillError(
            f"'{source}' gives a {type(made).__name__}. Name a torch module, its class, or a "
            "function that returns one."
        )
    return made


@contextlib.contextmanager
def _running(path: Path) -> Iterator[None]:
    """Let the file import its neighbours and keep standard output clear, and place its errors."""
    sys.path.insert(0, str(path.parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise BitmillError(
            f"'{path.name}'{''.join(lines[-1:])}: {type(error).__name__}: {error}. The file must "
            "import on its own, and its network may need only classes and shape as arguments."
        ) from error
    finally:
        sys.path.remove(str(path.parent))


@torch.no_grad()
def arranged_for(network: nn.Module, data: Dataset) -> Dataset:
    """Return the data in the first layout that the network takes."""
    device = next(network.parameters(), torch.empty(0)).device
    for candidate in data.layouts():
        probe = torch.zeros(_PROBES, *candidate.train.source_shape, device=device)
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            outputs = network.eval()(probe)
            if (
                isinstance(outputs, Tensor)
                and outputs.shape[:1] == (_PROBES,)
                and outputs.dim() < 3
            ):
                return candidate
    return data


@torch.no_grad()
def calls(network: nn.Module, probe: Tensor) -> list[tuple[str, nn.Module]]:
    """Return each module that runs in eval mode, with its name, in the order of finishing."""
    names = {module: name for name, module in network.named_modules()}
    seen: list[tuple[str, nn.Module]] = []
    with contextlib.ExitStack() as stack:
        for module in names:
            stack.enter_context(
                module.register_forward_hook(lambda m, *_: seen.append((names[m], m)))
            )
        network.eval()(probe.clone())
    return seen
