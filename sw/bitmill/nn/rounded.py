"""Real layers that train with the 8-bit rounding with which they are deployed.

A low-bit layer amplifies any error before it, so a network that met this rounding only in
conversion would give other answers as integers.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from bitmill.nn.input_quantizers import InputQuantizer
from bitmill.nn.int8 import Int8Input, Int8Weights
from bitmill.nn.layers import Product, QuantLayer

_WEIGHTS = Int8Weights()


class RoundedLayer(Product):
    """A float layer whose weights and input are rounded to 8 bits, once it has seen data."""

    def forward(self, x: Tensor) -> Tensor:
        rounding, weight = self._rounding_for(x), self.weight
        if self.rounding and not rounding:
            return self.multiply(x, weight, self.bias)
        if rounding and rounding.amplifies:
            gain = self._by_filter(rounding.gain)
            x, weight = x * gain, weight / gain
        return self._multiply_quantized(x, weight, self.bias, rounding, _WEIGHTS)


class RoundedConv1d(RoundedLayer, nn.Conv1d):
    pass


class RoundedConv2d(RoundedLayer, nn.Conv2d):
    pass


class RoundedLinear(RoundedLayer, nn.Linear):
    pass


_ROUNDED: dict[type, type] = {
    nn.Conv1d: RoundedConv1d,
    nn.Conv2d: RoundedConv2d,
    nn.Linear: RoundedLinear,
}


def round_real_layers(modules: Iterable[nn.Module]) -> list[Int8Input]:
    """Round, in place, what a low-bit network leaves real. Gives the quantizers that are new.

    `modules` are the network's, in the order in which they run. A float network stays as it is.
    """
    modules = list(modules)
    if not any(isinstance(module, QuantLayer | InputQuantizer) for module in modules):
        return []
    inner = {m for layer in modules if isinstance(layer, Product) for m in layer.children()}
    added: list[Int8Input] = []
    first, quantized = True, False
    layer: Any
    for layer in modules:
        if isinstance(layer, InputQuantizer):
            quantized |= layer not in inner
        if not any(isinstance(layer, kind) for kind in _ROUNDED):
            continue
        if type(layer) in _ROUNDED:
            layer.__class__, layer.rounding = _ROUNDED[type(layer)], None
        real_input = isinstance(layer, Product) and not getattr(layer, "input_quantizer", None)
        # One that `stored` has hidden is from an earlier run.
        if real_input and not quantized and not (layer.rounding and layer.rounding.state_dict()):
            # Only float weights can take a gain for each channel back out.
            amplify = first and isinstance(layer, RoundedLayer) and getattr(layer, "groups", 1) == 1
            rounding = Int8Input(first, layer.weight.shape[1] if amplify else 1)
            layer.rounding = rounding.to(layer.weight.device).train(layer.training)
            added.append(rounding)
        first = quantized = False
    return added


@contextmanager
def stored(added: Iterable[Int8Input]) -> Iterator[None]:
    """After the block, keep these quantizers out of the state dict.

    They were added to a network of the user's, whose state dict must still fit a new one.
    """
    try:
        yield
    finally:
        for rounding in added:
            for name, buffer in list(rounding.named_buffers()):
                rounding.register_buffer(name, buffer, persistent=False)


def remove_rounding(network: nn.Module) -> None:
    """Undo `round_real_layers`."""
    plain = {rounded: kind for kind, rounded in _ROUNDED.items()}
    for layer in [module for module in network.modules() if isinstance(module, Product)]:
        del layer.rounding
        if type(layer) in plain:
            layer.__class__ = plain[type(layer)]
        else:
            layer.rounding = None
