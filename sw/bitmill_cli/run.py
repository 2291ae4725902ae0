"""`bitmill run`."""

from pathlib import Path
from typing import Annotated

import typer

from bitmill_cli.common import ForceOption, JsonOption, ModelArgument, print_json, print_table
from bitmill_cli.engines import BackEnd, DesignOption, OnOption, ThreadsOption, open_engine
from bitmill_cli.progress import progress_bar

_ROWS_SHOWN = 1000


def run(
    model_path: ModelArgument,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Image files, folders of them, or .npy batches."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.npy", help="Save the float32 outputs."),
    ] = None,
    on: OnOption = BackEnd.CPU,
    design: DesignOption = None,
    threads: ThreadsOption = 1,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run a model on images or arrays."""
    from bitmill import files, load, prediction

    model = load(model_path)
    if output:
        prediction.check_output(output, len(model.outputs))
        files.refuse_overwrite(output, force=force)
    with progress_bar("Running") as progress, open_engine(model, on, design, threads) as engine:
        results = prediction.predict(engine, inputs, progress)
    if output:
        results.save(output)

    shapes = [y.shape for y in results.outputs]
    if as_json:
        rows = [
            {"input": p.input, "class": p.index, "label": p.label, "score": p.score}
            for p in results.predictions
        ]
        print_json({"predictions": rows, "shapes": shapes, "output": output})
        return
    if shown := results.predictions[:_ROWS_SHOWN]:
        print_table(
            ("input", ">class", "label", ">score"),
            ((p.input, p.index, p.label, f"{p.score:.4g}") for p in shown),
        )
    if hidden := len(results.predictions) - len(shown):
        print(f"… and {hidden:,} more, which --json lists.")
    described = " and ".join(map(str, shapes))
    if output:
        print(f"Wrote outputs of shape {described} to {output}.")
    elif not shown:
        print(f"The outputs have shape {described}, and are not class scores. Save them with -o.")
