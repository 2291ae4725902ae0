"""The weights of an earlier run, as a network again or as the start of another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from bitmill import zoo
from bitmill.arguments import checked
from bitmill.errors import BitmillError
from bitmill.nn import Method
from bitmill.train.folder import RunFolder, load


def finished(run: str | Path) -> dict[str, Any]:
    """The settings and the final weights of a run."""
    path = RunFolder(run).network
    if not path.is_file():
        raise BitmillError(f"'{run}' is not a finished training run: it has no {path.name}.")
    return load(path)


@checked
def load_network(run: str | Path, network: nn.Module | None = None) -> nn.Module:
    """The trained torch network of a run, in eval mode. One's own is loaded into `network`."""
    saved = finished(run)
    settings = saved["settings"]
    if network is None and settings["architecture"] is None:
        raise BitmillError(
            f"'{run}' trained a network of your own. Build it, and call load_network(run, network)."
        )
    if network is None:
        method = Method(**settings["method"])
        classes = len(settings["classes"])
        shape, backbone = settings["shape"], settings.get("backbone")
        network = zoo.build(settings["architecture"], method, classes, shape, backbone)
    restore_weights(network, saved["network"], run)
    return network.eval()


def start_from(run: str | Path, network: nn.Module) -> None:
    """Copy from a run each tensor whose name and shape the network shares."""
    # The checkpoint comes first: Bi-Real Net's final weights are bare signs, which hardly flip.
    checkpoint = RunFolder(run).checkpoint
    saved = (load(checkpoint) if checkpoint.is_file() else finished(run))["network"]
    own = network.state_dict()
    shared = {name: x for name, x in saved.items() if name in own and own[name].shape == x.shape}
    layers = [name for name, x in own.items() if x.dim() > 1]
    fitting = sum(name in shared for name in layers)
    if 2 * fitting < len(layers):
        raise BitmillError(
            f"'{run}' has weights for only {fitting} of this network's {len(layers)} layers. "
            "Start from a run of the same architecture."
        )
    network.load_state_dict(shared, strict=False)


def restore_weights(network: nn.Module, weights: Mapping[str, Any], run: str | Path) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()
        raise BitmillError(f"'{run}' holds the weights of another network. {detail}") from None
