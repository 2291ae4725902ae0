"""A model as an object file and a C header, for a device with no Python and no libraries."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from bitmill import files
from bitmill.arguments import checked
from bitmill.c_text import string_literal
from bitmill.cpu import plan
from bitmill.cpu.codegen import isa
from bitmill.cpu.codegen.memory import ALIGNMENT
from bitmill.cpu.codegen.program import ENTRY, Program
from bitmill.cpu.runtime import native
from bitmill.errors import BitmillError
from bitmill.model import Model


class Target(NamedTuple):
    triple: str
    instruction_set: isa.InstructionSet
    needs: str


_ARMV8 = "any 64-bit Arm processor"
_DOTPROD = "a 64-bit Arm processor with dot-product instructions (Cortex-A55, A75 or later)"

TARGETS = {
    "aarch64-linux": Target("aarch64-unknown-linux-gnu", isa.NEON, _ARMV8),
    "aarch64-linux-dotprod": Target("aarch64-unknown-linux-gnu", isa.NEON_DOT, _DOTPROD),
    "aarch64-android": Target("aarch64-unknown-linux-android21", isa.NEON, _ARMV8),
    "aarch64-android-dotprod": Target("aarch64-unknown-linux-android21", isa.NEON_DOT, _DOTPROD),
    "arm64-ios": Target("arm64-apple-ios13.0", isa.NEON, _ARMV8),
    "arm64-ios-dotprod": Target("arm64-apple-ios13.0", isa.NEON_DOT, "an Apple A13 or later"),
    "armv7-linux": Target(
        "armv7-unknown-linux-gnueabihf", isa.NEON_ARMV7, "ARMv7 with NEON, hard-float"
    ),
    "x86_64-linux": Target("x86_64-unknown-linux-gnu", isa.AVX2, "AVX2 (Haswell, Zen or later)"),
    "x86_64-linux-avx512": Target(
        "x86_64-unknown-linux-gnu",
        isa.AVX512,
        "AVX-512 with VNNI and VPOPCNTDQ (Ice Lake, Zen 4 or later)",
    ),
    "x86_64-linux-portable": Target(
        "x86_64-unknown-linux-gnu", isa.PORTABLE, "any x86-64 processor"
    ),
}


@checked
def export(model: Model, target: str, path: str | Path, force: bool = False) -> tuple[Path, Path]:
    """Write the object file `path`, and a header of the same name beside it. Returns both paths.

    ``net.o`` defines one function, ``net_run``, which ``net.h`` declares and describes.
    """
    if target not in TARGETS:
        raise BitmillError(f"there is no CPU target '{target}'. Choose from: {', '.join(TARGETS)}.")
    path = Path(path)
    if path.is_dir() or path.suffix.lower() == ".h":
        raise BitmillError(
            f"'{path}' cannot be the object file. Name one such as net.o; net.h goes beside it."
        )
    header = path.with_suffix(".h")
    files.refuse_overwrite(path, header, force=force)
    name = re.sub(r"^(?![A-Za-z])", "model_", re.sub(r"\W", "_", path.stem, flags=re.ASCII))
    chosen = TARGETS[target]
    program = plan.generate(model, chosen.instruction_set, model.outputs, endings=True)
    code = native.compile_module(_module(program, name), program.isa, chosen.triple)
    files.write_all({path: code, header: _header(model, program, name, target)})
    return path, header


def _module(program: Program, name: str) -> str:
    """The program with its constants inside, behind the function that the header declares."""
    word = f"i{program.isa.pointer_bits}"
    tensors = ", ".join(f"ptr %a{k}" for k in range(program.arguments))
    content = "\\" + program.constants.tobytes().hex("\\") if program.constants.size else ""
    return f"""{program.text.replace("define i32 @", "define internal i32 @")}
@constants = internal constant [{program.constants.size} x i8] c"{content}", align {ALIGNMENT}
define i32 @{name}_run({tensors}, {word} %count, ptr %workspace) #0 {{
%address = ptrtoint ptr %workspace to {word}
%negative = sub {word} 0, %address
%gap = and {word} %negative, {ALIGNMENT - 1}
%arena = getelementptr i8, ptr %workspace, {word} %gap
%status = call i32 @{ENTRY}(ptr @constants, ptr %arena, {word} %count, {tensors})
ret i32 %status
}}"""


def _header(model: Model, program: Program, name: str, target: str) -> str:
    prefix, size = name.upper(), program.arena_bytes + program.thread_bytes + ALIGNMENT
    several = len(model.outputs) > 1
    tensors = {"input": model.input.source_shape} | {
        f"output{k if several else ''}": output.source_shape
        for k, output in enumerate(model.outputs)
    }
    lines = ["/* The floats in one sample, in row-major order. */"]
    lines += [
        f"#define {prefix}_{tensor.upper()}_SIZE {math.prod(shape)} /* shape {list(shape)} */"
        for tensor, shape in tensors.items()
    ]
    lines += [
        "",
        f"#define {prefix}_WORKSPACE_BYTES {size}",
    ]
    if pixels := model.preprocessing:
        colours = max(len(pixels.mean), len(pixels.std))
        mean, std = (
            ", ".join(map(repr, values * (colours // len(values))))
            for values in (pixels.mean, pixels.std)
        )
        lines += [
            "",
            "/* An input is (pixel * PIXEL_SCALE - MEAN[colour]) / STD[colour], in double.",
            "   A list of one holds for every colour. */",
            f"#define {prefix}_PIXEL_SCALE {pixels.pixel_scale!r}",
            f"#define {prefix}_MEAN {{{mean}}}",
            f"#define {prefix}_STD {{{std}}}",
        ]
    if model.classes:
        names = "".join(f"    {string_literal(label)}, \\\n" for label in model.classes)
        lines += ["", f"#define {prefix}_CLASSES {{ \\\n{names}}}"]
    constants = "\n".join(lines)
    outputs = "".join(f"float *{tensor}, " for tensor in list(tensors)[1:])
    return f"""\
/* Made by bitmill for {target}, from the model with SHA-256
   {model.digest}.
   It needs {TARGETS[target].needs}. */
#ifndef {prefix}_BITMILL_H
#define {prefix}_BITMILL_H

#include <stddef.h>

{constants}

#ifdef __cplusplus
extern "C" {{
#endif

/* Runs `count` samples, which lie one after another in each array. Returns 0, or 1 if an input was
   NaN or infinite, when the outputs mean nothing. `workspace` is {prefix}_WORKSPACE_BYTES of any
   content and alignment. Threads may call this at once, each with its own workspace. */
int {name}_run(const float *input, {outputs}size_t count, void *workspace);

#ifdef __cplusplus
}}
#endif

#endif
"""
