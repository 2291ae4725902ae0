"""Weights with which a 2-bit `resnet20` starts where `pretrained:resnet20-dorefa` ended.

    python bench/recipes/warm_start.py DATA start.safetensors

Only the integer model was kept, so this undoes its folding: the convolutions take its weights, and
each batch norm is fitted to its integers on some training images.
"""

import sys

import safetensors.torch
import torch

import bitmill
from bitmill.nn import QuantLayer

SAMPLES = 512
WEIGHT_SIZE = 0.45
"""Beside the learning rate, this decides how much of the start survives the training."""
STEP = 1 / 3


def by_channel(x):
    return x.transpose(0, 1).flatten(1).double()


def fit_norm(norm, x, wanted, where=None):
    """Make a batch norm turn x into `wanted`, by least squares over the elements in `where`."""
    x, wanted = by_channel(x), by_channel(wanted)
    norm.running_mean.copy_(x.mean(1))
    norm.running_var.copy_(x.var(1))
    x = (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True) + norm.eps).sqrt()
    counted = torch.ones_like(x) if where is None else by_channel(where)
    terms = torch.stack([x * counted, counted], 2)
    line = torch.linalg.lstsq(terms, wanted * counted, driver="gelsd").solution
    norm.weight.copy_(line[:, 0])
    norm.bias.copy_(line[:, 1])


def before_rounding(thresholds, x):
    """The values, in steps, that round to the codes which three even thresholds give for x."""
    levels, base, steps = (
        torch.tensor(a).float() for a in (thresholds.levels, thresholds.base, thresholds.steps)
    )
    spacing = ((levels[:, 2] - levels[:, 0]) / 2).clamp_min(1)
    slope = steps[:, 0] / spacing
    offset = base + steps[:, 0] / 2 - slope * (levels[:, 0] - 0.5)
    return x * slope[:, None, None] + offset[:, None, None]


def copy_weights(layer, conv):
    values = torch.tensor(conv.weights.values()).float()
    if isinstance(layer, QuantLayer):
        # Spread over the range that keeps each one's code, so that some soon take another.
        values *= 0.55 + 0.9 * torch.rand_like(values)
    layer.weight.copy_(values * WEIGHT_SIZE / values.square().mean((1, 2, 3), keepdim=True).sqrt())
    if isinstance(layer, QuantLayer):
        layer.weight_quantizer.set_state(2)
        layer.weight_quantizer.log_step.zero_()
        layer.input_quantizer.set_state(2)
        layer.input_quantizer.log_step.fill_(torch.tensor(STEP).log())


def fit_unit(unit, model, name, source, x, wanted):
    """Fit a norm, convolution and norm, where `source` is the integers that stand for x."""
    layer = model.layer(f"{name}.layer")
    fit_norm(unit.input_norm, x, STEP * before_rounding(model.layer(layer.source).quantize, source))
    copy_weights(unit.layer, layer.gather)
    fit_norm(unit.norm, unit[:-1](x), wanted)


@torch.no_grad()
def unfolded(model, images):
    engine = bitmill.cpu.Engine(model)
    integers = {name: torch.tensor(x).float() for name, x in engine.trace(images).items()}
    network = bitmill.zoo.build("resnet20", "lsq", bits=(2, 2)).eval()

    def spread(stage):
        return integers[f"stage{stage}.2.branch.layer"].std((0, 2, 3), keepdim=True)

    source, x = integers["stem.layer"], torch.tensor(images)
    copy_weights(network.stem.layer, model.layer("stem.layer").gather)
    fit_norm(network.stem.norm, network.stem.layer(x), source / spread(1))
    x = source / spread(1)
    for stage in 1, 2, 3:
        for number, block in enumerate(network.get_submodule(f"stage{stage}")):
            name, shortcut = f"stage{stage}.{number}", source
            if stage > 1 and number == 0:
                unit, pool = f"{name}.shortcut.projection", block.shortcut.pool
                shortcut = integers[f"{unit}.layer"]
                given = 4 * pool(source), pool(x), shortcut / spread(stage)
                fit_unit(block.shortcut.projection, model, unit, *given)
            total = integers[f"{name}.branch.layer"]
            wanted = (total - shortcut) / spread(stage)
            fit_unit(block.branch, model, f"{name}.branch", source, x, wanted)
            source, x = total, total / spread(stage)

    active = integers["activation"]
    fit_norm(network.norm, x, active / active.std(), where=active > 0)
    features = network[-5:-1](x)
    terms = torch.cat([features, torch.ones(len(x), 1)], 1)
    line = torch.linalg.lstsq(terms, torch.tensor(engine(images)), driver="gelsd").solution
    network.scores.weight.copy_(line[:-1].T)
    network.scores.bias.copy_(line[-1])
    return network


def main(data, output):
    torch.manual_seed(0)
    model = bitmill.load("pretrained:resnet20-dorefa")
    pixels = bitmill.data.load(data).train.read(torch.arange(2 * SAMPLES).numpy())
    images, others = model.preprocessing(pixels).transpose(0, 3, 1, 2).reshape(2, -1, 3, 32, 32)
    network = unfolded(model, images)
    with torch.no_grad():
        ours = network(torch.tensor(others)).argmax(1).numpy()
    theirs = bitmill.cpu.Engine(model)(others).argmax(1)
    print(f"It gives the model's class for {(ours == theirs).mean():.1%} of other images.")
    safetensors.torch.save_file(network.state_dict(), output)


if __name__ == "__main__":
    main(*sys.argv[1:])
