"""`bitmill run`."""

from pathlib import Path
from typing import Annotated

import typer

from bitmill.errors import BitmillError
from bitmill_cli.common import ForceOption, JsonOption, ModelArgument, print_json, print_table
from bitmill_cli.engines import (
    BackEnd,
    DesignOption,
    OnOption,
    PortOption,
    ThreadsOption,
    open_engine,
)
from bitmill_cli.progress import progress_bar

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
    adds box to each, and with --draw lists its pictures. A regression has values instead.
    """
    from bitmill import files, load, prediction
    from bitmill.detection import drawing
    from bitmill.inputs import Inputs

    model = load(model_path)
    if not model.detector and (draw or min_score is not None):
        raise BitmillError(f"'{model_path}' is not a detector. Leave --draw and --min-score out.")
    min_score = prediction.MIN_SCORE if min_score is None else min_score
    if output:
        prediction.check_output(output, len(model.outputs))
        files.refuse_overwrite(output, force=force)
    samples = Inputs(model, inputs)
    pictures = drawing.destinations(samples, draw, force) if draw else {}
    with (
        progress_bar("Running") as progress,
        open_engine(model, on, design, port, threads) as engine,
    ):
        results = prediction.predict(
            engine,
            samples,
            progress,
            min_score=min_score,
            keep_outputs=bool(output or model.regression),
        )
    if output:
        results.save(output)
    drawing.save(results.predictions, pictures)

    shapes = [(len(samples), *edge.source_shape) for edge in model.outputs]
    if as_json:
        rows = [
            {"input": p.input, "class": p.index, "label": p.label, "score": p.score}
            | ({"box": p.box} if p.box else {})
            for p in results.predictions
        ]
        drawn = {"pictures": list(pictures.values())} if draw else {}
        values = {"values": results.values.tolist()} if model.regression else {}
        print_json({"predictions": rows, "shapes": shapes, "output": output} | drawn | values)
        return
    if model.regression:
        headings = [f">target {number}" for number in range(results.values.shape[1])]
        pairs = zip(samples.names[:_ROWS_SHOWN], results.values, strict=False)
        print_table(
            ("input", *headings), ((name, *(f"{x:.6g}" for x in row)) for name, row in pairs)
        )
    if shown := results.predictions[:_ROWS_SHOWN]:
        sides = (">left", ">top", ">right", ">bottom") if model.detector else ()
        print_table(
            ("input", ">class", "label", ">score", *sides),
            (
                (p.input, p.index, p.label, f"{p.score:.4g}", *map(round, p.box or ()))
                for p in shown
            ),
        )
    if (hidden := len(samples if model.regression else results.predictions) - _ROWS_SHOWN) > 0:
        print(f"… and {hidden:,} more, which --json lists.")
    if model.detector and not shown:
        print(f"No box scores above {min_score:g}. --min-score sets that limit.")
    if draw:
        print(f"Drew the boxes in {draw}.")
    described = " and ".join(map(str, shapes))
    if output:
        print(f"Wrote outputs of shape {described} to {output}.")
    elif not (shown or model.detector or model.regression):
        print(f"The outputs have shape {described}, and are not class scores. Save them with -o.")
