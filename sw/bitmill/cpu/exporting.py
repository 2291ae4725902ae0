"""A model as an object file and a C header, for a device with no Python and no libraries."""

import re
from pathlib import Path

from bitmill.cpu import lowering
from bitmill.cpu.codegen.memory import ALIGNMENT
from bitmill.cpu.codegen.program import ENTRY, TEAM_ENTRY, Program
from bitmill.cpu.header import header
from bitmill.cpu.runtime import native
from bitmill.cpu.targets import TARGETS
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.support import files
from bitmill.support.arguments import checked

_OTHER_FILES = {".so", ".dylib", ".dll", ".a", ".lib", ".framework", ".aar", ".c", ".cpp"}


@checked
def export(model: Model, target: str, path: str | Path, force: bool = False) -> tuple[Path, Path]:
    """Write the object file `path`, and a header of the same name beside it. Returns both paths.

    The functions of ``net.o`` are named after it, as ``net_run`` is. ``net.h`` describes them.
    """
    if target not in TARGETS:
        raise BitmillError(f"there is no CPU target '{target}'. Choose from: {', '.join(TARGETS)}.")
    path = Path(path)
    if path.is_dir() or path.suffix.lower() == ".h":
        raise BitmillError(
            f"'{path}' cannot be the object file. Name one such as net.o; net.h goes beside it."
        )
    if _OTHER_FILES & {suffix.lower() for suffix in path.suffixes} and path.suffix != ".o":
        raise BitmillError(
            f"'{path}' is not an object file's name, and export writes an object file. Name it "
            "net.o, and link that into your program or library: cc -shared app.c net.o -o app.so."
        )
    beside = path.with_suffix(".h")
    files.refuse_overwrite(path, beside, force=force)
    name = re.sub(r"^(?![A-Za-z])", "model_", re.sub(r"\W", "_", path.stem, flags=re.ASCII))
    chosen = TARGETS[target]
    program = lowering.generate(model, chosen.instruction_set, model.outputs, endings=True)
    code = native.compile_module(_module(program, name), program.isa, chosen.triple)
    files.write_all({path: code, beside: header(model, program, name, target)})
    return path, beside


def _module(program: Program, name: str) -> str:
    """Wrap the program and its constants in the functions that the header declares."""
    word = f"i{program.isa.pointer_bits}"
    tensors = ", ".join(f"ptr %a{k}" for k in range(program.arguments))
    content = "\\" + program.constants.tobytes().hex("\\") if program.constants.size else ""
    team = "ptr %team, i32 %own, i32 %threads, ptr %yield"
    arena = f"""%address = ptrtoint ptr %workspace to {word}
%negative = sub {word} 0, %address
%gap = and {word} %negative, {ALIGNMENT - 1}
%arena = getelementptr i8, ptr %workspace, {word} %gap"""
    return f"""{program.text.replace("define i32 @", "define internal i32 @")}
@constants = internal constant [{program.constants.size} x i8] c"{content}", align {ALIGNMENT}
define i32 @{name}_run({tensors}, {word} %count, ptr %workspace) #0 {{
{arena}
%status = call i32 @{ENTRY}(ptr @constants, ptr %arena, {word} %count, {tensors})
ret i32 %status
}}
define i32 @{name}_run_part({tensors}, {word} %count, ptr %workspace, {team}) #0 {{
{arena}
%status = call i32 @{TEAM_ENTRY}(ptr @constants, ptr %arena, {word} %count, {team}, {tensors})
ret i32 %status
}}"""
