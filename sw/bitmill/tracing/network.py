"""A private copy of the user's network, and the names of the places in it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bitmill.errors import BitmillError
from bitmill.fold import blame
from bitmill.nn import QuantLayer
from bitmill.support.record import require

_LIBRARIES = ("torch.nn.modules", "bitmill.nn", "brevitas.nn")
_CONTAINERS = ("torch.nn.modules.module", "torch.nn.modules.container")


def private_copy(net: nn.Module) -> nn.Module:
    """Return a float32 copy on the CPU, in eval mode."""
    net = getattr(net, "_orig_mod", net)  # What torch.compile wrapped.
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        net = net.module
    for name, module in net.named_modules():
        with blame("layer", name or type(net).__name__):
            require(
                not (isinstance(module, QuantLayer) and module.relaxed),
                "its quantizers are switched off. Set `relaxed` to False",
            )
            require(
                not getattr(module, "observer_enabled", False),
                "its observer moves its scale at every call, in eval mode too. Call "
                "net.apply(torch.ao.quantization.disable_observer) first",
            )
    with torch.inference_mode(False), torch.no_grad():
        try:
            with _Detaching():
                network = copy.deepcopy(net)
        except (TypeError, RuntimeError) as error:
            raise BitmillError(
                f"network '{type(net).__name__}' cannot be copied: {error}. Delete the attribute "
                "that holds this first."
            ) from error
        return network.to("cpu", torch.float32).eval()


def tensors_of(nested: Any) -> list[Any]:
    """Return the leaves of nested tuples, lists and dicts in order, such as a network's outputs."""
    if hasattr(nested, "bit_width") and hasattr(nested, "value"):  # Brevitas's QuantTensor.
        return [nested.value]
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, tuple | list):
        return [leaf for part in nested for leaf in tensors_of(part)]
    return [] if nested is None else [nested]


def is_layer(module: nn.Module) -> bool:
    """Return whether a module is one step to its user, rather than a network of its own."""
    homes = (kind.__module__ for kind in type(module).__mro__)
    inherits = any(home.startswith(_LIBRARIES) and home not in _CONTAINERS for home in homes)
    return inherits or "weight" in module._parameters


class Scope:
    """Follows which module of a network is running."""

    def __init__(self, network: nn.Module) -> None:
        self._paths = {module: path for path, module in network.named_modules()}
        self._network = network
        self.reset()
        for module in self._paths:
            # Brevitas keeps each quantizer's arithmetic many modules deep.
            inner = type(module).__module__.startswith(("brevitas.core", "brevitas.proxy"))
            if not (inner or isinstance(module, torch.jit.ScriptModule)):
                module.register_forward_pre_hook(self._enter, prepend=True)
                module.register_forward_hook(self._leave)

    def reset(self) -> None:
        self._modules: list[nn.Module] = [self._network]
        self._ops: list[str] = []

    def place(self, kind: str) -> tuple[str, nn.Module]:
        """Return a layer's path, or an op's name under the path of its caller; and that module."""
        module = self._modules[-1]
        path, op = self._paths[module], self._ops[0] if self._ops else kind
        if is_layer(module):
            return path or "0", module
        return f"{path}.{op}".strip(".") or type(module).__name__, module

    @contextmanager
    def within(self, kind: str) -> Iterator[None]:
        """While an op is taken apart, its parts keep its name."""
        self._ops.append(kind)
        yield
        self._ops.pop()

    @contextmanager
    def inside(self, module: nn.Module) -> Iterator[None]:
        self._enter(module)
        yield
        self._leave()

    def _enter(self, module: nn.Module, *_: Any) -> None:
        self._modules.append(module)

    def _leave(self, *_: Any) -> None:
        self._modules.pop()


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` pass tensors that a forward left in attributes, as pruning does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
