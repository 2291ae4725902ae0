"""Checking each layer of a calibrated model against the source, on the source's own input.

Errors do not pile up, and so cannot hide a fault or be blamed on the wrong layer: wherever the
source has the same tensor, ours is compared with it and then replaced by it. In between, three
versions of each tensor go through the golden model: the expected one, and one at each end of what
rounding explains.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bitmill import golden
from bitmill.errors import MismatchError
from bitmill.fold.claims import Claim
from bitmill.fold.float_steps import Floats
from bitmill.fold.folding import Folded
from bitmill.fold.graph import Blend, Graph, Move, Node, Pick
from bitmill.fold.moves import element_sources
from bitmill.fold.observation import Run, run_by_node
from bitmill.model import FILL, INPUT, Affine, Conv, Encoding, Layer, Lookup, Multiply

_STAGES = ("gather", "affine", "add", "quantize", "pool")
_FLOAT32_ERROR = 2e-6
"""Of a sum, as a share of the lengths of its weights times its window."""
_WHOLE = 1e-3
_SWAMPED = 1e-5
_LARGEST = 2**30
_STRAYS = 0.01
"""The share of a channel that may fall outside its bounds, which a step that turns can cause."""


@dataclass(frozen=True)
class _Tensor:
    versions: NDArray[Any]
    """Integers, as ``[version, sample, channel, y, x]``. An exact tensor has one version."""
    unrounded: Floats | None = None
    """The source's values in units of the integers, if they were just taken from it."""


def prove(graph: Graph, folded: Folded, run: Run, batch: Floats) -> None:
    """Raise `MismatchError` if a layer is further from the source than its rounding explains."""
    theirs: dict[object, Floats] = {}

    def keep(node: Node, y: Floats) -> None:
        theirs[node.key] = y.copy()

    outputs = run_by_node(graph, run, batch, keep)
    _add_moved(graph, theirs)
    proof, model = _Proof(graph.noun, folded, theirs), folded.model
    edge = _Tensor(model.input.quantize(batch)[None])
    stored = {INPUT: proof.settle(INPUT, edge, folded.claims.results.get(id(model.input)))}
    last_reader = {name: layer for layer in model.layers for name in layer.reads}
    kept = {output.layer for output in model.outputs}
    for layer in model.layers:
        stored[layer.name] = proof.run(layer, stored)
        for name in set(layer.reads) - kept:
            if last_reader[name] is layer:
                del stored[name]
    for output, claim, wanted in zip(model.outputs, folded.claims.outputs, outputs, strict=True):
        values = proof.settle(output.layer, stored[output.layer], claim).unrounded
        if values is not None:
            error = np.abs(output.dequantize(values) - wanted).max()
            allowed = 4 * claim.slack.max() + _WHOLE * np.abs(wanted).max()
            allowed += output.rounding.step if output.rounding else 0
            if not error <= allowed:
                raise proof.refusal(output.layer, f"its output is off by {error:.3g}")


def _add_moved(graph: Graph, theirs: dict[object, Floats]) -> None:
    """Add the values of the nodes that only rearrange or blend what the source does compute."""
    for node in graph.nodes:
        operands = [theirs[x.key] for x in node.inputs if x.key in theirs]
        if node.key in theirs:
            continue
        if node.twin and node.twin.origin.key in theirs:
            theirs[node.key] = node.twin.pull(theirs[node.twin.origin.key])
        elif isinstance(node.op, Blend) and operands:
            matrix = node.op.matrix.astype(np.float32)
            theirs[node.key] = matrix @ operands[0] if node.op.axis == 1 else operands[0] @ matrix.T
        elif isinstance(node.op, Move) and len(operands) == len(node.inputs):
            joined, sources = np.concatenate(operands, axis=1), element_sources(node)
            fill = node.op.fill[:, :, None] if isinstance(node.op, Pick) else 0
            moved = joined.reshape(len(joined), -1)[:, sources]
            theirs[node.key] = np.where(sources == FILL, fill, moved).astype(np.float32)


