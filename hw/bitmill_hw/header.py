"""The C header of a compiled model: its constants and tables, then the functions that use them."""

import math
from collections.abc import Iterable
from importlib import resources
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from bitmill.model import INPUT, Input, Model, Output
from bitmill.support.c_text import string_literal
from bitmill_hw import registers
from bitmill_hw.compiler.program import Program
from bitmill_hw.frame import Memory
from bitmill_hw.naming import DEFAULT_NAME, renamed


def c_header(model: Model, program: Program, name: str = DEFAULT_NAME) -> str:
    """C99 that is also C++. No name from the model gets into it but the classes, as strings."""
    design, word_bytes = program.design, program.design.bus_bits // 8
    # Only a model with one output has several samples in a batch, so each sample's words adjoin.
    words = [packed.size // word_bytes // program.batch for packed in program.outputs.values()]
    first_words = dict(zip(program.outputs, accumulate(words, initial=0), strict=False))
    constants = {
        **{f"REGISTER_{register.name}": register.value for register in registers.Register},
        **{f"COMMAND_{name.upper()}": 1 << field.offset for name, field in registers.COMMAND},
        **{f"STATUS_{name.upper()}": 1 << field.offset for name, field in registers.STATUS},
        "IDENTITY": registers.IDENTITY,
        "DESIGN": design.hash,
        "MODEL": program.tag,
        "ENTRY": program.addresses[0],
        "STOP": program.addresses[-1],
    }
    sizes = {
        "BUS_BITS": design.bus_bits,
        "MEMORY_BYTES": program.words_used(Memory.BACKING) * word_bytes * design.has_axi_master,
        "BATCH": program.batch,
        "MOST_BATCHES": (1 << registers.BATCH_BITS) - 1,
        "INPUT_SIZE": model.input.type.size,
        "INPUT_BITS": program.inputs[INPUT].format.bits,
        "INPUT_WORDS": program.inputs[INPUT].size // word_bytes,
        "OUTPUTS": len(model.outputs),
        "OUTPUT_SIZE": sum(model.types[output.layer].size for output in model.outputs),
        "OUTPUT_WORDS": sum(words) * program.batch,
        "CLASSES": len(model.classes or ()),
    }
    lines = [f"#define BITMILL_{name} {value:#x}u" for name, value in constants.items()]
    lines += [f"#define BITMILL_{name} {value}u" for name, value in sizes.items()]
    lines += _input(model.input)
    lines += ["", f"typedef uint{design.bus_bits}_t bitmill_word;", ""]
    for key, stream in program.streams.items():
        beats = np.frombuffer(stream, f"<u{word_bytes}").tolist()
        lines.append(_table("bitmill_word", key, (f"{beat:#x}u" for beat in beats)))
    if model.classes:
        lines.append(_table("char *const", "classes", ["@classes"]))
    entries = []
    for index, output in enumerate(model.outputs):
        lines.append(_table("float", f"scale{index}", _floats(output.scale)))
        lines.append(_table("float", f"bias{index}", _floats(output.bias)))
        channels, height, width = model.types[output.layer].shape
        fields = (
            *(first_words[output.layer], program.outputs[output.layer].format.bits),
            *(channels, height * width, int(output.channels_last)),
            *(f"bitmill_scale{index}", f"bitmill_bias{index}", *_ending(output)),
        )
        entries.append(f"{{{', '.join(map(str, fields))}}}")
    lines.append(_table("bitmill_output", "outputs", entries))
    template = resources.files("bitmill_hw").joinpath("header.h.in").read_text()
    text = renamed(template.replace("@tables", "\n".join(lines)), name)
    # They come last, so that none of them is renamed.
    return text.replace("@classes", ",\n  ".join(map(string_literal, model.classes or ())))


def _input(edge: Input) -> list[str]:
    table = edge.levels if edge.multiplier is None else edge.multiplier
    assert table is not None
    constants = {
        "CHANNELS": edge.shape[0],
        "LEVELS": edge.encoding.count - 1 if edge.multiplier is None else 0,
        "LOW": f"({edge.encoding.low})",
        "HIGH": edge.encoding.high,
        # Where the source's last axis moves to the front, this is its length.
        "INTERLEAVE": edge.source_shape[-1] if edge.channels_last else 1,
    }
    return [
        *(f"#define BITMILL_INPUT_{name} {value}" for name, value in constants.items()),
        _table("float", "quantizer", _floats(table)),
    ]


def _ending(output: Output) -> list[object]:
    """The fields of ``bitmill_output`` from `activation` on."""
    from_axis = output.source_shape[-1 if output.axis is None else output.axis :] or (1,)
    rounding = output.rounding
    grid = (rounding.step, rounding.low, rounding.high) if rounding else (0, 0, 0)
    return [
        f"BITMILL_{output.activation.upper()}",
        from_axis[0],
        math.prod(from_axis[1:]),
        *_floats(np.array(grid, np.float32)),
    ]


def _floats(values: NDArray[np.float32]) -> list[str]:
    """In hexadecimal, which is exact."""
    return [
        f"{value.hex()}f".replace("inff", "INFINITY").replace("0000000p", "p")
        for value in values.ravel().tolist()
    ]


def _table(kind: str, name: str, entries: Iterable[str]) -> str:
    entries = list(entries)
    count = max(1, 96 // (max(map(len, entries)) + 2))
    rows = (", ".join(entries[start : start + count]) for start in range(0, len(entries), count))
    return f"static const {kind} bitmill_{name}[] = {{\n  " + ",\n  ".join(rows) + "\n};"
