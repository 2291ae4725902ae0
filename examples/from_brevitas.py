"""Train a 2-bit network in Brevitas, export it to QONNX, and bring it into bitmill.

    pip install brevitas onnxoptimizer
    python examples/from_brevitas.py [FOLDER]

It writes digits.onnx and digits.bml into FOLDER, or into a new temporary folder.
"""

import sys
import tempfile
from pathlib import Path

import brevitas.nn as qnn
import torch
from brevitas.export import export_qonnx
from torch import nn

import bitmill
from bitmill.support import files

folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="bitmill-"))
folder.mkdir(parents=True, exist_ok=True)
onnx_path, model_path = folder / "digits.onnx", folder / "digits.bml"
files.refuse_overwrite(onnx_path, model_path, force=False)

digits = bitmill.data.load("digits")
preprocessing = bitmill.Preprocessing(pixel_scale=1 / 255)


def floats(split):
    return torch.from_numpy(preprocessing(split.read())).permute(0, 3, 1, 2)


# Every convolution and dense layer has quantized weights, and reads a quantized tensor.
torch.manual_seed(0)
net = nn.Sequential(
    qnn.QuantIdentity(bit_width=8),
    qnn.QuantConv2d(1, 16, 3, padding=1, bias=False, weight_bit_width=4),
    nn.BatchNorm2d(16),
    qnn.QuantReLU(bit_width=2),
    qnn.QuantConv2d(16, 32, 3, padding=1, bias=False, weight_bit_width=2),
    nn.BatchNorm2d(32),
    qnn.QuantReLU(bit_width=2),
    nn.MaxPool2d(2),
    nn.Flatten(),
    qnn.QuantLinear(32 * 4 * 4, 10, bias=True, weight_bit_width=4),
)

x, labels = floats(digits.train), torch.tensor(digits.train.labels)
optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
for _ in range(8):
    for batch in torch.randperm(len(x)).split(64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[batch]), labels[batch]).backward()
        optimizer.step()
export_qonnx(net.eval(), x[:1], str(onnx_path))

# The same as: bitmill import digits.onnx -o digits.bml --pixel-scale 1/255
model, report = bitmill.qonnx.load_with_report(onnx_path, preprocessing=preprocessing)
model.save(model_path)
print(f"{report.differing} of {report.codes} codes differ from the file's.")

ours = bitmill.golden.Engine(model)(digits.test.read()).argmax(axis=1)
theirs = net(floats(digits.test)).argmax(dim=1).numpy()
print(f"Accuracy in Brevitas: {(theirs == digits.test.labels).mean():.1%}")
print(f"Accuracy of the integer model: {(ours == digits.test.labels).mean():.1%}")
print(f"Next: bitmill simulate {model_path}")
