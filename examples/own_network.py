"""Train a network of your own, built from bitmill.nn's layers, and run its integer model.

python examples/own_network.py [RUN]
"""

import sys

from torch import Tensor, nn

import bitmill
from bitmill.nn import BinaryWeights, QuantConv2d, TernaryInput


class Net(nn.Module):
    """An ordinary module. The plain first and last layers are deployed at 8 bits."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32))
        quantizers = {"input_quantizer": TernaryInput(), "weight_quantizer": BinaryWeights()}
        self.branch = nn.Sequential(
            QuantConv2d(32, 32, 3, padding=1, bias=False, **quantizers), nn.BatchNorm2d(32)
        )
        self.head = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10))

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        return self.head(x + self.branch(x))


digits = bitmill.data.load("digits")
folder = sys.argv[1] if len(sys.argv) > 1 else None
result = bitmill.train.fit(Net(), digits, folder, epochs=10)
print(result)

engine = bitmill.golden.Engine(result.model)
print("predicted:", engine(digits.test.read(slice(10))).argmax(axis=1))
print("labels:   ", digits.test.labels[:10])
