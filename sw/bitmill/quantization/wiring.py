"""Questions about how a network's layers are connected, answered from its torch.fx graph."""

import math
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from torch import fx, nn
from torch.fx.operator_schemas import normalize_function

from bitmill.errors import BitmillError
from bitmill.nn.input_quantizers import InputQuantizer
from bitmill.nn.starting import Starting

_DROPOUTS = {"dropout": nn.Dropout, "dropout1d": nn.Dropout1d, "dropout2d": nn.Dropout2d}
_PRODUCTS = {
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "linear", "bilinear", "matmul", "mm", "bmm", "addmm", "einsum", "tensordot",
}  # fmt: skip


_DEVIATIONS = 6


class Extent(NamedTuple):
    """What a tensor is expected to hold, going by the batch norms before it."""

    peak: float = 4.0
    negative: bool = True


class Tracer(fx.Tracer):
    """Keeps layers and quantizers whole."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        ours = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear | InputQuantizer | Starting)
        return ours or super().is_leaf_module(module, name)


class Wiring:
    """A network's graph. "Layers" are whatever multiplies by weights, named by their modules."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        try:
            self.graph = Tracer().trace(network)
        except Exception as error:  # The user's forward may raise anything when given a proxy.
            raise BitmillError(
                f"torch.fx cannot trace '{type(network).__name__}': {error}. Keep its forward "
                "free of branches and loops that depend on a tensor."
            ) from error
        self.layers: dict[fx.Node, str] = {}
        varying = set(self.graph.find_nodes(op="placeholder"))
        for node in self.graph.nodes:
            operands = set(node.all_input_nodes)
            if not operands & varying:
                continue
            varying.add(node)
            if _has_weights(self.module(node)):
                self.layers[node] = str(node.target)
            elif _operation(node) in _PRODUCTS and (weights := self._weights(operands - varying)):
                self.layers[node] = weights

    def _weights(self, constants: set[fx.Node]) -> str | None:
        """Return the name of the largest parameter that these nodes are made from."""
        parameters = dict(self.network.named_parameters())
        nodes = constants | self._reach(constants, "all_input_nodes")
        names = sorted(str(node.target) for node in nodes if node.target in parameters)
        return max(names, key=lambda name: parameters[name].numel(), default=None)

    def module(self, node: fx.Node) -> nn.Module | None:
        return self.network.get_submodule(str(node.target)) if node.op == "call_module" else None

    def modules(self) -> list[nn.Module]:
        """Return those that the network calls, in order."""
        return [module for node in self.graph.nodes if (module := self.module(node)) is not None]

    def extents(self) -> dict[str, Extent]:
        """Return, for each layer, what its input is expected to hold."""
        found: dict[fx.Node, Extent] = {}
        for node in self.graph.nodes:
            module, operands = self.module(node), [found[x] for x in _operands(node)]
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.affine:
                reach = module.bias.detach().relu() + _DEVIATIONS * module.weight.detach().abs()
                found[node] = Extent(float(reach.quantile(0.9)) or 1.0)
            elif node in self.layers or not operands:
                found[node] = Extent()
            else:
                peak = math.hypot(*(x.peak for x in operands))
                negative = not self._is_relu(node) and any(x.negative for x in operands)
                found[node] = Extent(peak, negative)
        return {name: found[node.all_input_nodes[0]] for node, name in self.layers.items()}

    def first(self) -> set[str]:
        """Return the layers with no other between them and the input."""
        return self._names(self._reach(self.graph.find_nodes(op="placeholder"), "users"))

    def last(self) -> set[str]:
        """Return the layers with no other between them and an output."""
        return self._names(self._reach(self.graph.find_nodes(op="output"), "all_input_nodes"))

    def projections(self) -> set[str]:
        """Return the 1×1 convolutions that are the only layer on a path from a fork to an add."""
        return self._names(
            node
            for node in self.layers
            if getattr(self.module(node), "kernel_size", None) in ((1,), (1, 1))
            and len(self._follow(node, "all_input_nodes").users) > 1
            and _operation(self._follow(node, "users")) in ("add", "iadd")
        )

    def remove_relus_before(self, names: Collection[str]) -> bool:
        """Cut out each ReLU that reaches a named layer without passing another; say if any did."""
        starts = (node for node, name in self.layers.items() if name in names)
        before = self._reach(starts, "all_input_nodes")
        # An in-place ReLU whose result is dropped still changes what the layer reads.
        before |= {user for node in before for user in node.users if not user.users}
        relus = list(filter(self._is_relu, before))
        for node in relus:
            node.replace_all_uses_with(node.all_input_nodes[0])
            self.graph.erase_node(node)
        return bool(relus)

    def rebuilt(self) -> fx.GraphModule:
        """Return the graph as a network.

        Dropout calls become modules, or they would ignore `eval`.
        """
        for node in self.graph.nodes:
            if node.op == "call_function" and (kind := _DROPOUTS.get(_operation(node))):
                call = normalize_function(
                    node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True
                )
                assert call
                name = f"{node.name}_module"
                self.network.add_module(name, kind(call.kwargs["p"]))
                node.op, node.target = "call_module", name
                node.args, node.kwargs = (call.kwargs["input"],), {}
        return fx.GraphModule(self.network, self.graph, type(self.network).__name__)

    def _is_relu(self, node: fx.Node) -> bool:
        called = _operation(node) in ("relu", "relu6")
        return called or isinstance(self.module(node), nn.ReLU | nn.ReLU6)

    def _names(self, nodes: Iterable[fx.Node]) -> set[str]:
        return {self.layers[node] for node in nodes if node in self.layers}

    def _reach(
        self, starts: Iterable[fx.Node], edges: Literal["users", "all_input_nodes"]
    ) -> set[fx.Node]:
        """Return the nodes met by following `edges`, up to and including the nearest layers."""
        met: set[fx.Node] = set()
        waiting = list(starts)
        while waiting:
            for node in getattr(waiting.pop(), edges):
                # Reading a tensor's shape, as `x.view(x.size(0), -1)` does, passes no values on.
                if node not in met and _operation(node) not in ("size", "getattr"):
                    met.add(node)
                    waiting += [node] * (node not in self.layers)
        return met

    def _follow(self, node: fx.Node, edges: Literal["users", "all_input_nodes"]) -> fx.Node:
        """Return the next layer, fork or join along `edges`."""
        while neighbours := list(getattr(node, edges)):
            node = neighbours[0]
            if node in self.layers or len(node.users) != 1 or len(node.all_input_nodes) != 1:
                break
        return node


def _operands(node: fx.Node) -> list[fx.Node]:
    """Return the nodes whose values a node reads. Reading a tensor's shape passes none on."""
    return [x for x in node.all_input_nodes if _operation(x) not in ("size", "getattr")]


def _has_weights(module: nn.Module | None) -> bool:
    if module is None or isinstance(module, nn.LayerNorm | nn.RMSNorm | InputQuantizer):
        return False
    return any(parameter.dim() > 1 for parameter in module.parameters())


def _operation(node: fx.Node) -> str:
    """Return the name of the function or method that a node calls, in place or not."""
    if node.op == "call_function":
        return getattr(node.target, "__name__", "").rstrip("_")
    return str(node.target).rstrip("_") if node.op == "call_method" else ""
