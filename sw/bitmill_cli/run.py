"""`bitmill run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitmill_cli.common import ForceOption, JsonOption, ModelArgument, print_json, print_table
from bitmill_cli.engines import (
    BackEnd,
    DesignOption,
    OnOption,
    PortOption,
    ThreadsOption,
    measured_rate,
    open_engine,
    print_rate,
)
from bitmill_cli.progress import progress_bar

if TYPE_CHECKING:
    from bitmill.prediction import Request, Results

_ROWS_SHOWN = 1000


def run(
    model_path: ModelArgument,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT", help="Image files, folders of them, or .npy batches."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.npy", help="Save the float32 outputs."),
    ] = None,
    draw: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Draw a detector's boxes: a .png, a .jpg or a folder."),
    ] = None,
    min_score: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="P", help="Keep the boxes above this. Default: 0.5."),
    ] = None,
    on: OnOption = BackEnd.CPU,
    design: DesignOption = None,
    port: PortOption = None,
    threads: ThreadsOption = 1,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run a model on images or arrays.

    JSON: predictions, shapes, output. A prediction has input, class, label and score. A detector
    adds box to each, and with --draw lists its pictures. A regression has values instead. A board
    adds frames_per_second and simulated.
    """
    from bitmill import load, prediction

    model = load(model_path)
    request = prediction.Request(model, inputs, output, draw, min_score, force)
    with (
        progress_bar("Running") as progress,
        open_engine(model, on, design, port, threads) as engine,
    ):
        results = request.run(engine, progress)
    rate = measured_rate(engine)
    if as_json:
        print_json(_report(request, results) | rate)
        return
    rows = _print_values(request, results) if model.regression else _print_predictions(results)
    if rows > _ROWS_SHOWN:
        print(f"… and {rows - _ROWS_SHOWN:,} more, which --json lists.")
    if model.detector and not rows:
        print(f"No box scores above {request.min_score:g}. --min-score sets that limit.")
    if draw:
        print(f"Drew the boxes in {draw}.")
    print_rate(rate)
    shapes = " and ".join(map(str, request.shapes))
    if output:
        print(f"Wrote outputs of shape {shapes} to {output}.")
    elif not (rows or model.detector):
        print(f"The outputs have shape {shapes}, and are not class scores. Save them with -o.")


def _report(request: "Request", results: "Results") -> dict[str, Any]:
    rows = [
        {"input": p.input, "class": p.index, "label": p.label, "score": p.score}
        | ({"box": p.box} if p.box else {})
        for p in results.predictions
    ]
    report = {"predictions": rows, "shapes": request.shapes, "output": request.output}
    if request.pictures:
        report["pictures"] = list(request.pictures.paths.values())
    if request.inputs.model.regression:
        report["values"] = results.values.tolist()
    return report


def _print_values(request: "Request", results: "Results") -> int:
    """Print the first rows, and give how many there are."""
    headings = [f">target {number}" for number in range(results.values.shape[1])]
    pairs = zip(request.inputs.names[:_ROWS_SHOWN], results.values, strict=False)
    print_table(("input", *headings), ((name, *(f"{x:.6g}" for x in row)) for name, row in pairs))
    return len(results.values)


def _print_predictions(results: "Results") -> int:
    """Print the first rows, and give how many there are."""
    if shown := results.predictions[:_ROWS_SHOWN]:
        sides = (">left", ">top", ">right", ">bottom") if shown[0].box else ()
        rows = (
            (p.input, p.index, p.label, f"{p.score:.4g}", *map(round, p.box or ())) for p in shown
        )
        print_table(("input", ">class", "label", ">score", *sides), rows)
    return len(results.predictions)
