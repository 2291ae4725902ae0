"""Tracing a network with torch.fx, and describing what it does to the fold's builder."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from bitmill.errors import BitmillError
from bitmill.fold import Builder, Graph, View, blame, build
from bitmill.nn import InputQuantizer, QuantLayer, WeightQuantizer
from bitmill.record import require
from bitmill.tracing import calls, modules

Watch = Callable[[fx.Node, Any], None]


@dataclass(frozen=True)
class Traced:
    network: nn.Module
    """A float32 copy on the CPU, in eval mode."""
    program: fx.GraphModule
    graph: Graph
    views: dict[fx.Node, View]

    def run(self, batch: Tensor, watch: Watch) -> None:
        """Run a batch, showing `watch` each result before anything changes it in place."""
        _Watcher(self.program, watch).run(batch.clone())

    def confirm(self, batch: Tensor) -> None:
        """Require that the trace computes what the network's own forward does."""
        traced, own = (tensors_of(run(batch.clone())) for run in (self.program, self.network))
        with blame("network", type(self.network).__name__):
            require(
                all(map(torch.allclose, traced, own)),
                "its trace gives other results than its forward. Write `x = x + y` for `x += y` "
                "where x has a second name, and keep no state between calls",
            )


def trace(net: nn.Module, shape: tuple[int, ...]) -> Traced:
    """The fold's graph for a network that takes samples of `shape`."""
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        net = net.module
    for name, module in net.named_modules():
        with blame("layer", name or type(net).__name__):
            require(
                not (module._forward_hooks or module._forward_pre_hooks),
                "it has a forward hook, which could change its result. Remove the hook or, after "
                "pruning, call torch.nn.utils.prune.remove",
            )
    network = copy.deepcopy(net).to("cpu", torch.float32).eval()
    tracer = _Tracer()
    root = nn.Sequential(network) if tracer.is_leaf_module(network, "") else network
    try:
        program = fx.GraphModule(root, tracer.trace(root))
    except Exception as error:  # The user's forward may raise anything when it is given a proxy.
        place = next(reversed(tracer.module_stack), type(net).__name__)
        raise BitmillError(
            f"torch.fx cannot trace '{place}': {error}. Keep its forward free of branches and "
            "loops that depend on a tensor."
        ) from error
    views: dict[fx.Node, View] = {}

    def describe(builder: Builder) -> list[View]:
        describer = _Describer(program, builder, views)
        # Two samples, so that a squeeze or a reshape cannot be mistaken about the batch axis.
        return [describer.view(y) for y in tensors_of(describer.run(torch.zeros(2, *shape)))]

    with blame("network", type(net).__name__):
        return Traced(network, program, build("layer", shape, describe), views)


def tensors_of(outputs: Any) -> list[Any]:
    """A network's outputs in order, from a tensor or from nested tuples, lists and dicts."""
    if isinstance(outputs, dict):
        outputs = list(outputs.values())
    if isinstance(outputs, tuple | list):
        return [tensor for output in outputs for tensor in tensors_of(output)]
    return [] if outputs is None else [outputs]


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        ours = isinstance(module, QuantLayer | InputQuantizer | WeightQuantizer)
        return ours or modules.handler(module) is not None or super().is_leaf_module(module, name)


class _Watcher(fx.Interpreter):
    def __init__(self, program: fx.GraphModule, watch: Watch) -> None:
        super().__init__(program)
        self.watch, self.extra_traceback = watch, False

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        self.watch(node, result)
        return result


class _Describer(fx.Interpreter):
    """Runs the program on real tensors, and follows each that depends on the input with a view."""

    def __init__(self, program: fx.GraphModule, builder: Builder, views: dict[fx.Node, View]):
        super().__init__(program)
        self.builder, self.views, self.extra_traceback = builder, views, False
        # By identity, because an in-place op changes what every name for a tensor means.
        self._followed: dict[int, tuple[Tensor, int, View]] = {}

    def view(self, tensor: Any) -> View:
        require(id(tensor) in self._followed, "it gives something that is not made from its input")
        _, version, view = self._followed[id(tensor)]
        require(
            tensor._version == version,
            "its input was changed in place through another view. Use an op that is not in place",
        )
        return view

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "output":
            return super().run_node(node)
        self.builder.name = _name(node)
        with blame("layer", self.builder.name):
            given = self.fetch_args_kwargs_from_env(node)
            operands: list[View] = []

            def follow(argument: Any) -> Any:
                if id(argument) not in self._followed:
                    return argument
                operands.append(self.view(argument))
                return operands[-1]

            arguments, keywords = (fx.node.map_aggregate(part, follow) for part in given)
            try:
                result = super().run_node(node)
            except (RuntimeError, IndexError, TypeError) as error:
                raise ValueError(
                    f"torch cannot run it on inputs of shape {self.builder.input.index.shape}: "
                    f"{str(error).rstrip('.')}"
                ) from error
            if node.op == "placeholder" and not self._followed:
                view = self.builder.input
            elif operands and any(isinstance(y, Tensor) for y in tensors_of(result)):
                view = self._describe(node, arguments, keywords)
                require(
                    isinstance(result, Tensor) and result.shape == (2, *view.index.shape),
                    "it must give one tensor that keeps the batch axis first",
                )
                require(result.is_floating_point(), "its result must stay a float")
            else:
                return result
        self._followed[id(result)] = result, result._version, view
        self.views[node] = view
        return result

    def _describe(self, node: fx.Node, arguments: Any, keywords: Any) -> View:
        if node.op != "call_module":
            name = node.target if isinstance(node.target, str) else node.target.__name__
            return calls.describe(self.builder, name, node.target, arguments, keywords)
        module = self.fetch_attr(str(node.target))
        return modules.describe(self.builder, module, *arguments, *keywords.values())


def _name(node: fx.Node) -> str:
    """A module's path, or a function's name under the path of the module that calls it."""
    if node.op == "call_module":
        return str(node.target)
    name = node.target if isinstance(node.target, str) else node.target.__name__
    callers = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return f"{callers[-1]}.{name}" if callers else node.name
