"""`bitmill train`."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from bitmill.errors import BitmillError
from bitmill_cli.common import JsonOption, print_json

_ARCHITECTURES = (
    "mlp, lenet5, simplenet, cnv, vgg7, alexnet, resnet18, resnet20, resnet34, mobilenet or dscnn; "
    "a detector: ssd300 or faster-rcnn; or your own network, as FILE.py:NAME."
)
_START = "A run, or a state dict in a .safetensors or .pt file, to start from."
_TEACHER = "A run, a state dict or a model to distil from. Repeat it to average several."
_BACKBONE = "A detector's ResNet (resnet34), or a finished run of one to start from."
_METHODS = "tbn (the default), bireal, dorefa, lsq, or a baseline: float, bnn, xnor, bwn, twn."
_DATA = "A data set's name, an .npz, a folder with a sub-folder per class, or a VOC folder."


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def train(
    architecture: Annotated[str, typer.Argument(metavar="ARCH", help=_ARCHITECTURES)],
    data: Annotated[str, _option("DATA", _DATA, "--data")],
    output: Annotated[Path, _option("RUN", "The folder for the results.", "--output", "-o")],
    method: Annotated[str | None, _option("NAME", _METHODS)] = None,
    epochs: Annotated[int | None, _option("N", "Passes over the training data.")] = None,
    lr: Annotated[float | None, _option("RATE", "The learning rate; 0.005 by default.")] = None,
    width: Annotated[float | None, _option("X", "Multiplies the number of filters.")] = None,
    seed: Annotated[int, _option("N", "Fixes the weights, order and augmentation.")] = 0,
    bits: Annotated[str | None, _option("W,A[,G]", "For dorefa (1,2) and lsq (4,4).")] = None,
    delta: Annotated[str | None, _option("frozen|sample", "TBN's Δ in inference.")] = None,
    size: Annotated[str | None, _option("HxW", "Stretch the images to this size.")] = None,
    grey: Annotated[bool, typer.Option("--grey", help="Give the images one channel.")] = False,
    recipe: Annotated[str | None, _option("FILE|NAME", "A TOML file, or a preset.")] = None,
    teacher: Annotated[list[str] | None, _option("WEIGHTS", _TEACHER)] = None,
    start: Annotated[Path | None, _option("WEIGHTS", _START)] = None,
    backbone: Annotated[str | None, _option("NAME|RUN", _BACKBONE)] = None,
    board: Annotated[str | None, _option("BOARD", "Refuse what cannot fit on it.")] = None,
    device: Annotated[str, _option("NAME", "cpu, cuda or cuda:N; a GPU if one works.")] = "auto",
    resume: Annotated[bool, typer.Option("--resume", help="Continue an interrupted run.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier run.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Train a network into RUN/model.bml.

    JSON: model, accuracy, top5, torch_accuracy, agreement, saturation, plain_layers, samples,
    epochs, notes. In place of the four scores, a regression has rmse, mae and torch_rmse, and a
    detector map, torch_map and average_precision.
    """
    settings = {
        "name": method,
        "bits": _numbers(bits, r"\d+,\d+(,\d+)?", "--bits", "1,2 or 1,2,6"),
        "delta": delta,
        "width": width,
    }
    extents = _numbers(size, r"[1-9]\d*[xX×][1-9]\d*", "--size", "32x48")
    check = None
    if board == "generic":
        raise BitmillError("`generic` is sized to fit any network. Leave --board out.")
    if board is not None:
        from bitmill_boards import plan

        check = plan.fit_check(board)
    from bitmill.train import fit

    result = fit(
        architecture,
        data,
        output,
        method={key: value for key, value in settings.items() if value is not None},
        recipe=recipe,
        epochs=epochs,
        learning_rate=lr,
        seed=seed,
        size=(extents[0], extents[1]) if extents else None,
        grey=grey,
        teacher=teacher,
        start=start,
        backbone=backbone,
        device=device,
        resume=resume,
        force=force,
        before_training=check,
    )
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print_json(result.summary())
    else:
        print(result)


def _numbers(text: str | None, pattern: str, option: str, example: str) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(pattern, text.replace(" ", "")):
        raise BitmillError(f"{option} is written like {example}, not '{text}'.")
    return tuple(map(int, re.findall(r"\d+", text)))
