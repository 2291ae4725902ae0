"""Giving a float network quantized layers."""

import copy
from collections.abc import Collection
from typing import Any

from torch import nn

from bitmill.arguments import checked
from bitmill.errors import BitmillError
from bitmill.nn.layers import QuantConv2d, QuantLayer, QuantLinear
from bitmill.nn.methods import Method
from bitmill.nn.wiring import Wiring
from bitmill.settings import unknown


@checked
def quantize(
    network: nn.Module, method: str | Method, keep: str | Collection[str] = (), **settings: Any
) -> nn.Module:
    """A copy of a float network whose convolutions and dense layers use `method`.

    It starts from the network's weights and needs training. The modules named in `keep` stay real.
    So do the layers that read the input or give an output, unless `settings`, which are `Method`'s,
    say ``quantize_first``, ``first_weight_bits`` or ``quantize_last``. So do 1×1 projection
    shortcuts, except in DoReFa.

    After a ReLU every sign is +1. So for a method with signed inputs, each ReLU that reaches a
    quantized layer is removed and the quantizer takes its place, as in Bi-Real Net. The result is
    then a `torch.fx.GraphModule`, with the same names for its layers.
    """
    chosen = Method.of(method, **settings)
    for setting in ("activation", "shortcut_spacing"):
        if getattr(chosen, setting) != Method.model_fields[setting].default:
            raise BitmillError(f"'{setting}' shapes a zoo network; quantize keeps your own shape.")
    network = copy.deepcopy(network)
    if chosen.name == "float":
        return network
    methods = _layer_methods(Wiring(network), chosen, [keep] if isinstance(keep, str) else keep)
    for name, own in methods.items():
        network.set_submodule(name, _quantized(network.get_submodule(name), own))
    names = {name for name, own in methods.items() if own is chosen}
    quantizer = chosen.input_quantizer()
    if quantizer is None or quantizer.encoding.low == 0:
        return network

    training, evaluating = (Wiring(copy.deepcopy(network).train(mode)) for mode in (True, False))
    if not training.remove_relus_before(names):
        return network
    evaluating.remove_relus_before(names)
    result = training.rebuilt()
    if result.code != evaluating.rebuilt().code:
        raise BitmillError(
            f"the forward of '{type(network).__name__}' depends on self.training, so its ReLUs "
            "cannot be removed for you. Remove that branch, or the ReLUs before quantized layers."
        )
    return result.train(network.training)


def _layer_methods(wiring: Wiring, method: Method, keep: Collection[str]) -> dict[str, Method]:
    """For each layer that is to be quantized."""
    modules = dict(wiring.network.named_modules())
    for name in keep:
        if name not in modules:
            raise unknown("layer", name, wiring.layers.values())
    kept = {module for name in keep for module in modules[name].modules()}
    names = {
        name
        for name in wiring.layers.values()
        if modules[name] not in kept and not isinstance(modules[name], QuantLayer)
    }
    names -= set() if method.quantize_last else wiring.last()
    names -= set() if method.name == "dorefa" else wiring.projections()
    first = wiring.first()
    methods = {name: own for name in names if (own := method.first if name in first else method)}
    if not methods:
        raise BitmillError(
            "the network has no float layer left to quantize. The first and last layers stay "
            "real unless you pass quantize_first=True or quantize_last=True."
        )
    return methods


def _quantized(layer: Any, method: Method) -> QuantLayer:
    """A quantized layer that holds the float layer's own parameters."""
    keywords: dict[str, Any] = {"device": "meta", **method.quantizers()}
    new: QuantLayer
    if isinstance(layer, nn.Linear):
        new = QuantLinear(layer.in_features, layer.out_features, **keywords)
    else:
        geometry = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        keywords |= {name: getattr(layer, name) for name in geometry}
        new = QuantConv2d(layer.in_channels, layer.out_channels, **keywords)
    new.weight, new.bias = layer.weight, layer.bias
    return new.to(layer.weight.device).train(layer.training)
