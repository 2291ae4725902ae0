"""Giving a float network quantized layers."""

import copy
from collections.abc import Collection
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from bitmill.arguments import checked
from bitmill.errors import BitmillError
from bitmill.nn.layers import QuantConv1d, QuantConv2d, QuantLayer, QuantLinear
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
    shortcuts, except in DoReFa. Any other layer that cannot be quantized is an error.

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
    _refuse_others(network, methods)
    new = {
        (old := network.get_submodule(name)): _quantized(old, own) for name, own in methods.items()
    }
    # A layer may have several names.
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if module in new:
            network.set_submodule(name, new[module])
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
    network = wiring.network
    parts: dict[str, Any] = dict(network.named_modules(remove_duplicate=False))
    parts |= network.named_parameters(remove_duplicate=False)
    for name in keep:
        if name not in parts:
            raise unknown("layer", name, wiring.layers.values())
    kept = {parts[name] for name in keep}
    for module in [part for part in kept if isinstance(part, nn.Module)]:
        kept |= {*module.modules(), *module.parameters()}
    names = {
        name
        for name in wiring.layers.values()
        if parts[name] not in kept and not isinstance(parts[name], QuantLayer)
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


def _refuse_others(network: nn.Module, names: Collection[str]) -> None:
    """Name each layer that should be quantized and cannot be."""
    modules = dict(network.named_modules())
    causes = {name: cause for name in sorted(names) if (cause := _obstacle(modules.get(name)))}
    if causes:
        listed = "; ".join(f"'{name}' {cause}" for name, cause in causes.items())
        raise BitmillError(
            f"these layers cannot be quantized: {listed}. Write each as a plain Conv1d, Conv2d or "
            f"Linear or, to deploy them at 8 bits, pass keep={list(causes)}."
        )


def _obstacle(layer: nn.Module | None) -> str | None:
    if layer is None:
        return "is a bare parameter in a product"
    kind = next(
        (kind for kind in (nn.Conv1d, nn.Conv2d, nn.Linear) if isinstance(layer, kind)), None
    )
    if kind is None:
        return f"is a {type(layer).__name__}"
    for method in ("forward", "_conv_forward"):
        if getattr(type(layer), method, None) is not getattr(kind, method, None) or method in vars(
            layer
        ):
            return f"has a {method} of its own"
    if layer._forward_hooks or layer._forward_pre_hooks or parametrize.is_parametrized(layer):
        return "has a hook or a parametrization"
    return None


def _quantized(layer: Any, method: Method) -> QuantLayer:
    """A quantized layer that holds the float layer's own parameters."""
    keywords: dict[str, Any] = {"device": "meta", **method.quantizers()}
    new: QuantLayer
    if isinstance(layer, nn.Linear):
        new = QuantLinear(layer.in_features, layer.out_features, **keywords)
    else:
        geometry = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        keywords |= {name: getattr(layer, name) for name in geometry}
        kind = QuantConv1d if isinstance(layer, nn.Conv1d) else QuantConv2d
        new = kind(layer.in_channels, layer.out_channels, **keywords)
    new.weight, new.bias = layer.weight, layer.bias
    return new.to(layer.weight.device).train(layer.training)
