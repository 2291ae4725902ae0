"""From a model to kernels: which layers fuse, which kernel each takes, and what is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bitmill.cpu import rewrites
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer
from bitmill.cpu.codegen.program import Linker, Program
from bitmill.cpu.kernels import choice, copies, edges
from bitmill.cpu.kernels.layout import NO_MARGINS, Bits, Layout, Plain, Shorts
from bitmill.cpu.kernels.softmax import activate
from bitmill.cpu.kernels.stages import (
    Absorb,
    AddStage,
    AffineStage,
    Stage,
)
from bitmill.cpu.kernels.sweep import Result, Source, sweep, write_layer
from bitmill.cpu.kernels.thresholds import TernarizeStage, ThresholdStage
from bitmill.cpu.kernels.windows import Stored, WindowSum
from bitmill.model import (
    INPUT,
    Add,
    Affine,
    Conv,
    Flatten,
    Input,
    Layer,
    Model,
    Output,
    SumPool,
    TensorType,
    Ternarize,
    Threshold,
)
from bitmill.model.ops import Padding

_Kind = type[Layout]


def generate(
    model: Model,
    isa: InstructionSet,
    results: Sequence[Output | str],
    *,
    edge: Input | None = None,
    samples: int = 1,
    softmax: bool = False,
    timed: bool = False,
) -> Program:
    """The program whose arguments are the input, then each result, for `samples` at a pass.

    A result is an output, as floats, or a layer's name, for its NCHW integers. `edge` replaces
    the model's input quantizer. An output's softmax is left to the caller, unless `softmax`.
    """
    plan = _Plan(model, isa, results, edge or model.input, samples)
    return plan.linker.link(plan.write(softmax), timed)


@dataclass
class _Tensor:
    type: TensorType
    kernel: int
    """The number of the layer in whose loop it is computed."""
    margins: dict[_Kind, Padding] = field(default_factory=dict)
    """The layouts that its readers want."""
    read_by_element: bool = False
    """Whether a reader needs its elements, in either size."""
    followers: list[Layer] = field(default_factory=list)

    def demand(self, kind: _Kind, padding: Padding = NO_MARGINS) -> None:
        top, left, bottom, right = map(max, padding, self.margins.get(kind, NO_MARGINS))
        self.margins[kind] = top, left, bottom, right


class _Plan:
    def __init__(
        self,
        model: Model,
        isa: InstructionSet,
        results: Sequence[Output | str],
        edge: Input,
        samples: int,
    ) -> None:
        self.isa, self.samples, self.results, self.linker = isa, samples, results, Linker(isa)
        self.names = [result if isinstance(result, str) else result.layer for result in results]
        layers = rewrites.split_ternarize(rewrites.needed(model.layers, self.names))
        self.edge, layers = rewrites.flat_input(edge, layers)
        self.tensors = {INPUT: _Tensor(self.edge.type, -1)}
        self.types = {INPUT: self.edge.type}
        self.heads: list[Layer] = []
        self.kernels: dict[str, Any] = {}
        for layer in layers:
            self._admit(layer)
        for name in self.names:
            self.tensors[name].read_by_element = True
        self.layouts = {name: self._layouts(name) for name in self.tensors}

    def _admit(self, layer: Layer) -> None:
        source, op = self.tensors[layer.source], layer.gather
        other = self.tensors[layer.add.other] if layer.add else None
        one_pixel = source.type.size == source.type.channels
        if (
            (op is None or (isinstance(op, Flatten) and one_pixel))
            and not (layer.pool or isinstance(layer.quantize, Ternarize))
            and (layer.source != INPUT or one_pixel)
            and (other is None or other.kernel < source.kernel)
        ):
            source.followers.append(layer)
            kernel = source.kernel
        else:
            kernel = len(self.heads)
            self.heads.append(layer)
            if isinstance(op, Conv):
                self.kernels[layer.name] = choice.choose(op, source.type, self.isa, self.samples)
                source.demand(self.kernels[layer.name].reads, op.padding)
            else:
                source.read_by_element = True
        if other:
            other.read_by_element = True
        self.types[layer.name] = layer.stage_types(self.types)[-1]
        self.tensors[layer.name] = _Tensor(self.types[layer.name], kernel)

    def _layouts(self, name: str) -> dict[_Kind, Layout]:
        tensor, isa = self.tensors[name], self.isa
        channels = tensor.type.channels
        # An image's few colours are packed tight, so that a word spans several taps.
        tight = name == INPUT and channels <= 4 and tensor.type.size > channels
        block = channels if tight else isa.block_for(channels)
        if tensor.read_by_element and Shorts not in tensor.margins:
            tensor.demand(Plain)
        return {
            kind: kind(tensor.type, self.samples, margins, isa, block)
            if issubclass(kind, Plain)
            else Bits(tensor.type, self.samples, margins, isa)
            for kind, margins in tensor.margins.items()
        }

    def _plain(self, name: str) -> Plain:
        layout = self.layouts[name].get(Plain) or self.layouts[name][Shorts]
        assert isinstance(layout, Plain)
        return layout

    def write(self, softmax: bool) -> list[Buffer]:
        """Write every kernel. Returns the program's arguments."""
        arguments = [self._write_input()]
        for layer in self.heads:
            source = self._source(layer)
            result = self._result(layer, None if layer.pool else source.absorb)
            write_layer(self.linker, layer.name, source, result, layer.pool, self.samples)
        for name, wanted in zip(self.names, self.results, strict=True):
            arguments.append(Buffer(4 * self.samples * self.types[name].size))
            with self.linker.kernel(f"{name} (output)") as code:
                edge = None if isinstance(wanted, str) else wanted
                copies.write_output(code, self._plain(name), arguments[-1], edge, self.isa.lanes)
            if softmax and edge and edge.activation != "none":
                with self.linker.kernel(f"{name} ({edge.activation})") as code:
                    activate(code, edge, arguments[-1])
        return arguments

    def _write_input(self) -> Buffer:
        edge, status = self.edge, self.linker.status
        floats = given = Buffer(4 * self.samples * edge.type.size)
        columns = edge.source_shape[-1]
        if edge.channels_last and 1 < columns < edge.type.size:
            floats = Buffer(given.size)
            with self.linker.kernel(f"{INPUT} (transpose)") as code:
                rows = edge.type.size // columns
                copies.transpose(code, given, floats, self.samples, rows, columns)
        with self.linker.kernel(INPUT) as code:
            if edge.type.size == edge.type.channels:
                source = edges.Features(code, edge, floats, self.isa.block_for(edge.type.size))
                sweep(code, source, self._stored(INPUT, []), None, self.samples)
                source.quantizer.report(status)
            else:
                for layout in self.layouts[INPUT].values():
                    edges.quantize_image(code, edge, floats, layout, status, self.isa)
        return given

    def _source(self, layer: Layer) -> Source:
        op, x = layer.gather, self.types[layer.source]
        if kernel := self.kernels.get(layer.name):
            return kernel(op, self.layouts[layer.source][kernel.reads], self.isa)
        tensor = self._plain(layer.source)
        if isinstance(op, SumPool):
            return WindowSum(op, tensor, self.isa.block_for(x.channels))
        if op:
            lanes = self.isa.block_for(x.size)
            flat = type(tensor)(op.result(x), self.samples, NO_MARGINS, self.isa, lanes)
            with self.linker.kernel(f"{layer.name} (flatten)") as code:
                copies.flatten(code, tensor, flat)
            tensor = flat
        return Stored(tensor, self.isa.block_for(tensor.type.channels))

    def _result(self, layer: Layer, absorb: Absorb | None = None) -> Result:
        stages: list[Stage] = []
        for op, x in zip(layer.ops, layer.stage_types(self.types), strict=False):
            lanes = self.isa.block_for(x.channels)
            match op:
                case Affine():
                    stages.append(AffineStage(op, x, self.isa, absorb))
                case Add():
                    stages.append(AddStage(op, self._plain(op.other)))
                case Threshold():
                    stages.append(ThresholdStage(op, x, self.isa))
                case Ternarize():
                    deltas = Buffer(4 * self.samples)
                    with self.linker.kernel(f"{layer.name} (Δ)") as code:
                        copies.measure_delta(code, op, self._plain(layer.source), deltas, lanes)
                    stages.append(TernarizeStage(deltas))
        return self._stored(layer.name, stages)

    def _stored(self, name: str, stages: list[Stage]) -> Result:
        followers = [self._result(layer) for layer in self.tensors[name].followers]
        return Result(stages, list(self.layouts[name].values()), followers)
