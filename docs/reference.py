"""Write commands.md and api.md from the code: python docs/reference.py

A test fails if either page differs from what this would write.
"""

import dataclasses
import functools
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import typer

from bitmill.support import files
from bitmill.support.record import Record
from bitmill_cli.main import app

NOTICE = "<!-- Written by docs/reference.py. Change the code, and run `make docs`. -->"

# For each command, the function that does its work, and the page that explains it.
COMMANDS = {
    "demo": (None, "install.md"),
    "train": ("bitmill.train.fit", "training.md"),
    "import": ("bitmill.qonnx.load_with_report", "brevitas.md"),
    "export": ("bitmill.cpu.export", "cpu.md"),
    "inspect": ("bitmill.summary.summarize", "deploying.md#3-check-it-on-your-computer"),
    "run": ("bitmill.prediction.predict", "data.md#run"),
    "eval": ("bitmill.evaluation.evaluate", "data.md#eval"),
    "generate": ("bitmill_boards.generate", "generating.md"),
    "compile": ("bitmill_hw.compile_to", "soc.md"),
    "simulate": ("bitmill_sim.simulate", "simulation.md"),
    "boards": ("bitmill_boards.boards", "boards.md"),
    "build": ("bitmill_boards.build", "boards.md"),
    "deploy": ("bitmill_boards.deploy", "deploying.md"),
    "virtual-board": ("bitmill_sim.VirtualBoard", "boards.md"),
    "doctor": ("bitmill_sim.checkup.check_tools", "install.md#tools"),
}

API = {
    "Models": """
        bitmill.load bitmill.Model.save bitmill.Model.replace bitmill.Preprocessing
        bitmill.summary.summarize bitmill.BitmillError bitmill.MismatchError""",
    "Running a model": """
        bitmill.engine.Engine bitmill.engine.Engine.__call__ bitmill.engine.Engine.trace
        bitmill.engine.Engine.close bitmill.golden.Engine bitmill.cpu.Engine bitmill_sim.Engine
        bitmill_boards.Engine bitmill.prediction.predict bitmill.prediction.Results
        bitmill.prediction.Results.save bitmill.prediction.Prediction bitmill.evaluation.evaluate
        bitmill.evaluation.Evaluation bitmill.evaluation.RegressionEvaluation
        bitmill.inputs.read""",
    "Training": """
        bitmill.data.load bitmill.data.Dataset bitmill.data.Split.read bitmill.data.Split.batches
        bitmill.train.fit bitmill.train.Result bitmill.train.RegressionResult
        bitmill.train.DetectorResult
        bitmill.train.load_network bitmill.train.presets bitmill.zoo.build""",
    "Quantized layers": """
        bitmill.nn.quantize bitmill.nn.Method bitmill.nn.QuantConv1d
        bitmill.nn.QuantConv2d bitmill.nn.QuantLinear
        bitmill.nn.SignInput bitmill.nn.BiRealInput bitmill.nn.TernaryInput bitmill.nn.DoReFaInput
        bitmill.nn.BinaryWeights bitmill.nn.TernaryWeights bitmill.nn.DoReFaWeights
        bitmill.nn.DoReFaGradient bitmill.nn.LsqInput bitmill.nn.LsqWeights""",
    "Converting, importing and exporting": """
        bitmill.convert bitmill.tracing.convert_with_report bitmill.tracing.Report
        bitmill.tracing.check bitmill.qonnx.load bitmill.qonnx.load_with_report
        bitmill.qonnx.Report bitmill.qonnx.export bitmill.cpu.export""",
    "CPU kernels": "bitmill.cpu.supported bitmill.cpu.matmul bitmill.cpu.training.bit_kernels",
    "Detection": """
        bitmill.detection.convert bitmill.detection.Decoder bitmill.detection.Detections
        bitmill.detection.evaluate bitmill.detection.shapes.write""",
    "The accelerator": """
        bitmill_hw.generate bitmill_hw.Budget bitmill_hw.size_design bitmill_hw.Design.load
        bitmill_hw.compile_to bitmill_hw.compile_model bitmill_hw.performance.forecast
        bitmill_hw.litex.add_accelerator""",
    "Simulation": """
        bitmill_sim.simulate bitmill_sim.Report bitmill_sim.page.write_page bitmill_sim.VirtualBoard
        bitmill_sim.checkup.check_tools""",
    "Designs with no host": """
        bitmill_boards.generate_standalone bitmill_boards.StandaloneDesign.image_of
        bitmill_sim.simulate_standalone bitmill_sim.standalone.module.StandaloneReport
        bitmill_sim.power_up bitmill_sim.standalone.board.Watched""",
    "Boards": """
        bitmill_boards.boards bitmill_boards.find_board bitmill_boards.generate
        bitmill_boards.BoardDesign bitmill_boards.plan.fit_check bitmill_boards.build
        bitmill_boards.bitstream.Build bitmill_boards.deploy
        bitmill_boards.deployment.Deployment""",
}
PUBLIC = [name for names in API.values() for name in names.split()]


def resolve(name):
    """A public name's object, reached as a user would, from its top package."""
    package, *parts = name.split(".")
    return functools.reduce(getattr, parts, importlib.import_module(package))


def wrapped(text):
    return textwrap.fill(
        " ".join(text.split()), 110, break_long_words=False, break_on_hyphens=False
    )


def commands():
    """Each command of `bitmill`, by name."""
    return typer.main.get_command(app).commands


def json_keys(name):
    """The keys that a command's help says its report always has."""
    return re.search(r"JSON: ([^.]*)", commands()[name].help)[1].replace(",", " ").split()


