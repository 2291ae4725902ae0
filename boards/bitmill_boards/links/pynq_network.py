"""The part of a PYNQ board's driver that a notebook calls, and the models that it runs."""

import base64
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from bitmill_boards.links.pynq_driver import Accelerator, DriverError

MODELS: list[str] = []
"""Each in JSON. `bitmill generate` and `bitmill compile` fill them in."""

_STREAM_CYCLES_A_BYTE = 4
_BYTES_AT_ONCE = 1 << 23


class Network:
    """One of this file's models, on the accelerator. It gives what `bitmill.golden` would.

    `model` counts the models in the order of ``--for``. The overlay is looked for beside this
    file. Networks that are to be open together must share an `accelerator`.
    """

    def __init__(self, model: int = 0, accelerator: Accelerator | None = None) -> None:
        if not 0 <= model < len(MODELS):
            raise DriverError(
                f"this driver holds {len(MODELS)} model(s), and no number {model}. Write one that "
                "holds yours with `bitmill compile MODEL --design DESIGN -o FOLDER`."
            )
        self._model = json.loads(MODELS[model])
        self.classes: list[str] | None = self._model["classes"]
        self.accelerator = accelerator or Accelerator(Path(__file__).with_name("bitmill.bit"))

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *_: object) -> None:
        self.accelerator.close()

    def __call__(self, x: Any) -> Any:
        """Return the outputs for uint8 images, as ``[sample, y, x, channel]``, or for one image.

        A model that does not say how pixels become its input takes floats, as `from_floats` does.
        """
        pixels, x = self._model["pixels"], np.asarray(x)
        if pixels is None:
            return self.from_floats(x)
        if x.dtype != np.uint8:
            raise DriverError(
                f"the model takes uint8 pixels, not {x.dtype}. If these are scaled as they were "
                "in training, give them to from_floats."
            )
        shape = tuple(pixels["shape"])
        images = _batch(x, [shape, shape[:2]] if shape[2] == 1 else [shape])
        floats = np.array(pixels["values"], np.float32)[images, np.arange(shape[2])]
        floats = np.moveaxis(floats, 3, 1) if pixels["channels_first"] else floats
        return self.from_floats(floats.reshape(-1, *self._model["input"]["source_shape"]))

    def from_floats(self, x: Any) -> Any:
        """Return the outputs for a batch of the source network's own input; a tuple if it has
        several.
        """
        model, x = self._model, np.asarray(x)
        if x.dtype.kind != "f" or not np.isfinite(x.astype(np.float32)).all():
            raise DriverError(f"the model takes finite floats, and this input is {x.dtype}.")
        x = _batch(x.astype(np.float32), [tuple(model["input"]["source_shape"])])
        most = _BYTES_AT_ONCE // max(model["input"]["bytes"], model["output_bytes"])
        step = model["batch"] * min(max(most // model["batch"], 1), model["most_batches"])
        starts = range(0, len(x), step)
        replies = np.concatenate([self._run(self._pack(x[k : k + step])) for k in starts])
        results = tuple(_unpack(replies, edge)[: len(x)] for edge in model["outputs"])
        return results[0] if len(results) == 1 else results

    def _pack(self, x: Any) -> Any:
        """Return a row of bytes for each sample of some whole batches: its codes, in
        raster order.
        """
        edge, batch = self._model["input"], self._model["batch"]
        x = (np.moveaxis(x, -1, 1) if edge["channels_last"] else x).reshape(-1, *edge["shape"])
        codes = np.zeros((len(x) + -len(x) % batch, *x.shape[2:], x.shape[1]), np.uint8)
        if edge["levels"] is None:
            with np.errstate(over="ignore"):
                scaled = np.moveaxis(x, 1, 3) * np.array(edge["multiplier"], np.float32)
            codes[: len(x)] = np.rint(scaled).clip(edge["low"], edge["high"]) - edge["low"]
        else:
            for channel, levels in enumerate(np.array(edge["levels"], np.float32)):
                codes[: len(x), ..., channel] = np.searchsorted(levels, x[:, channel], "right")
        rows = codes.reshape(len(codes), -1)
        if edge["bits"] < 8:
            digits = np.unpackbits(rows[..., None], axis=2, count=edge["bits"], bitorder="little")
            rows = np.packbits(digits.reshape(len(rows), -1), axis=1, bitorder="little")
        return np.pad(rows, ((0, 0), (0, edge["bytes"] - rows.shape[1])))

    def _run(self, rows: Any) -> Any:
        """Load the model unless the core holds it, and give a row of output for each sample."""
        core, model = self.accelerator, self._model
        if core.read(core.registers["MODEL"]) != model["tag"]:
            core.write(core.registers["MODEL"], 0)
            for text in model["streams"]:
                stream = zlib.decompress(base64.b64decode(text))
                self._exchange("obey", stream, 0, _STREAM_CYCLES_A_BYTE * len(stream))
            core.write(core.registers["MODEL"], model["tag"])
        batches = len(rows) // model["batch"]
        for name, value in (model["registers"] | {"BATCHES": batches}).items():
            core.write(core.registers[name], value)
        size, cycles = len(rows) * model["output_bytes"], batches * model["cycles"]
        reply = self._exchange("run", rows.tobytes(), size, cycles)
        return np.frombuffer(reply, np.uint8).reshape(len(rows), -1)

    def _exchange(self, command: str, data: bytes, reply_size: int, cycles: int) -> bytes:
        core = self.accelerator
        try:
            reply = core.exchange(core.commands[command], data, reply_size, cycles)
            if len(reply) == reply_size and not core.status("bus_error"):
                return reply
            problem = "was stopped by an error in its memory"
        except TimeoutError:
            problem = "timed out"
        core.write(core.registers["MODEL"], 0)
        raise DriverError(f"the accelerator {problem}. The next call loads the model again.")


def _batch(x: Any, shapes: list[tuple[int, ...]]) -> Any:
    if not x.size or not {x.shape, x.shape[1:]} & set(shapes):
        raise DriverError(f"a sample has shape {shapes[0]}, and this input has {x.shape}.")
    return x.reshape(-1, *shapes[0])


def _unpack(replies: Any, edge: dict[str, Any]) -> Any:
    """Return one output, as the source network gives it. Each step rounds to float32."""
    channels, height, width = edge["shape"]
    octets = replies[:, edge["start"] :][:, : channels * height * width * edge["bits"] // 8]
    values = np.ascontiguousarray(octets).view(f"<i{edge['bits'] // 8}")
    scale, bias = (np.array(edge[key], np.float32) for key in ("scale", "bias"))
    y = values.reshape(-1, height, width, channels).astype(np.float32) * scale + bias
    y = (y if edge["channels_last"] else np.moveaxis(y, 3, 1)).reshape(-1, *edge["source_shape"])
    if edge["activation"] == "relu":
        y = np.maximum(y, 0)
    elif edge["activation"] == "sigmoid":
        y = np.exp(-np.logaddexp(0, -y))
    elif edge["activation"] != "none":
        axis = -1 if edge["axis"] is None else 1 + edge["axis"]
        y = y - np.logaddexp.reduce(y, axis=axis, keepdims=True)
        y = np.exp(y) if edge["activation"] == "softmax" else y
    if rounding := edge["rounding"]:
        step = np.float32(rounding["step"])
        y = np.rint(y / step).clip(rounding["low"], rounding["high"]) * step
    return y
