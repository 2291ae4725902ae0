"""What a model becomes on the accelerator: steps, each a pass of one core through the finisher."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.model import Add, Affine, Encoding, Lookup, Multiply, TensorType, Ternarize, Threshold
from bitmill_hw.frame import Memory
from bitmill_hw.units.core import Combine

LARGE_ELEMENTS = 1 << 16
"""A tensor with more is unlikely to stay on chip whole."""


@dataclass(eq=False)
class Tensor:
    """A tensor of the model, or one that lies between two steps of a layer."""

    name: str
    type: TensorType
    span: int = 1
    """The neighbouring pixels that each bank holds."""
    coded: bool = False
    """Whether the value memory holds its codes, as an input arrives, and not its values."""

    @property
    def height(self) -> int:
        return self.type.shape[1]

    @property
    def width(self) -> int:
        return self.type.shape[2]

    @property
    def halves(self) -> int:
        """The 16-bit words that an element takes."""
        return 1 if self.type.low >= -(1 << 15) and self.type.high < 1 << 15 else 2


class Held(NamedTuple):
    """A tensor in one of the tensor memories."""

    tensor: Tensor
    memory: Memory


class Run(NamedTuple):
    """Evenly spaced results along one axis, whose windows are evenly spaced too."""

    first: int
    step: int
    count: int  # type: ignore[assignment]
    origin: int
    """Where the first result's window starts. It may lie outside the source."""
    stride: int
    taps: tuple[int, ...] = (0,)
    """From a window's start."""
    weights: tuple[int, ...] | None = None
    pool: tuple[int, ...] = (0,)
    """From a result's start to each window that a fused max pool chooses among."""

    def within(self, results: range) -> range:
        """Return the numbers of its results that lie in a range."""
        start, stop = (-((self.first - end) // self.step) for end in (results.start, results.stop))
        return range(max(0, start), min(self.count, stop))


@dataclass(frozen=True, eq=False)
class Filters:
    """A convolution's weights. Planning needs only their shape."""

    shape: tuple[int, int, int, int]
    encoding: Encoding
    groups: int
    pad_value: int
    values: Callable[[], NDArray[Any]]


@dataclass(eq=False)
class Step:
    """Sums over windows of `source`, and the stages that the finisher applies to them."""

    layer: str
    source: Tensor
    result: Tensor
    sums: TensorType
    """The range of what the core gives, in the model's terms."""
    rows: list[Run]
    columns: list[Run]
    memory: Memory = Memory.VALUES
    """Where it reads `source`, which also says which core it runs on."""
    filters: Filters | None = None
    combine: Combine = Combine.SUM
    picks: NDArray[np.int64] | None = None
    """For each channel of the result, a source channel or −1, and the offsets in y and x."""
    minimum: NDArray[np.bool_] | None = None
    """The channels in which a pool takes the smallest."""
    fill: NDArray[np.int32] | None = None
    """A constant for each channel, which is added to the sums."""
    source_slot: int = 0
    result_slot: int = 0
    """A move may take some of its source's slots, to some of its result's."""
    multiply: Multiply | None = None
    affine: Affine | None = None
    add: Add | None = None
    other: Tensor | None = None
    """What it multiplies by, or adds."""
    quantize: Threshold | Ternarize | Lookup | None = None
    measures: bool = False
    """Whether it only sums magnitudes for a Δ. It then writes nothing."""
    kept: Tensor | None = None
    """The value before `quantize`, where that is a layer of its own."""
    destinations: tuple[Memory, ...] = field(default=())
    """The memories that `result` is written to."""

    @property
    def channels(self) -> int:
        return self.sums.channels

    @property
    def reads(self) -> list[Held]:
        other = [Held(self.other, Memory.VALUES)] if self.other else []
        return [Held(self.source, self.memory), *other]

    @property
    def writes(self) -> list[Held]:
        kept = [Held(self.kept, Memory.VALUES)] if self.kept else []
        return kept + [Held(self.result, memory) for memory in self.destinations]

    @property
    def broadcasts(self) -> bool:
        """Whether `other` has one value for each channel, in every bank."""
        return self.other is not None and self.other.type.shape[1:] != self.result.type.shape[1:]

    @property
    def value_type(self) -> TensorType:
        """What comes to the quantizer."""
        x = self.sums
        if self.multiply and self.other:
            x = (self.kept or self.result).type
        if self.affine:
            x = self.affine.result(x)
        if self.add and self.other:
            x = self.add.result(
                TensorType(self.other.type.shape, x.encoding, x.low, x.high), self.other.type
            )
        return x

    @cached_property
    def has_even_steps(self) -> bool:
        """Whether each channel's thresholds are evenly spaced, and all rise or all fall."""
        op, value = self.quantize, self.value_type
        assert isinstance(op, Threshold)
        live = (op.steps != 0) & (op.levels > value.low) & (op.levels <= value.high)
        pairs, gaps = live[:, 1:] & live[:, :-1], np.diff(op.levels.astype(np.int64))
        least = gaps.min(axis=1, where=pairs, initial=1 << 40, keepdims=True)
        return not (pairs & ((gaps > least + 1) | (np.diff(op.steps) != 0))).any()

    @cached_property
    def reach(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """This gives, for each n up to the result's height, the first source row that results from
        row n on need, and one past the last that those before row n need.
        """
        height, limit = self.result.height, self.source.height
        lows, highs = np.full(height + 1, limit), np.zeros(height + 1, np.int64)
        below = 0 if self.picks is None else int(self.picks[:, 1].max())
        for run in self.rows:
            numbers = np.arange(run.count)
            rows, starts = run.first + run.step * numbers, run.origin + run.stride * numbers
            lows[rows] = (starts + min(run.taps)).clip(0, limit)
            highs[rows + 1] = (starts + max(run.taps) + max(run.pool) + below + 1).clip(0, limit)
        return np.minimum.accumulate(lows[::-1])[::-1], np.maximum.accumulate(highs)


@dataclass(eq=False)
class Passage:
    """A tensor's way in from the input stream, or out to the output stream."""

    layer: str
    held: Held
    outward: bool
    private: bool = False
    """Whether only the driver sees it, so that any format will do."""

    @property
    def result(self) -> Tensor:
        return self.held.tensor

    @property
    def reads(self) -> list[Held]:
        return [self.held] * self.outward

    @property
    def writes(self) -> list[Held]:
        return [self.held] * (not self.outward)


@dataclass(frozen=True, eq=False)
class Job:
    """A whole model, or one layer between the tensors that it reads and its own."""

    work: list[Step | Passage]
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    layers: dict[str, Tensor]
    batch: int
    """The samples that go through together, as the pixels of one line."""

    @property
    def steps(self) -> list[Step]:
        return [step for step in self.work if isinstance(step, Step)]