def commands_page():
    lines = [
        "# Commands",
        NOTICE,
        wrapped("""
            `bitmill COMMAND --help` prints the same. With `--json`, a command prints one JSON
            object and nothing else on standard output. [Installing](install.md) has the exit
            statuses, and what is never overwritten. [Data and inputs](data.md) says what `DATA`
            and `INPUT` are."""),
        " · ".join(f"[{name}](#{name})" for name in commands()),
    ]
    for name, command in commands().items():
        lines += _command(name, command)
    return "\n\n".join(lines) + "\n"


def _command(name, command):
    function, page = COMMANDS[name]
    usage, rows = [f"bitmill {name}"], ["| argument | meaning |", "|---|---|"]
    for parameter in command.params:
        if parameter.name in ("as_json", "json"):
            continue
        value = parameter.metavar or ""
        spelling = value + "…" * (parameter.nargs < 0)
        if parameter.param_type_name == "option":
            spelling = f"{min(parameter.opts, key=len)} {value}".strip()
        usage += [spelling] * parameter.required
        default = getattr(parameter.default, "value", parameter.default)
        shown = default is not None and default is not False and not parameter.required
        meaning = parameter.help + f" Default: `{default}`." * shown
        rows.append(
            "| " + " | ".join(x.replace("|", r"\|") for x in (f"`{spelling}`", meaning)) + " |"
        )
    summary, keys = command.help.split("JSON: ")
    python = (
        f" In Python: [`{function}`](api.md#{function.replace('.', '').lower()})."
        if function
        else ""
    )
    return [
        f"## {name}",
        f"    {' '.join(usage)}",
        wrapped(f"{summary} See [{page.partition('#')[0]}]({page}).{python}"),
        *["\n".join(rows)] * (len(rows) > 2),
        wrapped(f"JSON keys: {keys}"),
    ]


def api_page():
    lines = [
        "# Python API",
        NOTICE,
        wrapped("""
            Submodules load on first use, so `import bitmill` is enough for all of `bitmill.*`.
            A mistake, such as an argument of the wrong type, raises `bitmill.BitmillError`.
            Records, such as `Preprocessing` and the parts of [a model](model.md), are
            pydantic's, and raise its `ValidationError`. `ArrayLike` includes torch's tensors
            and Pillow's images."""),
        " · ".join(f"[{x}](#{re.sub('[^a-z ]', '', x.lower()).replace(' ', '-')})" for x in API),
    ]
    for heading, names in API.items():
        lines.append(f"## {heading}")
        for name in names.split():
            thing = resolve(name)
            lines += [f"### `{name}`", *_declaration(name, thing), *_explanation(thing)]
    return "\n\n".join(lines) + "\n"


def _declaration(name, thing):
    """A signature or a list of fields, as an indented block."""
    if dataclasses.is_dataclass(thing) or (isinstance(thing, type) and issubclass(thing, Record)):
        return [textwrap.indent("\n".join(_fields(thing)), "    ")]
    if isinstance(thing, type):
        if not inspect.isfunction(thing.__init__):
            return []
        if not thing.__init__.__module__.startswith("bitmill"):
            return [f"    {thing.__name__}()"]
        thing = thing.__init__
    head = inspect.getsource(inspect.unwrap(thing))
    parameters = re.search(r"def \w+\((.*?)\)( -> [^\n]*?)?:(  #[^\n]*)?\n", head, re.DOTALL)
    listed = re.sub(r"^(self|cls),? ?", "", " ".join(parameters[1].split())).rstrip(",")
    result = (parameters[2] or "").removesuffix(" -> None")
    call = f"{name.rpartition('.')[2]}({listed}){result}"
    # Lines may break only between parameters.
    call = re.sub(r"(?<!,) |(?<=,) (?!\*|\w+:)", "\0", call)
    indents = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
    return [textwrap.fill(call, 104, break_on_hyphens=False, **indents).replace("\0", " ")]


def _fields(kind):
    """Each field and property, with its docstring as a comment."""
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("bitmill") or base is Record:
            continue
        pattern = r'^    (\w+: .*)$(?:\n    """(.*)""")?'
        for field, note in re.findall(pattern, inspect.getsource(base), re.MULTILINE):
            field = re.sub(
                r"Field\(default=(\(.*?\)|\w+).*", r"\1", field.partition(" = field(")[0]
            )
            yield field + f"  # {note}" * bool(note)
        pattern = r'property\n    def (\w+)\(self\) -> (.*):(?:\n +"""(.*)""")?'
        for name, hint, note in re.findall(pattern, inspect.getsource(base)):
            yield f"{name}: {hint}" + f"  # {note}" * bool(note)


def _explanation(thing):
    """A docstring as Markdown."""
    text, _, parameters = inspect.cleandoc(thing.__doc__).partition("Parameters\n----------\n")
    if text.startswith(f"{thing.__name__}("):
        return []  # a dataclass's stand-in for a docstring
    paragraphs = [
        part if part.startswith("    ") else wrapped(part.replace("``", "`").replace("::", ":"))
        for part in text.strip().split("\n\n")
    ]
    items = re.findall(r"^(\S.*)\n((?: .*\n?)+)", parameters, re.MULTILINE)
    listed = "\n".join(f"- `{name}`: {' '.join(meaning.split())}" for name, meaning in items)
    return paragraphs + [listed] * bool(items)


PAGES = {"commands.md": commands_page, "api.md": api_page}

if __name__ == "__main__":
    files.write_all({Path(__file__).with_name(name): page() for name, page in PAGES.items()})
