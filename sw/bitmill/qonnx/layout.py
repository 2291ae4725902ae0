"""The nodes that only move elements."""

from typing import Any

from onnx import NodeProto

from bitmill.fold import View
from bitmill.qonnx.context import Context, Handlers
from bitmill.qonnx.file import attributes
from bitmill.record import require

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "DebugMarker")


def _reshape(context: Context, node: NodeProto, x: View, *_: Any) -> View:
    shape = context.tensors[node.output[0]].shape
    require(
        shape[:1] == (context.file.batch,),
        f"its result has shape {shape}. Keep the batch axis first, as in x.view(x.size(0), -1)",
    )
    return x if shape[1:] == x.index.shape else x.arranged(x.index.reshape(shape[1:]))


def _transpose(context: Context, node: NodeProto, x: View) -> View:
    first, *order = attributes(node).get("perm", [-1])
    require(first == 0, "it moves the batch axis. Keep that first")
    return x.arranged(x.index.transpose([axis - 1 for axis in order]))


HANDLERS: Handlers = {**dict.fromkeys(_RESHAPES, _reshape), "Transpose": _transpose}
