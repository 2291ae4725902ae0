"""Arguments and printing that commands share."""

import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A .bml file, or pretrained:NAME.")
]
BOARD_DESIGN = "A folder from `generate --board`."
DesignArgument = Annotated[Path, typer.Argument(metavar="DESIGN", help=BOARD_DESIGN)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace an existing output.")]


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, default=str))


def printable(text: object) -> str:
    """Spell control characters out, so that no name from a file can steer the terminal."""
    return re.sub(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], str(text))


class PlainText(io.TextIOBase):
    """A stream that passes on only `printable` lines."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding

    def write(self, text: str) -> int:
        self._stream.write("\n".join(map(printable, text.split("\n"))))
        return len(text)

    def flush(self) -> None:
        if not self._stream.closed:
            self._stream.flush()

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print cells as plain text, never as markup. A heading that starts with ``>`` aligns right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        justify: Any = "right" if heading.startswith(">") else "left"
        table.add_column(heading.removeprefix(">"), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(color_system=None)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