class _Proof:
    def __init__(self, noun: str, folded: Folded, theirs: dict[object, Floats]) -> None:
        self.noun, self.claims, self.theirs = noun, folded.claims, theirs
        self.types = folded.model.types

    def run(self, layer: Layer, stored: dict[str, _Tensor]) -> _Tensor:
        x = stored[layer.source]
        stages = [stage for stage in _STAGES if getattr(layer, stage)]
        for stage, op, kind in zip(stages, layer.ops, layer.stage_types(self.types), strict=False):
            x = self.settle(layer.source, x, self.claims.operands.get(id(op)))
            if isinstance(op, Conv):
                x = self._convolve(op, x)
            elif isinstance(op, Lookup):
                x = _look_up(op, x, kind.encoding)
            else:
                alone = Layer(name=layer.name, source=layer.name).model_copy(update={stage: op})
                if isinstance(op, Affine):
                    x = _Tensor(_with_turns(x.versions, -op.offset[:, None, None]))
                x = _run_versions(alone, stored | {layer.name: x})
            x = self.settle(layer.name, x, self.claims.results.get(id(op)))
        return x

    def settle(self, name: str, x: _Tensor, claim: Claim | None) -> _Tensor:
        """Return the source's values for a tensor, once ours have been found to match them."""
        if claim is None:
            return x
        scale, bias, slack = (
            numbers[:, :, None] for numbers in (claim.scale, claim.bias, claim.slack)
        )
        unit = np.where(scale == 0, np.inf, scale)
        low, high = x.versions.min(axis=0), x.versions.max(axis=0)
        if claim.node.key not in self.theirs or claim.node.observed is None:
            margin = np.rint(slack / np.abs(unit)).astype(np.int64)
            return _Tensor(np.stack([x.versions[0], low - margin, high + margin]))
        theirs = self.theirs[claim.node.key].reshape(low.shape)
        exact = np.where(np.isnan(theirs), low, (theirs - bias) / unit).clip(-_LARGEST, _LARGEST)
        excess = np.where(
            scale == 0, np.abs(theirs - bias), np.maximum(low - exact, exact - high) * np.abs(scale)
        )
        seen = claim.node.observed
        # Past what calibration saw, a tensor may saturate. The report counts that.
        tested = (theirs >= seen.low[:, :, None]) & (theirs <= seen.high[:, :, None])
        wrong = tested & ~(excess <= slack)
        counts, totals = wrong.sum(axis=(0, 2, 3)), tested.sum(axis=(0, 2, 3))
        if (counts > 2 + _STRAYS * totals).any() or counts.sum() > 2 + _STRAYS * totals.sum():
            at = np.unravel_index(np.where(wrong, excess, 0).argmax(), wrong.shape)
            ours = (x.versions[0] * scale + bias)[at]
            raise self.refusal(
                name,
                f"{counts.sum()} of {totals.sum()} values are off by more than rounding explains, "
                f"as in channel {at[1]}, which gives {ours:.4g} for {theirs[at]:.4g}",
            )
        ends = np.rint(exact), np.floor(exact + _WHOLE), np.ceil(exact - _WHOLE)
        # A channel that its bias swamps says nothing of the integers, which others may read too.
        told = np.abs(scale) > _SWAMPED * np.abs(bias)
        versions = np.where(told, ends, (x.versions[0], low, high)).astype(np.int32)
        whole = np.array_equal(versions[1], versions[2])
        return _Tensor(versions[1:2] if whole else versions, exact.astype(np.float32))

    def refusal(self, name: str, finding: str) -> MismatchError:
        return MismatchError(
            f"{self.noun} '{name}' does not match the source network: {finding}. No model was "
            "made. If the network is deterministic, this is a fault of bitmill's: please report it."
        )

    def _convolve(self, op: Conv, x: _Tensor) -> _Tensor:
        """Return the sums of the model's weights on unrounded inputs, and how far off
        they may be.
        """
        weights = op.weights.values().astype(np.float32)
        padded = _padded(op, x.versions[0] if x.unrounded is None else x.unrounded, op.pad_value)
        sums = _sums(op, padded, weights)
        length = np.sqrt(np.einsum("fcyx,fcyx->f", weights, weights))[:, None, None]
        margin = 1 + _FLOAT32_ERROR * length * _window_lengths(op, padded)
        if (error := self.claims.weights.get(id(op))) is not None:
            centred = padded - error.mean[:, :, None].astype(np.float32)
            margin += error.spread[:, :, None] * _window_lengths(op, centred)
        if x.unrounded is None:
            margin += _sums(op, _padded(op, np.ptp(x.versions, axis=0), 0), np.abs(weights))
        versions = np.rint([sums, sums - margin, sums + margin]).clip(-_LARGEST, _LARGEST)
        return _Tensor(versions.astype(np.int32))


