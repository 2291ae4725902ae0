"""`bitmill simulate`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitmill.errors import BitmillError, MismatchError
from bitmill.support import files
from bitmill_cli.common import ForceOption, JsonOption, ModelArgument, print_json, print_table
from bitmill_cli.engines import DesignOption
from bitmill_cli.progress import progress_bar

if TYPE_CHECKING:
    from bitmill_sim import Report
    from bitmill_sim.standalone.module import StandaloneReport


def simulate(
    model_path: ModelArgument,
    design: DesignOption = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="INPUT", help="An image, a folder or an .npy batch. Default: random inputs."
        ),
    ] = None,
    samples: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many inputs to use.")
    ] = None,
    layer: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run only this layer, from golden's input.")
    ] = None,
    waves: Annotated[
        Path | None, typer.Option(metavar="FILE.vcd", help="Write a trace of the named signals.")
    ] = None,
    page: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE.html", help="Write the results as a page."),
    ] = None,
    stalls: Annotated[
        float,
        typer.Option(
            min=0, max=0.9, metavar="SHARE", help="The share of cycles in which each bus stalls."
        ),
    ] = 0.0,
    seed: Annotated[
        int, typer.Option(min=0, metavar="N", help="For random inputs and stalls.")
    ] = 0,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run a model on the Verilog, and check every layer.

    A stand-alone design runs with no host, and its answers are checked. --layer and --report look
    inside its core instead.

    JSON: bit_exact, cycles_per_frame, latency_cycles, samples, array, layers. A stand-alone design
    adds load_cycles, classes, mismatch.
    """
    import bitmill
    import bitmill_sim
    from bitmill_boards.standalone.edges import Edges
    from bitmill_boards.standalone.stored import holds_one

    files.refuse_overwrite(*filter(None, (waves, page)), force=force)
    if waves and page and waves.resolve() == page.resolve():
        raise BitmillError("--waves and --report name the same file. Give each its own.")
    model = bitmill.load(model_path)
    batch = bitmill.inputs.read(model, inputs, limit=samples) if inputs else None
    options: dict[str, Any] = {"waves": waves, "stalls": stalls, "seed": seed}
    report: Report | StandaloneReport
    with progress_bar("Simulating") as options["progress"]:
        if design and holds_one(design) and not (layer or page):
            report = bitmill_sim.simulate_standalone(model, design, batch, samples, **options)
            show = partial(_print_standalone, report)
        else:
            model = Edges(model).core_model if holds_one(design) else model
            report = bitmill_sim.simulate(model, design, batch, samples, layer=layer, **options)
            show = partial(print_report, report)
            if page:
                bitmill_sim.page.write_page(report, model_path, page)
    if as_json:
        print_json(report.summary())
    else:
        show()
    if report.mismatch:
        raise MismatchError(str(report.mismatch))


def _print_standalone(report: "StandaloneReport") -> None:
    print(f"With no host, the design loaded its model in {report.load_cycles:,} cycles.")
    if report.bit_exact:
        print(f"Its answers are bit-exact on {report.samples} samples.")
        print("It dropped the frames of the wrong length, and was right again after each.")
    else:
        print("Its answers are NOT bit-exact. Add --report page.html to check each layer.")
    print(
        f"Array {report.array}, simulated: {report.cycles_per_frame:,.0f} cycles a frame, "
        f"{report.latency_cycles:,} cycles of latency."
    )


def print_report(report: "Report") -> None:
    label, batch = report.program.design.label, report.program.batch
    print_table(
        ("layer", "op", "shape", ">bits", ">cycles", ">use", "bottleneck", "match"),
        (
            (
                layer.name,
                layer.op,
                "×".join(map(str, layer.shape)),
                layer.bits,
                f"{layer.cycles:,}" if layer.cycles else "fused",
                f"{layer.utilization:.0%}" if layer.utilization else "",
                layer.bottleneck if layer.cycles else "",
                "NO" if layer.mismatch else "yes",
            )
            for layer in report.layers
        ),
    )
    print(f"\n{report.verdict}. Layer cycles are for a batch of {batch}.")
    if report.earlier_layers:
        print("This design cannot load that layer's input, so the earlier layers ran too.")
    print(
        f"{label}, simulated: {report.cycles_per_frame:,.0f} cycles a frame, "
        f"{report.latency_cycles:,} cycles of latency."
    )
