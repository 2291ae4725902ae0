"""The entry point. Command modules import their libraries late, so that `--help` is quick."""

import sys

import typer

from bitmill.errors import BitmillError, MismatchError
from bitmill_cli import (
    boards,
    demo,
    doctor,
    eval,
    export,
    generate,
    import_,
    inspect,
    run,
    simulate,
    train,
)

app = typer.Typer(
    help="Low-bit convolutional networks, from PyTorch to an FPGA.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(demo.demo)
app.command("train")(train.train)
app.command("import")(import_.import_)
app.command("export")(export.export)
app.command("inspect")(inspect.inspect)
app.command("run")(run.run)
app.command("eval")(eval.evaluate)
app.command("generate")(generate.generate)
app.command("compile")(generate.compile_)
app.command("simulate")(simulate.simulate)
app.command("boards")(boards.boards)
app.command("build")(boards.build)
app.command("deploy")(boards.deploy)
app.command("virtual-board")(boards.virtual_board)
app.command("doctor")(doctor.doctor)


def main() -> None:
    try:
        app(prog_name="bitmill")
    except (BitmillError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, MismatchError) else 2)
