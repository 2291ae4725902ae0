"""`bitmill import`."""

import re
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitmill.errors import BitmillError
from bitmill_cli.common import ForceOption, JsonOption, print_json

if TYPE_CHECKING:
    from bitmill import Preprocessing
    from bitmill.qonnx import Report

_NAMES_SHOWN = 6
_PER_CHANNEL = "One number, or one a channel with commas between."


def import_(
    network: Annotated[Path, typer.Argument(metavar="NET.onnx", help="An ONNX or QONNX file.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="MODEL", help="The .bml file to write.")
    ],
    pixel_scale: Annotated[
        str | None,
        typer.Option(
            metavar="S",
            help="The file's input is (pixel * S - mean) / std. Give 1/255 for inputs from 0 to 1. "
            "Without it, the model takes floats but not images.",
        ),
    ] = None,
    mean: Annotated[list[str] | None, typer.Option(metavar="M", help=_PER_CHANNEL)] = None,
    std: Annotated[list[str] | None, typer.Option(metavar="D", help=_PER_CHANNEL)] = None,
    calibration: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT",
            help="Round what cannot be exact and fast, on these real inputs: images, a "
            "folder, an .npy or a data set. Without it, the model is exact or the file is refused.",
        ),
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="HxW", help="For a file whose input has free axes.")
    ] = None,
    force: ForceOption = False,
    json: JsonOption = False,
) -> None:
    """Turn an ONNX file into an integer model. It is checked against that file.

    JSON: model, layers, exact, samples, codes, differing, differing_share, notes,
    rounded_weights, rounded_tensors, agreement, error, saturation.
    """
    from bitmill.support import files

    files.refuse_overwrite(output, force=force)
    preprocessing = _preprocessing(pixel_scale, mean, std)
    if size and not re.fullmatch(r"\d+([xX×]\d+)*", size):
        raise BitmillError(f"--size takes whole numbers such as 224x224, not '{size}'.")
    extents = [int(number) for number in re.findall(r"\d+", size or "")]

    from bitmill import qonnx

    model, report = qonnx.load_with_report(
        network, preprocessing=preprocessing, calibration=calibration, size=extents
    )
    model.save(output)
    if json:
        found = {"exact": report.exact, "differing_share": report.differing_share, **vars(report)}
        print_json({"model": output, "layers": len(model.layers), **found})
        return
    print(f"Wrote {output}: {len(model.layers)} layers.")
    if report.error is not None:
        _print_rounding(report)
    elif report.exact:
        print(f"All {report.codes:,} codes of {report.samples} samples equal the file's.")
    else:
        print(
            f"{report.differing:,} of {report.codes:,} codes ({report.differing_share:.4%}) differ "
            "from the file's by one, each where float32 rounding decides between the two."
        )
    for note in report.notes:
        print(note)
    if model.preprocessing is None:
        print("It takes floats. To give it images, import with --pixel-scale, --mean and --std.")


def _print_rounding(report: "Report") -> None:
    rounded = {"Weights rounded to 8 bits": list(report.rounded_weights)}
    for name, bits in report.rounded_tensors.items():
        rounded.setdefault(f"Tensors rounded to {bits} bits", []).append(name)
    for what, names in rounded.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        if names:
            print(f"{what}: {', '.join(names[:_NAMES_SHOWN])}{more}.")
    print(
        f"Each layer is within its rounding of the file. On {report.samples} held-out samples the "
        f"model agrees with it on {report.agreement:.1%}, and its outputs differ by "
        f"{report.error:.2%} (RMS)."
    )
    if any(report.saturation.values()):
        name, share = max(report.saturation.items(), key=lambda item: item[1])
        print(f"Most saturated: '{name}', with {share:.3%} of its values at a limit.")


def _preprocessing(
    pixel_scale: str | None, mean: list[str] | None, std: list[str] | None
) -> "Preprocessing | None":
    from bitmill import Preprocessing

    if pixel_scale is None:
        if mean or std:
            raise BitmillError(
                "--mean and --std need --pixel-scale too: 1/255 if they are for pixels from 0 to "
                "1, or 1 if they are for pixels from 0 to 255."
            )
        return None
    scale, deviations = _numbers("--pixel-scale", [pixel_scale]), _numbers("--std", std or ["1"])
    if len(scale) != 1 or min(*scale, *deviations) <= 0:
        raise BitmillError("--pixel-scale takes one positive number, and --std positive numbers.")
    if scale[0] > 16:
        raise BitmillError(
            f"--pixel-scale multiplies each pixel. To divide, give 1/{scale[0]:g} instead."
        )
    return Preprocessing(
        pixel_scale=scale[0], mean=_numbers("--mean", mean or ["0"]), std=deviations
    )


def _numbers(option: str, texts: list[str]) -> tuple[float, ...]:
    given = ",".join(texts)
    try:
        ratios = (part.partition("/") for part in given.replace(",", " ").split())
        numbers = tuple(float(Fraction(top) / Fraction(bottom or 1)) for top, _, bottom in ratios)
    except (ValueError, ArithmeticError):
        numbers = ()
    if not numbers:
        raise BitmillError(f"{option} takes numbers such as 0.5 or 1/255, not '{given}'.")
    return numbers
