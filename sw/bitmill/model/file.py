"""Reading a ``.bml`` file: safetensors, with its graph and version as JSON metadata."""

import json
from pathlib import Path

import pydantic
import safetensors

from bitmill.errors import BitmillError
from bitmill.model.graph import FORMAT_VERSION, Model
from bitmill.support.arguments import checked
from bitmill.support.record import first_problem

PRETRAINED = Path(__file__).parent.parent / "pretrained"

# AttributeError is how safetensors reports a type that NumPy lacks.
_UNREADABLE = (
    safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError, RecursionError,
)  # fmt: skip


@checked
def load(path: str | Path) -> Model:
    """Read and check a ``.bml`` file, or one of the package's own as ``pretrained:NAME``."""
    try:
        with safetensors.safe_open(_locate(path), "numpy") as file:
            header = json.loads(file.metadata()["bitmill"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        version, digest, graph = header["version"], header["sha256"], header["graph"]
        json.dumps(header, ensure_ascii=False).encode()  # JSON can spell text that is not Unicode
    except _UNREADABLE as error:
        raise BitmillError(
            f"'{path}' is not a whole .bml model. Make one with `bitmill train`, "
            "`bitmill import` or `bitmill.convert`."
        ) from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise BitmillError(
            f"'{path}' has format version {version}, and this bitmill reads versions up to "
            f"{FORMAT_VERSION}. Upgrade bitmill."
        )
    for tensor in tensors.values():
        tensor.flags.writeable = False  # lets the model keep it without a copy
    try:
        model = Model.model_validate(graph, context=tensors)
    except pydantic.ValidationError as error:
        raise BitmillError(f"'{path}' is damaged: {first_problem(error)}.") from error
    if model.digest != digest:
        raise BitmillError(f"'{path}' is damaged: its contents do not match its checksum.")
    return model


def _locate(path: str | Path) -> Path:
    scheme, _, name = str(path).partition(":")
    if scheme == "pretrained":
        models = {file.stem: file for file in sorted(PRETRAINED.glob("*.bml"))}
        if name not in models:
            raise BitmillError(f"no pretrained model is named '{name}'. Try: {', '.join(models)}.")
        return models[name]
    if not Path(path).is_file():
        inside = Path(path, "model.bml")
        hint = f" Did you mean '{inside}'?" if inside.is_file() else ""
        raise BitmillError(f"there is no model file '{path}'.{hint}")
    return Path(path)