def _with_turns(versions: NDArray[Any], *turns: Any) -> NDArray[Any]:
    """Return the versions, and the places between them at which a function is least or greatest."""
    if len(versions) == 1:
        return versions
    inner = [np.clip(turn, versions.min(axis=0), versions.max(axis=0)) for turn in turns]
    return np.concatenate([versions, np.array(inner, versions.dtype)])


def _look_up(op: Lookup, x: _Tensor, encoding: Encoding) -> _Tensor:
    """A table may turn, so an operand at either end of it leaves the result open."""
    codes = ((x.versions - encoding.low) // encoding.step).clip(0, encoding.count - 1)
    y = op.table[_with_turns(codes, op.table.argmin(), op.table.argmax())].astype(np.int32)
    saturated = (codes[0] == 0) | (codes[0] == encoding.count - 1)
    low, high = (np.where(saturated, end(op.table), end(y, axis=0)) for end in (np.min, np.max))
    return _Tensor(np.stack([y[0], low, high]))


def _run_versions(layer: Layer, stored: dict[str, _Tensor]) -> _Tensor:
    operands = {name: stored[name].versions for name in layer.reads}
    if len(operands) > 1:  # Lows must meet lows.
        operands = {name: np.stack([v[0], v.min(0), v.max(0)]) for name, v in operands.items()}
    if isinstance(layer.gather, Multiply):  # With signs about, lows must meet highs too.
        other = layer.gather.other
        operands = {
            name: v[[0, 1, 2, *((2, 1) if name == other else (1, 2))]]
            for name, v in operands.items()
        }
    batches = {name: np.concatenate(versions) for name, versions in operands.items()}
    y = golden.run_layer(layer, batches)
    return _Tensor(y.reshape(len(operands[layer.source]), -1, *y.shape[1:]))


def _padded(op: Conv, x: NDArray[Any], fill: int) -> Floats:
    top, left, bottom, right = op.padding
    margins = (0, 0), (0, 0), (top, bottom), (left, right)
    return np.pad(x.astype(np.float32), margins, constant_values=fill)


def _sums(op: Conv, padded: Floats, weights: Floats) -> Floats:
    """Return a convolution of real numbers, with the geometry of `op`."""
    windows = sliding_window_view(padded, op.span, axis=(2, 3))
    taps = windows[:, :, :: op.stride[0], :: op.stride[1], :: op.dilation[0], :: op.dilation[1]]
    height, width = taps.shape[2:4]
    patches = taps.transpose(1, 4, 5, 0, 2, 3).reshape(op.groups, weights[0].size, -1)
    sums = weights.reshape(op.groups, -1, weights[0].size) @ patches
    return sums.reshape(-1, len(padded), height, width).swapaxes(0, 1)


def _window_lengths(op: Conv, padded: Floats) -> Floats:
    """Return, for each sum, the Euclidean length of the window that it reads."""
    squares = np.square(padded).reshape(len(padded), op.groups, -1, *padded.shape[2:]).sum(axis=2)
    lengths = np.sqrt(_sums(op, squares, np.ones((op.groups, 1, *op.kernel), np.float32)))
    return lengths if op.groups == 1 else lengths.repeat(op.weights.shape[0] // op.groups, axis=1)
