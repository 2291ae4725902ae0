"""`bitmill demo`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from bitmill.errors import MismatchError
from bitmill_cli.common import JsonOption, print_json
from bitmill_cli.progress import progress_bar
from bitmill_cli.simulate import print_report

_EPOCHS = 15
_SAMPLES = 32
_MARKER = ".bitmill-demo"


def demo(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="The folder to write.")
    ] = Path("bitmill-demo"),
    seed: Annotated[int, typer.Option(min=0, help="For training.")] = 0,
    force: Annotated[
        bool, typer.Option("--force", help="Replace files that the demo did not write.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Train on 8×8 digits, fold, generate Verilog and simulate it. No data is downloaded."""
    import numpy as np

    import bitmill
    import bitmill_hw
    import bitmill_sim

    def announce(text: str) -> None:
        typer.echo(text, err=as_json)

    run, design, digits = output / "run", output / "design", output / "digits.npy"
    bitmill.files.refuse_overwrite(run, design, digits, force=force or (output / _MARKER).exists())
    bitmill.files.write(output / _MARKER, "`bitmill demo` may replace what it wrote here.\n")

    announce(
        "1. Training a LeNet with ternary inputs and binary weights, and folding it to integers"
    )
    trained = bitmill.train.fit(
        "lenet5", "digits", run, method="tbn", epochs=_EPOCHS, seed=seed, force=True
    )
    announce(f"   {trained.accuracy:.1%} of {trained.samples} held-out digits right, in integers")
    images = bitmill.data.load("digits").test.read()[:_SAMPLES]
    with bitmill.files.atomic(digits) as scratch:
        np.save(scratch, images)

    announce("2. Generating an accelerator for it")
    budget = bitmill_hw.Budget(luts=8_000)
    bitmill_hw.generate(design, [trained.model], budget=budget, force=True)

    announce("3. Simulating the Verilog, and comparing every layer with the golden model\n")
    with progress_bar("Simulating") as progress:
        report = bitmill_sim.simulate(trained.model, design, images, progress=progress)

    if as_json:
        print_json(
            {"accuracy": trained.accuracy, "model": trained.path, "design": design}
            | report.summary()
        )
    else:
        print_report(report)
        model, folder, batch = (shlex.quote(str(path)) for path in (trained.path, design, digits))
        print(
            f"\nWrote the model {model}, the Verilog in {folder}, and test images {batch}. Try:\n"
        )
        print(f"  bitmill inspect {model} --design {folder}")
        print(f"  bitmill run {model} {batch} --on sim --design {folder}")
        print(
            f"  bitmill simulate {model} --design {folder} --layer {trained.model.layers[1].name} --waves layer.vcd"
        )
        print("  bitmill train lenet5 --method tbn --data mnist -o runs/mnist")
    if report.mismatch:
        raise MismatchError(str(report.mismatch))
