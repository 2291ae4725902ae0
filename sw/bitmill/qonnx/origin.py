"""The integer model that an exported file carries, so that importing it loses nothing.

QONNX has no fixed-point affine, no class names and no pixel mapping. An export therefore keeps the
model in the file's metadata, beside a fingerprint of the graph that was written for it.
"""

import base64
import binascii
import hashlib
import tempfile
from pathlib import Path

from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.model.file import load
from bitmill.qonnx.file import File

_MODEL, _GRAPH = "bitmill.model", "bitmill.graph"


def metadata(model: Model, file: File) -> dict[str, str]:
    """Return the entries that tie a model to the file that it was exported as."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(stored := Path(folder, "model.bml"))
        return {_MODEL: base64.b64encode(stored.read_bytes()).decode(), _GRAPH: _fingerprint(file)}


def model_of(file: File) -> Model | None:
    """Return the model that a file was exported from, if the graph has not been changed since."""
    if _MODEL not in file.metadata or file.metadata.get(_GRAPH) != _fingerprint(file):
        return None
    with tempfile.TemporaryDirectory() as folder:
        try:
            (stored := Path(folder, "model.bml")).write_bytes(
                base64.b64decode(file.metadata[_MODEL])
            )
            return load(stored)
        except (binascii.Error, BitmillError) as error:
            cause = str(error).replace(f"'{stored}'", "it")
            raise BitmillError(f"the model inside '{file.path}' cannot be read: {cause}") from error


def _fingerprint(file: File) -> str:
    """Return a hash of what the outputs compute. It ignores names and order, which tools tidy."""

    def digest(*parts: object) -> str:
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    hashes = {"": "", file.input: digest(file.shape, file.input_type)}
    for name, x in file.constants.items():
        hashes[name] = digest(x.dtype.name, x.shape, hashlib.sha256(x.tobytes()).hexdigest())
    for node in file.nodes:
        options = sorted(attribute.SerializeToString() for attribute in node.attribute)
        operands = [hashes[name] for name in node.input]
        for number, name in enumerate(filter(None, node.output)):
            hashes[name] = digest(node.domain, node.op_type, options, operands, number)
    return digest(*(hashes[name] for name in file.outputs))
