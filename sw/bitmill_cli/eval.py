"""`bitmill eval`."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any

import typer

from bitmill_cli.common import JsonOption, ModelArgument, print_json, print_table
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


class Split(StrEnum):
    TEST = "test"
    TRAIN = "train"
    ALL = "all"


def evaluate(
    model_path: ModelArgument,
    data: Annotated[
        str,
        typer.Option(
            "--data",
            metavar="DATA",
            help="A data set's name, an .npz, a folder of class folders, or a VOC folder.",
        ),
    ],
    split: Annotated[
        Split, typer.Option(metavar="|".join(Split), help="The part of the data to score.")
    ] = Split.TEST,
    samples: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Score a fixed random choice of N.")
    ] = None,
    on: OnOption = BackEnd.CPU,
    design: DesignOption = None,
    port: PortOption = None,
    threads: ThreadsOption = 1,
    as_json: JsonOption = False,
) -> None:
    """Measure a model's accuracy, error or mAP.

    JSON: accuracy, top5, samples, notes. In place of the first two, a regression has rmse and mae,
    and a detector map and average_precision. A board adds frames_per_second and simulated.
    """
    from bitmill import evaluation, load

    model = load(model_path)
    part: Any = None if split is Split.ALL else split.value
    with (
        progress_bar("Scoring") as progress,
        open_engine(model, on, design, port, threads) as engine,
    ):
        result: Any = evaluation.evaluate(
            engine, data, split=part, samples=samples, progress=progress
        )
    rate = measured_rate(engine)
    if as_json:
        print_json(asdict(result) | rate)
        return
    print_rate(rate)
    if not model.detector:
        print(result)
        return
    rows = ((name, f"{share:.2%}") for name, share in result.average_precision.items())
    print_table(("class", ">average precision"), rows)
    print(f"\nVOC07 mAP {result.map:.2%} on {result.samples:,} images.")
    for note in result.notes:
        print(note)
