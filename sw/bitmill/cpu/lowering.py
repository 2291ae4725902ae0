"""From a model to a program: each layer's source, stages and stores, written as kernels."""

from collections.abc import Sequence
from typing import assert_never

from bitmill.cpu import rewrites
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer
from bitmill.cpu.codegen.program import Linker, Program
from bitmill.cpu.kernels import copies, edges, moves
from bitmill.cpu.kernels.endings import activate
from bitmill.cpu.kernels.epilogue import Absorb, AddStage, AffineStage, LookupStage, Stage
from bitmill.cpu.kernels.layout import NO_MARGINS
from bitmill.cpu.kernels.sweep import Result, Source, sweep, write_layer
from bitmill.cpu.kernels.thresholds import TernarizeStage, ThresholdStage
from bitmill.cpu.kernels.windows import Product, Resampled, Stored, WindowSum
from bitmill.cpu.storage import Storage
from bitmill.model import (
    INPUT,
    Add,
    Affine,
    Conv,
    DepthToSpace,
    Flatten,
    Input,
    Layer,
    Lookup,
    Model,
    Multiply,
    Output,
    Resample,
    Select,
    SpaceToDepth,
    SumPool,
    Ternarize,
    Threshold,
)


def generate(
    model: Model,
    isa: InstructionSet,
    results: Sequence[Output | str],
    *,
    edge: Input | None = None,
    samples: int = 1,
    endings: bool = False,
    timed: bool = False,
) -> Program:
    """Return the program whose arguments are the input, then each result, for `samples` at a pass.

    A result is an output, as floats, or a layer's name, for its NCHW integers. `edge` replaces
    the model's input quantizer. `Output.activate` is left to the caller, unless `endings`.
    """
    plan = _Plan(model, isa, results, edge or model.input, samples)
    return plan.linker.link(plan.write(endings), timed)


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
        layers = rewrites.needed(rewrites.merge_selections(model), self.names)
        self.edge, layers = rewrites.flat_input(edge, rewrites.split_ternarize(layers))
        self.storage = Storage(self.edge.type, layers, self.names, isa, samples)
        self.types = self.storage.types

    def write(self, endings: bool) -> list[Buffer]:
        """Write every kernel. Returns the program's arguments."""
        arguments = [self._write_input()]
        for layer in self.storage.heads:
            source = self._source(layer)
            result = self._result(layer, None if layer.pool else source.absorb)
            write_layer(self.linker, layer.name, source, result, layer.pool, self.samples)
        for name, wanted in zip(self.names, self.results, strict=True):
            floats = Buffer(4 * self.samples * self.types[name].size)
            edge = None if isinstance(wanted, str) else wanted
            with self.linker.kernel(f"{name} (output)") as code:
                copies.write_output(code, self.storage.plain(name), floats, edge, self.isa.lanes)
            if endings and edge and not edge.linear:
                with self.linker.kernel(f"{name} (ending)") as code:
                    activate(code, edge, floats, self.isa.lanes)
            arguments.append(floats)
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
                for layout in self.storage.targets(INPUT):
                    edges.quantize_image(code, edge, floats, layout, status, self.isa)
        return given

    def _source(self, layer: Layer) -> Source:
        op, x, plain = layer.gather, self.types[layer.source], self.storage.plain
        lanes = self.isa.block_for(x.channels)
        match op:
            case None:
                return Stored(plain(layer.source), lanes)
            case Conv():
                kernel = self.storage.kernels[layer.name]
                return kernel(op, self.storage.layout(layer.source, kernel.reads), self.isa)
            case SumPool():
                return WindowSum(op, plain(layer.source), lanes)
            case Resample():
                return Resampled(op, plain(layer.source), lanes)
            case Multiply():
                return Product(op, plain(layer.source), plain(op.other), self.isa)
            case Select():
                parts = [plain(name) for name in (layer.source, *op.others)]
                return moves.selection(op, parts, self.isa)
            case DepthToSpace():
                return moves.depth_to_space(op, plain(layer.source), self.isa)
            case SpaceToDepth():
                return moves.space_to_depth(op, plain(layer.source), self.isa)
            case Flatten():
                tensor, lanes = plain(layer.source), self.isa.block_for(x.size)
                flat = type(tensor)(op.result(x), self.samples, NO_MARGINS, self.isa, lanes)
                with self.linker.kernel(f"{layer.name} (flatten)") as code:
                    copies.flatten(code, tensor, flat)
                return Stored(flat, lanes)
            case _:
                assert_never(op)

    def _result(self, layer: Layer, absorb: Absorb | None = None) -> Result:
        stages: list[Stage] = []
        ops = [op for op in (layer.affine, layer.add, layer.quantize) if op]
        for op, x in zip(ops, layer.stage_types(self.types)[bool(layer.gather) :], strict=False):
            match op:
                case Affine():
                    stages.append(AffineStage(op, x, self.isa, absorb))
                case Add():
                    stages.append(AddStage(op, self.storage.plain(op.other)))
                case Threshold():
                    stages.append(ThresholdStage(op, x, self.isa))
                case Lookup():
                    stages.append(LookupStage(op, x, self.isa))
                case Ternarize():
                    tensor, deltas = self.storage.plain(layer.source), Buffer(4 * self.samples)
                    with self.linker.kernel(f"{layer.name} (Δ)") as code:
                        lanes = self.isa.block_for(x.channels)
                        copies.measure_delta(code, op, tensor, deltas, lanes)
                    stages.append(TernarizeStage(deltas))
                case _:
                    assert_never(op)
        return self._stored(layer.name, stages)

    def _stored(self, name: str, stages: list[Stage]) -> Result:
        followers = [self._result(layer) for layer in self.storage.followers(name)]
        return Result(stages, self.storage.targets(name), followers)
