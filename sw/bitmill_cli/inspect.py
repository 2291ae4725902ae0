"""`bitmill inspect`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitmill_cli.common import JsonOption, ModelArgument, print_json, print_table, printable

if TYPE_CHECKING:
    from bitmill_hw.performance import Forecast

_CLASSES_SHOWN = 10


def inspect(
    model_path: ModelArgument,
    design: Annotated[
        Path | None,
        typer.Option(
            "--design", metavar="DESIGN", help="Also model each layer's cycles on this design."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's layers, bit widths, sizes and products.

    JSON: layers, weights, weight_bytes, products, products_by_bits, binary_products, input_shape,
    output_shapes, preprocessing, classes, host, sha256. With --design it adds modelled.
    """
    from rich.filesize import decimal

    from bitmill import load
    from bitmill.summary import summarize

    model = load(model_path)
    summary, costs = summarize(model), None
    if design:
        from bitmill_hw.performance import forecast

        costs = forecast(model, design)
    if as_json:
        print_json(asdict(summary) | ({"modelled": asdict(costs)} if costs else {}))
        return
    print_table(
        ("layer", "ops", "shape", "bits", "output", ">bytes", ">products"),
        (
            (
                layer.name,
                ", ".join(layer.ops),
                _shape(layer.shape),
                f"W{layer.weight_bits}A{layer.input_bits}" if layer.weight_bits else "",
                layer.output_encoding.replace("accumulator", f"sum{layer.accumulator_bits}"),
                f"{layer.weight_bytes:,}",
                f"{layer.products:,}",
            )
            for layer in summary.layers
        ),
    )
    steps = (summary.preprocessing or {}).items()
    pixels = ", ".join(f"{name} {_numbers(value)}" for name, value in steps if value is not None)
    by_bits = "".join(f"; {count:,} at {bits}" for bits, count in summary.products_by_bits.items())
    print()
    print(f"Input     {_shape(summary.input_shape)}; {pixels or 'floats only, no preprocessing'}")
    print(f"Output    {', '.join(map(_shape, summary.output_shapes))}")
    if summary.classes:
        more = ", …" * (len(summary.classes) > _CLASSES_SHOWN)
        print(f"Classes   {printable(', '.join(summary.classes[:_CLASSES_SHOWN]))}{more}")
    print(f"Weights   {summary.weights:,} in {decimal(summary.weight_bytes)}")
    print(f"Products  {summary.products:,} a sample{by_bits}")
    if host := summary.host:
        print(f"Detector  {host.detector}, with {host.anchors:,} anchors")
        print(f"Host      {host.steps}")
        if host.weights:
            print(
                f"          The region head runs on the host, in float32: {host.weights:,} more "
                f"weights and {host.products:,} more products."
            )
    if costs:
        _print_costs(costs)


def _print_costs(costs: "Forecast") -> None:
    print()
    print_table(
        ("layer", "op", ">cycles", ">use", "bottleneck"),
        (
            (
                layer.name,
                layer.op,
                f"{layer.cycles:,}" if layer.cycles else "",
                f"{layer.utilization:.0%}" if layer.utilization else "",
                layer.bottleneck,
            )
            for layer in costs.layers
        ),
    )
    print(f"\nLayer cycles are for a batch of {costs.batch}.")
    print(
        f"{costs.label}, modelled: {costs.cycles_per_frame:,.0f} cycles a frame, "
        f"{costs.latency_cycles:,} cycles of latency."
    )


def _shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def _numbers(value: object) -> str:
    return " ".join(f"{x:.4g}" for x in (value if isinstance(value, tuple) else [value]))
