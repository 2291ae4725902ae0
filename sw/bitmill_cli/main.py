"""The entry point. Command modules import their libraries late, so that `--help` is quick."""

import io
import resource
import signal
import sys
from contextlib import redirect_stdout
from typing import Annotated, NoReturn

import typer

from bitmill.errors import BitmillError, MismatchError
from bitmill_cli import (
    boards,
    build,
    compile,
    demo,
    deploy,
    doctor,
    eval,
    export,
    generate,
    import_,
    inspect,
    missing,
    run,
    simulate,
    train,
    virtual_board,
)
from bitmill_cli.common import PlainText, printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("demo")(demo.demo)
app.command("train")(train.train)
app.command("import")(import_.import_)
app.command("export")(export.export)
app.command("inspect")(inspect.inspect)
app.command("run")(run.run)
app.command("eval")(eval.evaluate)
app.command("generate")(generate.generate)
app.command("compile")(compile.compile_)
app.command("simulate")(simulate.simulate)
app.command("boards")(boards.boards)
app.command("build")(build.build)
app.command("deploy")(deploy.deploy)
app.command("virtual-board")(virtual_board.virtual_board)
app.command("doctor")(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print("bitmill", metadata.version("bitmill"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Low-bit convolutional networks, from PyTorch to an FPGA."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A kill or a closed terminal then ends children and removes scratch files, as Ctrl-C does.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        with redirect_stdout(PlainText(sys.stdout)):
            app(prog_name="bitmill")
    except BitmillError as error:
        _fail(str(error), 1 if isinstance(error, MismatchError) else 2)
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        _fail(message)


def _explain(error: Exception) -> str | None:
    """Say what the system refused. Any other error is a fault in bitmill, and gives None."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if advice := missing.advice(error):
        return advice
    if isinstance(error, OSError) and error.filename:
        return f"'{error.filename}': {error.strerror}."
    if limit != resource.RLIM_INFINITY:
        # Libraries then fail in every way: on import, in starting a thread, or with no reason.
        last_line = str(error).strip().rpartition("\n")[2]
        return (
            f"{type(error).__name__}: {last_line}\nThis process may use only {limit >> 20:,} MiB "
            "of address space, and libraries reserve far more than they fill. Raise `ulimit -v`."
        )
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return "this needs more memory than there is. Use fewer samples, or smaller ones."
    return str(error) if isinstance(error, OSError) else None


def _fail(message: str, status: int = 2) -> NoReturn:
    print("error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    sys.exit(status)
