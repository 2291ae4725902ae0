"""`bitmill demo`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from bitmill.errors import MismatchError
from bitmill.support import files
from bitmill_cli.build import print_build
from bitmill_cli.common import JsonOption, print_json
from bitmill_cli.progress import progress_bar, steps
from bitmill_cli.simulate import print_report

_EPOCHS = 15
_BOARD = "icebreaker"
_SAMPLES = 32
_SIMULATED = 4


def demo(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="The folder to write.")
    ] = Path("bitmill-demo"),
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For training.")] = 0,
    force: Annotated[
        bool, typer.Option("--force", help="Replace files that the demo did not write.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Go from 8×8 digits to a bitstream and a virtual board. No data is fetched.

    JSON: accuracy, model, design, bit_exact, cycles_per_frame, latency_cycles, layers, bitstream,
    clock_mhz, fmax_mhz, link_fmax_mhz, resources, answers, labels.
    """
    from bitmill_cli.demo_folder import claimed

    outputs = output / "run", output / "design", output / "digits.npy"
    with claimed(output, outputs, force):
        _tour(*outputs, seed, as_json)


def _tour(run: Path, design: Path, digits: Path, seed: int, as_json: bool) -> None:
    import numpy as np

    import bitmill
    import bitmill_boards
    import bitmill_sim

    def announce(text: str) -> None:
        typer.echo(text, err=as_json)

    announce(
        "1. Training a LeNet with ternary inputs and binary weights, and folding it to integers"
    )
    trained = bitmill.train.fit(
        "lenet5", "digits", run, method="tbn", epochs=_EPOCHS, seed=seed, force=True
    )
    assert isinstance(trained, bitmill.train.Result)
    announce(f"   {trained.accuracy:.1%} of {trained.samples} held-out digits right, in integers")
    model, held_out = trained.model, bitmill.data.load("digits").test
    images, labels = held_out.read()[:_SAMPLES], held_out.labels[:_SAMPLES]
    with files.atomic(digits) as scratch:
        np.save(scratch, images)

    announce("2. Generating an accelerator for it, on an iCEBreaker")
    made = bitmill_boards.generate(design, _BOARD, [model], force=True)
    rate = bitmill_boards.plan.rates(made.board, made.design, model).frames_per_second
    announce(f"   a {made.design.array} array, at {rate:,.0f} frames/s (modelled)")

    announce("3. Simulating the Verilog, and comparing every layer with the golden model\n")
    with progress_bar("Simulating") as progress:
        report = bitmill_sim.simulate(model, design, images, _SIMULATED, progress=progress)
    if not as_json:
        print_report(report)
    if report.mismatch:
        raise MismatchError(str(report.mismatch))

    announce("\n4. Building the bitstream\n")
    with steps() as step:
        built = bitmill_boards.build(design, step)
    if not as_json:
        print_build(built)

    announce("\n5. Deploying to a virtual board, over its UART")
    with steps() as step:
        step("Building the simulator")
        with bitmill_sim.VirtualBoard(design) as board:
            bitmill_boards.deploy(model, design, board.port, step)
            step("Classifying")
            with bitmill_boards.Engine(model, design, board.port) as engine:
                scores = np.asarray(engine(images))
    if not np.array_equal(scores, bitmill.golden.Engine(model)(images)):
        raise MismatchError("the virtual board's scores differ from the golden model's.")
    answers = scores.argmax(axis=1)

    if as_json:
        print_json(
            {"accuracy": trained.accuracy, "model": trained.path, "design": design}
            | report.summary()
            | asdict(built)
            | {"answers": answers.tolist(), "labels": labels.tolist()}
        )
        return
    print("   the digits:", *labels)
    print("   the board: ", *answers)
    path, folder, batch = (shlex.quote(str(path)) for path in (trained.path, design, digits))
    print(f"\nWrote the model {path}, the design {folder}, and test images {batch}. Try:\n")
    print(f"  bitmill inspect {path} --design {folder}")
    print(f"  bitmill virtual-board {folder}    # or plug in an iCEBreaker")
    print(f"  bitmill deploy {path} --design {folder} --port PORT")
    print(f"  bitmill run {path} {batch} --on board --design {folder} --port PORT")
    print("  bitmill train lenet5 --method tbn --data mnist --board icebreaker -o runs/mnist")
