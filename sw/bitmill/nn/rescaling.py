"""Fixed scales that fit a trained float layer to quantizers whose ranges are fixed."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from bitmill.nn.input_quantizers import DoReFaInput, InputQuantizer, TernaryInput
from bitmill.nn.lsq import LsqInput
from bitmill.nn.starting import Starting, best_steps
from bitmill.nn.weight_quantizers import DoReFaWeights, WeightQuantizer

_SQUASHES = (0.1, 1, 2, 4, 8)


class Rescaling(Starting):
    """The papers' quantizers expect values near 1, and give results on a scale of their own.

    So a layer that came from a float one divides its input by `input_scale`, quantizes each filter
    times its `weight_gain`, and maps its sums by `output_gain` and `output_shift` to what the
    float layer gave. `rectified` says that a ReLU was taken from before it. LSQ needs only the
    last step, which takes out the bias that rounding adds.
    """

    input_scale: Tensor
    weight_gain: Tensor
    output_gain: Tensor
    output_shift: Tensor

    def __init__(self, weight: Tensor, rectified: bool) -> None:
        super().__init__()
        self.rectified = rectified
        along_outputs = (len(weight), *[1] * (weight.dim() - 2))
        self.register_buffer("input_scale", weight.new_ones(()))
        self.register_buffer("weight_gain", weight.new_ones(*along_outputs, 1))
        self.register_buffer("output_gain", weight.new_ones(along_outputs))
        self.register_buffer("output_shift", weight.new_zeros(along_outputs))

    def load_nothing(self) -> None:
        for gain in self.input_scale, self.weight_gain, self.output_gain:
            gain.fill_(1)
        self.output_shift.zero_()
        self.set_state(1)

    @torch.no_grad()
    def expect(
        self,
        peak: float,
        weight: Tensor,
        inputs: InputQuantizer | None,
        weights: WeightQuantizer | None,
    ) -> None:
        """Until there are samples, be ready for bell-shaped inputs that reach about `peak`."""
        if inputs and not isinstance(inputs, LsqInput):
            bits = inputs.encoding.bits if isinstance(inputs, DoReFaInput) else 0
            self.input_scale.fill_(peak * min(1, (bits + 1) / 7))
        rows = weight.flatten(1)
        if isinstance(weights, DoReFaWeights) and weights.encoding.bits > 1:
            self.weight_gain.copy_(_best_gain(rows, weights).view_as(self.weight_gain))
        rounded = weights(weight * self.weight_gain).flatten(1) if weights else rows
        gain = self.input_scale * _ratio(rows.norm(dim=1), rounded.norm(dim=1))
        self.output_gain.copy_(gain.view_as(self.output_gain))

    @torch.no_grad()
    def start(
        self,
        x: Tensor,
        weight: Tensor,
        inputs: InputQuantizer | None,
        weights: WeightQuantizer | None,
        real: Callable[[Tensor], Tensor],
        quantized: Callable[[Tensor], Tensor],
    ) -> None:
        """Give each filter's `quantized` sums the mean and the spread of its `real` ones."""
        self.set_state(1)
        self.expect(float(x.abs().max()) or 1, weight, inputs, weights)
        if isinstance(inputs, DoReFaInput):
            step = best_steps(x.relu().reshape(1, -1), inputs.encoding)
            self.input_scale.fill_(float(step) * inputs.top)
        elif inputs and not isinstance(inputs, LsqInput):
            self.input_scale.fill_(float(x.float().square().mean().sqrt()) or 1)
        if isinstance(inputs, TernaryInput):
            inputs.running_delta.copy_(inputs.sample_delta(x / self.input_scale).mean())
        ours, theirs = (
            y.float().movedim(-self.output_gain.dim(), -1).flatten(0, -2)
            for y in (quantized(x / self.input_scale), real(x.relu() if self.rectified else x))
        )
        spreads = [y.std(0, correction=0) for y in (theirs, ours)]
        gain = _ratio(*spreads).where((spreads[0] > 0) & (spreads[1] > 0), self.output_gain.ravel())
        self.output_gain.copy_(gain.view_as(self.output_gain))
        self.output_shift.copy_((theirs.mean(0) - gain * ours.mean(0)).view_as(self.output_shift))


def _best_gain(rows: Tensor, quantizer: DoReFaWeights) -> Tensor:
    """Return gains that give all filters one peak, at which DoReFa's tanh distorts them least."""
    level = _ratio(torch.ones_like(rows[:, :1]), rows.abs().amax(1, keepdim=True))

    def likeness(squash: float) -> float:
        return float(functional.cosine_similarity(quantizer(rows * level * squash), rows).mean())

    return level * max(_SQUASHES, key=likeness)


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    return a / b.where(b > 1e-20, 1)
