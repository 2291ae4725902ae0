"""`bitmill simulate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitmill.errors import BitmillError, MismatchError
from bitmill.support import files
from bitmill_cli.common import ForceOption, JsonOption, ModelArgument, print_json, print_table
from bitmill_cli.engines import DesignOption
from bitmill_cli.progress import progress_bar

if TYPE_CHECKING:
    from bitmill_sim import Report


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
        Path | None, typer.Option(metavar="FILE.vcd", help="Write a trace of every signal.")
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

    JSON: bit_exact, cycles_per_frame, latency_cycles, samples, array, layers.
    """
    import bitmill
    import bitmill_sim

    files.refuse_overwrite(*filter(None, (waves, page)), force=force)
    if waves and page and waves.resolve() == page.resolve():
        raise BitmillError("--waves and --report name the same file. Give each its own.")
    model = bitmill.load(model_path)
    batch = bitmill.inputs.read(model, inputs, limit=samples) if inputs else None
    with progress_bar("Simulating") as progress:
        report = bitmill_sim.simulate(
            model, design, batch, samples,
            layer=layer, waves=waves, stalls=stalls, seed=seed, progress=progress,
        )  # fmt: skip
    if page:
        bitmill_sim.page.write_page(report, model_path, page)
    if as_json:
        print_json(report.summary())
    else:
        print_report(report)
    if report.mismatch:
        raise MismatchError(str(report.mismatch))


def print_report(report: "Report") -> None:
    array, batch = report.program.design.array, report.program.batch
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
        print("This design cannot load that layer's input, so the layers before it made that.")
    print(
        f"Array {array}, simulated: {report.cycles_per_frame:,.0f} cycles a frame, "
        f"{report.latency_cycles:,} cycles of latency."
    )
