"""The torch network of an earlier run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from bitmill import zoo
from bitmill.errors import BitmillError
from bitmill.nn import Method, QuantLayer
from bitmill.nn.rounded import remove_rounding, round_real_layers, stored
from bitmill.quantization import quantize
from bitmill.support.arguments import checked
from bitmill.train.runs import finished


@checked
def load_network(run: str | Path, network: nn.Module | None = None) -> nn.Module:
    """Return the trained torch network of a run, in eval mode. One's own is loaded into `network`.

    If the run quantized the network of a file, give the float one, and use the copy that returns.
    """
    saved = finished(run)
    settings = saved["settings"]
    method = settings["method"] and Method(**settings["method"])
    if network is None and settings["architecture"] is None:
        raise BitmillError(
            f"'{run}' trained a network of your own. Build it, and call load_network(run, network)."
        )
    added = []
    if network is None:
        outputs = settings.get("outputs") or len(settings["classes"])
        shape, backbone = settings["shape"], settings.get("backbone")
        network = zoo.build(settings["architecture"], method, outputs, shape, backbone)
    elif method and not any(isinstance(module, QuantLayer) for module in network.modules()):
        network = quantize(network, method)
    if "layers" in saved:
        modules = dict(network.named_modules())
        added = round_real_layers(modules[name] for name in saved["layers"] if name in modules)
    else:
        remove_rounding(network)
    with stored(added):
        restore_weights(network, saved["network"], run)
    return network.eval()


def restore_weights(network: nn.Module, weights: Mapping[str, Any], run: str | Path) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()
        raise BitmillError(f"'{run}' holds the weights of another network. {detail}") from None
