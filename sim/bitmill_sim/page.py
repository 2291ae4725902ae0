"""A simulation's report as one self-contained page, with no script in it."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

from bitmill.support import files
from bitmill.support.arguments import checked
from bitmill_hw.compiler.program import Program
from bitmill_hw.fabric import ceil_div
from bitmill_hw.performance import memory_map
from bitmill_sim.comparison import Mismatch, Report

_PICTURE_WIDTH = 720
_LARGEST_PIXEL = 16
_PALETTE = bytes.fromhex("ffffff d8dce2 d62839 000000")
_GAP, _RIGHT, _WRONG, _FIRST = range(4)
_NARROWEST = 0.004
"""The least share of a strip that a span takes, so that it stays visible."""


@checked
def write_page(report: Report, title: str, path: str | Path) -> None:
    """Write a page with each layer's cycles, the memory map, and a picture of any mismatch."""
    style = resources.files("bitmill_sim").joinpath("page.css").read_text()
    design = report.program.design
    verdict = f'<span class="{"good" if report.bit_exact else "bad"}">{report.verdict}.</span>'
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}: simulation</title>
<style>{style}</style>
<h1>{escape(title)}</h1>
<p>{verdict} Design {design.hash:08x}. {design.label}.
Simulated: {report.cycles_per_frame:,.0f} cycles a frame,
{report.latency_cycles:,} cycles of latency.
{_mismatch(report.mismatch) if report.mismatch else ""}
<h2>Layers</h2>
<p>Each ran on its own, on a batch of {report.program.batch}. Use is the share of its
compute unit's products that the layer's convolution needed.
{_layers(report)}
<h2>Memory map</h2>
<p>Each strip is a whole memory, from address 0, with what a layer <b class="read">reads</b> and
<b class="written">writes</b> there. Each heading gives the words in use.
{_memories(report.program)}
</html>
"""
    files.write(path, page.encode(errors="replace"))


def _table(headings: str, rows: Iterable[str]) -> str:
    body = "\n".join(f"<tr>{row}" for row in rows)
    return f'<div class="scrolls"><table>\n<tr>{headings}\n{body}\n</table></div>'


def _strip(spans: Iterable[tuple[str, float, float, str]]) -> str:
    """Draw a bar in a cell. A span has a style, a start and a stop from 0 to 1, and a tool tip."""
    marks = (
        f'<rect class="{style}" x="{min(start, 1 - _NARROWEST):.2%}" '
        f'width="{max(stop - start, _NARROWEST):.2%}" height="100%"><title>{tip}</title></rect>'
        for style, start, stop, tip in spans
        if stop > start
    )
    return f"<td><svg>{''.join(marks)}</svg>"


def _layers(report: Report) -> str:
    longest = max(layer.cycles for layer in report.layers)
    rows = []
    for layer in report.layers:
        cycles, use = (
            (f"{layer.cycles:,}", f"{layer.utilization:.0%}") if layer.cycles else ("", "")
        )
        match = '<td class="bad">no' if layer.mismatch else "<td>yes"
        rows.append(
            f"<td>{escape(layer.name)}<td>{escape(layer.op)}"
            f"<td>{'×'.join(map(str, layer.shape))}"
            f'<td class="number">{layer.bits}<td class="number">{cycles}'
            + _strip(
                [("cycles", 0, layer.cycles / longest, f"modelled: {layer.modelled_cycles:,}")]
            )
            + f'<td class="number">{use}'
            + _strip([("use", 0, layer.utilization, use)])
            + f"<td>{escape(layer.bottleneck)}{match}"
        )
    return _table(
        '<th>layer<th>op<th>shape<th class="number">bits<th class="number">cycles<th>'
        '<th class="number">use<th><th>bottleneck<th>match',
        rows,
    )


def _memories(program: Program) -> str:
    memories = memory_map(program)
    headings = "".join(
        f'<th class="memory">{memory.name.removesuffix(" memory")}'
        f"<small>{memory.used:,} of {memory.depth:,}</small>"
        for memory in memories
    )
    rows = (
        f"<td>{escape(layer)}"
        + "".join(
            _strip(
                (style, span.start / memory.depth, span.stop / memory.depth, _words(style, span))
                for style, spans in (("read", memory.reads), ("written", memory.writes))
                for span in spans[layer]
            )
            for memory in memories
        )
        for layer in memories[0].reads
    )
    return _table(f"<th>layer{headings}", rows)


def _words(style: str, span: range) -> str:
    return f"{style}: words {span.start:,} to {span[-1]:,}"


def _mismatch(mismatch: Mismatch) -> str:
    across, picture = _picture(mismatch)
    png = io.BytesIO()
    picture.save(png, "png")
    scale = max(1, min(_LARGEST_PIXEL, _PICTURE_WIDTH // picture.width))
    channels = np.flatnonzero(mismatch.wrong.any(axis=(1, 2))).tolist()
    return f"""<h2>The first mismatch</h2>
<p>{escape(str(mismatch))}
<p>Wrong channels: {_runs(channels)}. Below are that sample's channels, {across} to a row. Wrong
values are red, and the first is black.
<p><img alt="Where the layer's values differ" width="{scale * picture.width}"
src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">"""


def _picture(mismatch: Mismatch) -> tuple[int, Image.Image]:
    """Draw the channels side by side. Returns how many there are in a row, and the picture."""
    channels, height, width = mismatch.wrong.shape
    # A power of two lines up the channels that share a column of the array.
    square = math.sqrt(channels * (height + 1) / (width + 1))
    across = min(channels, 2 << int(math.log2(max(1, square))))
    tiles = np.full((ceil_div(channels, across) * across, height + 1, width + 1), _GAP, np.uint8)
    tiles[:channels, :height, :width] = np.where(mismatch.wrong, _WRONG, _RIGHT)
    tiles[mismatch.position] = _FIRST
    grid = tiles.reshape(-1, across, height + 1, width + 1).swapaxes(1, 2)
    picture = Image.fromarray(grid.reshape(-1, across * (width + 1))[:-1, :-1])
    picture.putpalette(_PALETTE)
    return across, picture


def _runs(numbers: Sequence[int]) -> str:
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
