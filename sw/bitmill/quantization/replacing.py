"""Replacing a float network's layers, and starting the new ones where the old ones were."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from bitmill.errors import BitmillError
from bitmill.nn import (
    LsqInput,
    LsqWeights,
    Method,
    QuantConv1d,
    QuantConv2d,
    QuantLayer,
    QuantLinear,
)
from bitmill.nn.rescaling import Rescaling
from bitmill.nn.rounded import remove_rounding, round_real_layers
from bitmill.nn.starting import start
from bitmill.quantization.trial import require_convertible
from bitmill.quantization.wiring import Extent, Wiring
from bitmill.support.arguments import checked
from bitmill.support.settings import unknown
from bitmill.tracing.samples import Samples, as_floats

_CALIBRATION_VALUES = 1 << 23


@checked
def quantize(
    network: nn.Module,
    method: str | Method,
    keep: str | Collection[str] = (),
    *,
    calibration: Samples | None = None,
    **settings: Any,
) -> nn.Module:
    """Return a copy of a float network whose convolutions and dense layers use `method`.

    It keeps the network's weights. Each quantizer's scale is estimated from the batch norms before
    it, and then measured on `calibration`, a batch of real inputs, or else on the first training
    batch. A network that could not be converted is refused.

    The modules named in `keep` stay at 8 bits. So do the layers that read the input or give an
    output, unless `settings`, which are `Method`'s, say ``quantize_first``, ``first_weight_bits``
    or ``quantize_last``. So do 1×1 projection shortcuts, except in DoReFa and LSQ. Any other layer
    that cannot be quantized is an error.

    After a ReLU every sign is +1. So for a method whose inputs are signs, each ReLU that reaches a
    quantized layer is removed and the quantizer takes its place, as in Bi-Real Net. The result is
    then a `torch.fx.GraphModule`, with the same names for its layers.
    """
    chosen = Method.of(method, **settings)
    for setting in ("activation", "shortcut_spacing", "width"):
        if getattr(chosen, setting) != Method.model_fields[setting].default:
            raise BitmillError(f"'{setting}' shapes a zoo network; quantize keeps your own shape.")
    samples = None if calibration is None else as_floats(calibration, "calibration")
    network = copy.deepcopy(network)
    if chosen.name == "float":
        return network
    remove_rounding(network)
    wiring = Wiring(network)
    methods = _layer_methods(wiring, chosen, [keep] if isinstance(keep, str) else keep)
    _refuse_others(network, methods)
    extents, order = wiring.extents(), wiring.modules()
    new = {
        (old := network.get_submodule(name)): _quantized(old, own, extents[name])
        for name, own in methods.items()
    }
    # A layer may have several names.
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if module in new:
            network.set_submodule(name, new[module])
    if _takes_signs(chosen):
        network = _without_relus(network, [name for name, own in methods.items() if own is chosen])
    order = [new.get(module, module) for module in order]
    first: Any = next(m for m in order if isinstance(m, nn.Conv1d | nn.Conv2d | nn.Linear))
    require_convertible(network, first, None if samples is None else samples.shape[1:])
    round_real_layers(order)
    if samples is not None:
        some = samples[:: -(-samples.size // _CALIBRATION_VALUES)]
        start(network, torch.tensor(some).to(first.weight))
    return network


def _takes_signs(method: Method) -> bool:
    return method.name in ("bireal", "tbn", "bnn", "xnor")


def _without_relus(network: nn.Module, names: Sequence[str]) -> nn.Module:
    """Return the network without the ReLUs that reach the named layers."""
    modes = {module: module.training for module in network.modules()}
    training, evaluating = (Wiring(network.train(mode)) for mode in (True, False))
    result = network
    if training.remove_relus_before(names):
        evaluating.remove_relus_before(names)
        result = training.rebuilt()
        if result.code != evaluating.rebuilt().code:
            raise BitmillError(
                f"the forward of '{type(network).__name__}' depends on self.training, so its "
                "ReLUs cannot be removed for you. Remove that branch, or the ReLUs before "
                "quantized layers."
            )
    for module in result.modules():
        module.training = modes.get(module, modes[network])
    return result


def _layer_methods(wiring: Wiring, method: Method, keep: Collection[str]) -> dict[str, Method]:
    """Return the method of each layer that is to be quantized."""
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
    names -= set() if method.name in ("dorefa", "lsq") else wiring.projections()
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


def _quantized(layer: Any, method: Method, extent: Extent) -> QuantLayer:
    """Return a quantized layer that holds the float layer's own parameters."""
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
    inputs, weights = new.input_quantizer, new.weight_quantizer
    if weights:
        weights.bind(new.weight)
    new.to(layer.weight.device)
    if isinstance(inputs, LsqInput) and isinstance(weights, LsqWeights):
        inputs.expect(extent.peak, extent.negative)
        weights.start(new.weight)
    if inputs or weights:
        new.rescaling = Rescaling(new.weight.detach(), _takes_signs(method) and not extent.negative)
        new.rescaling.expect(extent.peak, new.weight, inputs, weights)
    return new.train(layer.training)
