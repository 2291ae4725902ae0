"""What the tests of the core in a SoC share."""

import subprocess

import numpy as np

from bitmill_sim import verilator


def lint(*paths):
    """What Verilator complains of, with its default settings."""
    command = ["verilator", "--lint-only", *paths]
    done = subprocess.run(command, env=verilator.environment(), capture_output=True, text=True)
    return done.stderr if done.returncode or "%" in done.stderr else ""


def output_stream(model, program, layers):
    """What docs/soc.md says that the core sends, made without the driver."""
    parts, word = [], program.design.bus_bits // 8
    for name in dict.fromkeys(output.layer for output in model.outputs):
        kind = model.types[name]
        values = np.moveaxis(layers[name], 1, 3).reshape(len(layers[name]), -1)
        short = kind.low >= -(1 << 15) and kind.high < 1 << 15
        data = values.astype("<i2" if short else "<i4", order="C").view(np.uint8)
        parts.append(np.pad(data, ((0, -len(data) % program.batch), (0, -data.shape[1] % word))))
    return np.hstack(parts).tobytes()
