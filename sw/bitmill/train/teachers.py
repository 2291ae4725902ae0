"""What a student is distilled from: a run's network, an integer model, or a state dict's owner."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from bitmill import cpu, zoo
from bitmill.errors import BitmillError
from bitmill.model import Model, load
from bitmill.nn import Method
from bitmill.nn.rounded import remove_rounding
from bitmill.train import state_dicts
from bitmill.train.choices import Plan
from bitmill.train.restoring import load_network
from bitmill.train.runs import finished
from bitmill.train.state_dicts import Weights

Teacher = nn.Module | Model | str | Path
"""A network, an integer model, or the path of a run, a model or a state dict."""


class Ensemble(nn.ModuleList):
    """Several teachers, whose outputs are averaged."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([teacher(x).float() for teacher in self]).mean(0)


class IntegerTeacher(nn.Module):
    """An integer model on the CPU engine, which takes a small part of a training step's time."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.engine = cpu.Engine(model, torch.get_num_threads())
        # A resumed run knows its teacher by the state dict.
        self.register_buffer("digest", torch.tensor(list(bytes.fromhex(model.digest))))

    def forward(self, x: Tensor) -> Tensor:
        return torch.tensor(self.engine(x), device=x.device)


def listed(given: Teacher | Sequence[Teacher] | None) -> list[Teacher]:
    return [given] if isinstance(given, Teacher) else list(given or ())


def of_model(source: Model | str | Path, plan: Plan) -> nn.Module:
    """Return an integer model as a teacher.

    It must take the student's input and name its classes.
    """
    model = source if isinstance(source, Model) else load(source)
    name = "the teacher" if source is model else f"the teacher '{source}'"
    if len(model.outputs) > 1:
        raise BitmillError(f"{name} has {len(model.outputs)} outputs, and a teacher needs one.")
    pairs: dict[str, tuple[object, object]] = {
        "shape": (model.input.source_shape, plan.shape),
        "preprocessing": (model.preprocessing or plan.preprocessing, plan.preprocessing),
    }
    if model.classes and not plan.data.numbered:
        pairs["classes"] = model.classes, plan.data.classes
    for key, (theirs, ours) in pairs.items():
        if theirs != ours:
            raise BitmillError(
                f"{name} was trained with {key} {theirs}, and this run has {ours}. Choose a "
                "teacher that was trained on the same data."
            )
    teacher = IntegerTeacher(model)
    plan.place(teacher, torch.zeros(2, *plan.shape), "teacher")
    return teacher


def of_run(run: str | Path, plan: Plan, own: nn.Module | None) -> nn.Module:
    """Return the network of a run on the same kind of data.

    `own` is the student, if it is the user's.
    """
    theirs, ours = finished(run)["settings"], plan.settings()
    for key in ("shape", "classes", "preprocessing"):
        if theirs[key] != ours[key]:
            raise BitmillError(
                f"the teacher '{run}' was trained with {key} {theirs[key]}, and this run "
                f"has {ours[key]}. Train the teacher on the same data."
            )
    return load_network(run, None if theirs["architecture"] else copy.deepcopy(own))


def of_state_dict(
    path: str | Path, plan: Plan, own: nn.Module | None, skill: Callable[[nn.Module], float]
) -> tuple[nn.Module, float]:
    """Return the network of most `skill` among those that the weights fit, and its skill.

    Several may fit, because a state dict does not record its quantizers.
    """
    weights = state_dicts.read(path)
    found = []
    for build in _builders(weights, plan, own):
        with torch.device("meta"):
            shapes = _shapes(build().state_dict())
        if shapes == _shapes(weights):
            network = build()
            if not any(".rounding." in name for name in weights):
                remove_rounding(network)
            network.load_state_dict(weights, strict=False)
            found.append((network, skill(network.eval())))
    if not found:
        raise BitmillError(
            f"the weights in '{path}' fit neither this network, nor an architecture of bitmill's, "
            f"nor a torchvision ResNet, with {plan.outputs} outputs. From Python, build their "
            "network and give it to fit as the teacher."
        )
    return max(found, key=lambda pair: pair[1])


def _shapes(weights: Weights) -> dict[str, torch.Size]:
    optional = (".rounding.", ".num_batches_tracked")
    return {name: x.shape for name, x in weights.items() if not any(o in name for o in optional)}


def _builders(
    weights: Weights, plan: Plan, own: nn.Module | None
) -> Iterator[Callable[[], nn.Module]]:
    if own is not None:
        yield lambda: copy.deepcopy(own)
    if "layer4.0.conv1.weight" in weights and "conv1.weight" in weights:
        yield lambda: _torchvision_resnet(weights, plan.outputs)
    methods = {Method(name="float", width=plan.method.width if plan.method else 1), plan.method}
    for name in zoo.ARCHITECTURES:
        for method in sorted(filter(None, methods | {Method(name="float")}), key=repr):
            yield partial(zoo.build, name, method, plan.outputs, plan.shape)


def _torchvision_resnet(weights: Weights, outputs: int) -> nn.Module:
    from torchvision.models import resnet  # It takes a second.

    block = resnet.Bottleneck if "layer1.0.conv3.weight" in weights else resnet.BasicBlock
    depths = [
        sum(
            name.startswith(f"layer{stage}.") and name.endswith(".conv1.weight") for name in weights
        )
        for stage in range(1, 5)
    ]
    return resnet.ResNet(block, depths, outputs)
