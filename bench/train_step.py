"""The cost of a quantized training step beside the float one.

    python bench/train_step.py [--threads N] [ARCH ...]

Both use the trainer's own step, at the same precision and in the same memory format. The networks
take turns, and each one's fastest step counts. Exits 1 if a ratio is above 1.4.
"""

import argparse
import time

import torch

from bitmill import zoo
from bitmill.train import Recipe, devices
from bitmill.train.classification import Classification
from bitmill.train.loop import Trainer

METHODS = ("float", "bireal", "tbn", "dorefa")
BATCHES = {"lenet5": 128, "simplenet": 128, "resnet20": 128, "vgg7": 64, "resnet18": 16}
LIMIT = 1.4


def fastest_steps(architecture, worker, precision, rounds):
    """Seconds for one step of each method."""
    recipe = Recipe(epochs=1, batch_size=BATCHES[architecture], precision=precision)
    shape = zoo.ARCHITECTURES[architecture].shape
    images = torch.randn(recipe.batch_size, *shape, device=worker.device)
    labels = torch.randint(10, (recipe.batch_size,), device=worker.device)
    trainers = {}
    for method in METHODS:
        network = zoo.build(architecture, method).to(
            worker.device, memory_format=torch.channels_last
        )
        trainers[method] = Trainer(network, Classification(recipe), recipe, worker, seed=0)
    # One thread's own time is not thrown off by other programs.
    alone = worker.device.type == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if alone else time.perf_counter
    best = dict.fromkeys(METHODS, float("inf"))
    for _ in range(rounds):
        for method, trainer in trainers.items():
            start = clock()
            trainer.step(images, labels, 0.1)["loss"].item()
            best[method] = min(best[method], clock() - start)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("architectures", nargs="*", default=list(BATCHES), metavar="ARCH")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print("| network | batch | float, images/s | " + " | ".join(METHODS[1:]) + " |")
    print("|---" * (len(METHODS) + 2) + "|")
    worst = 0
    with devices.start(options.device) as worker:
        for name in options.architectures:
            seconds = fastest_steps(name, worker, options.precision, options.rounds)
            ratios = [seconds[method] / seconds["float"] for method in METHODS[1:]]
            cells = " | ".join(f"{ratio:.2f}×" for ratio in ratios)
            speed = BATCHES[name] / seconds["float"]
            print(f"| `{name}` | {BATCHES[name]} | {speed:,.0f} | {cells} |")
            worst = max(worst, *ratios)
    raise SystemExit(worst > LIMIT)


if __name__ == "__main__":
    main()
