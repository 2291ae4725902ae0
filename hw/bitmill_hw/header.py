"""The C header of a compiled model."""

import numpy as np

from bitmill.model import Model
from bitmill_hw import registers
from bitmill_hw.compiler.program import Program


def c_header(model: Model, program: Program) -> str:
    design = program.design
    constants = {
        **{f"REGISTER_{register.name}": register.value for register in registers.Register},
        **{f"COMMAND_{name.upper()}": 1 << field.offset for name, field in registers.COMMAND},
        **{f"STATUS_{name.upper()}": 1 << field.offset for name, field in registers.STATUS},
        "IDENTITY": registers.IDENTITY,
        "DESIGN": design.hash,
        "MODEL": program.tag,
        "ENTRY": program.addresses[0],
        "STOP": program.addresses[-1],
        "ROWS": design.array.rows,
        "INPUT_WORDS": sum(tensor.beats for tensor in program.job.inputs.values()),
        "OUTPUT_WORDS": sum(tensor.beats for tensor in program.job.outputs),
    }
    lines = ["#pragma once", "#include <stdint.h>", ""]
    lines += [f"#define BITMILL_{name} {value:#x}u" for name, value in constants.items()]
    for name, stream in program.streams.items():
        words = np.frombuffer(stream, f"<u{design.bus_bits // 8}").tolist()
        lines += ["", f"static const uint{design.bus_bits}_t bitmill_{name}[] = {{"]
        lines += [*(f"{word:#x}u," for word in words), "};"]
    return "\n".join(lines) + "\n"
