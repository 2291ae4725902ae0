"""Weights that people already have: a state dict's file, or an earlier run."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from bitmill.errors import BitmillError
from bitmill.nn.starting import Starting
from bitmill.train import runs

Weights = dict[str, Tensor]

_WRAPPERS = ("state_dict", "model_state_dict", "model", "network", "net")
_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")
_UNREADABLE = (
    pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError, ValueError,
    LookupError, OSError,
)  # fmt: skip
_OUTER = {"conv1": "stem.layer", "bn1": "stem.norm", "fc": "scores"}


def names_a_model(source: str | Path) -> bool:
    return str(source).startswith("pretrained:") or str(source).lower().endswith(".bml")


def read(path: str | Path) -> Weights:
    """Return the tensors in a ``.safetensors`` or a torch file. No code in it can run."""
    if not Path(path).is_file():
        raise BitmillError(f"there is no run folder or file of weights '{path}'.")
    content: Any
    try:
        if Path(path).suffix.lower() == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, "cpu", weights_only=True)
    except _UNREADABLE:
        content = None
    while isinstance(content, Mapping) and (
        key := next(filter(content.__contains__, _WRAPPERS), None)
    ):
        content = content[key]
    items = content.items() if isinstance(content, Mapping) else ()
    weights = {_PREFIX.sub("", str(name)): x for name, x in items if isinstance(x, Tensor)}
    if not weights:
        raise BitmillError(
            f"'{path}' is damaged, or holds Python objects, which bitmill never loads. Save the "
            "weights alone, with torch.save(network.state_dict(), path)."
        )
    if name := next((name for name, x in weights.items() if not x.isfinite().all()), None):
        raise BitmillError(
            f"'{name}' in '{path}' holds NaN or infinity. Use an earlier checkpoint."
        )
    return weights


def start_from(source: str | Path, network: nn.Module) -> str:
    """Copy each tensor whose name and shape the network shares. Gives a sentence on how many."""
    if names_a_model(source):
        raise BitmillError(
            f"'{source}' is an integer model, which no longer has weights to train. Start from "
            "the folder of its run, or give the model as the teacher."
        )
    run = runs.latest(source) if Path(source).is_dir() else None
    theirs, own = run["network"] if run else read(source), network.state_dict()
    choices = theirs, _without_parent(theirs), _from_torchvision(theirs, own)
    fitting = (
        {name: x for name, x in weights.items() if name in own and own[name].shape == x.shape}
        for weights in choices
    )
    shared = max(fitting, key=len)
    layers = [name for name, x in network.named_parameters() if x.dim() > 1]
    left = [name.removesuffix(".weight") for name in layers if name not in shared]
    if 2 * len(left) > len(layers):
        raise BitmillError(
            f"'{source}' has weights for only {len(layers) - len(left)} of this network's "
            f"{len(layers)} layers. Start from weights of the same architecture."
        )
    network.load_state_dict(own | shared)
    for name, module in network.named_modules():
        if isinstance(module, Starting) and not _keeps_start(name, module, shared):
            # A run of version 1 trained these very layers without the module.
            if run and runs.version_of(run) == 1:
                module.load_nothing()
            else:
                module.set_state(0)
    others = f" These start at random: {', '.join(left)}." if left else ""
    return f"Loaded {len(layers) - len(left)} of {len(layers)} layers from '{source}'.{others}"


def _keeps_start(name: str, module: Starting, shared: Weights) -> bool:
    """Return whether all of a module's state was copied, and can hold for other data."""
    return not module.measures_data and all(
        f"{name}.{key}" in shared for key in module.state_dict()
    )


def _without_parent(weights: Weights) -> Weights:
    """Lightning and other wrappers keep the network in an attribute, such as ``model``."""
    return {name.partition(".")[2]: x for name, x in weights.items()}


def _from_torchvision(weights: Weights, own: Weights) -> Weights:
    """Return a torchvision ResNet's tensors, under the names that the zoo's ResNets give them."""
    paired = "stage1.0.branch.1.layer.weight" in own
    renamed = {}
    for name, x in weights.items():
        module, _, tensor = name.rpartition(".")
        if found := re.fullmatch(r"layer(\d)\.(\d+)\.(conv|bn)([12])", module):
            block, second = int(found[2]), int(found[4]) - 1
            unit = f"{block}.branch.{second}" if paired else f"{2 * block + second}.branch"
            module = f"stage{found[1]}.{unit}.{'layer' if found[3] == 'conv' else 'norm'}"
        elif found := re.fullmatch(r"layer(\d)\.0\.downsample\.([01])", module):
            module = f"stage{found[1]}.0.shortcut.projection.{('layer', 'norm')[int(found[2])]}"
        renamed[f"{_OUTER.get(module, module)}.{tensor}"] = x
    return renamed
