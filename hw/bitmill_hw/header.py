"""The C header of a compiled model: its constants and tables, then the functions that use them."""

from collections.abc import Iterable
from importlib import resources

import numpy as np
from numpy.typing import NDArray

from bitmill.c_text import string_literal
from bitmill.model import INPUT, Model, Output
from bitmill_hw import registers
from bitmill_hw.compiler.program import Program
from bitmill_hw.compiler.tensors import Tensor

_ACTIVATIONS = ("none", "softmax", "log_softmax")


def c_header(model: Model, program: Program) -> str:
    """C99 that is also C++. No name from the model gets into it but the classes, as strings."""
    design = program.design
    beats = [tensor.beats for tensor in program.job.outputs]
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
        "MEMORY_BYTES": program.backing_beats * design.bus_bits // 8 * design.has_axi_master,
        "BATCH": design.batch,
        "LANES": design.array.word_lanes,
        "WORD_BITS": design.beats(design.word_bits) * design.bus_bits,
        "MOST_BATCHES": (1 << registers.BATCH_BITS) - 1,
        "INPUT_SIZE": model.input.type.size,
        "INPUT_WORDS": program.job.inputs[INPUT].beats,
        "OUTPUTS": len(model.outputs),
        "OUTPUT_SIZE": sum(model.types[output.layer].size for output in model.outputs),
        "OUTPUT_WORDS": sum(beats),
        "CLASSES": len(model.classes or ()),
    }
    lines = [f"#define BITMILL_{name} {value:#x}u" for name, value in constants.items()]
    lines += [f"#define BITMILL_{name} {value}u" for name, value in sizes.items()]
    lines += ["", f"typedef uint{design.bus_bits}_t bitmill_word;", ""]
    for name, stream in program.streams.items():
        words = np.frombuffer(stream, f"<u{design.bus_bits // 8}").tolist()
        lines.append(_table("bitmill_word", name, (f"{word:#x}u" for word in words)))
    if model.classes:
        lines.append(_table("char *const", "classes", map(string_literal, model.classes)))
    lines += _input(model, program.job.inputs[INPUT])
    entries = []
    for index, output in enumerate(model.outputs):
        tensor = program.job.layers[output.layer]
        lines += [
            _table("uint32_t", f"places{index}", map(str, tensor.places)),
            _table("float", f"scale{index}", _floats(output.scale)),
            _table("float", f"bias{index}", _floats(output.bias)),
        ]
        start = sum(beats[: program.job.outputs.index(tensor)])
        entries.append(_output(index, output, tensor, start))
    lines.append(_table("bitmill_output", "outputs", entries))
    template = resources.files("bitmill_hw").joinpath("header.h.in").read_text()
    return template.replace("@tables", "\n".join(lines))


def _input(model: Model, tensor: Tensor) -> list[str]:
    edge, design = model.input, tensor.design
    packer = design.packer if tensor.packed else None
    table = edge.levels if edge.multiplier is None else edge.multiplier
    assert table is not None
    constants = {
        "INPUT_LEVELS": edge.encoding.count - 1 if edge.multiplier is None else 0,
        "INPUT_LOW": f"({edge.encoding.low})",
        "INPUT_HIGH": edge.encoding.high,
        "INPUT_STEP": edge.encoding.step,
        # Where the source's last axis moves to the front, this is its length.
        "INPUT_INTERLEAVE": edge.source_shape[-1] if edge.channels_last else 1,
        "PIXELS_A_WORD": 1 << design.pixel_shift if packer else 0,
        "PIXEL_BITS": packer.pixel_bits if packer else 0,
        "CHANNEL_BITS": packer.bits if packer else 0,
    }
    return [
        *(f"#define BITMILL_{name} {value}" for name, value in constants.items()),
        _table("uint32_t", "input_places", map(str, tensor.places)),
        _table("float", "quantizer", _floats(table)),
        f"static const bitmill_tensor bitmill_input = {_tensor(tensor, 'input_places')};",
    ]


def _tensor(tensor: Tensor, places: str) -> str:
    (channels, height, width), bundle = tensor.type.shape, tensor.bundle
    fields = (
        *(channels // bundle, height, width * bundle, bundle, tensor.height),
        *(tensor.planes, tensor.position_words, tensor.row_words),
    )
    return f"{{{', '.join(map(str, (*fields, tensor.low, tensor.halves)))}, bitmill_{places}}}"


def _output(index: int, output: Output, tensor: Tensor, start: int) -> str:
    fields = (
        _tensor(tensor, f"places{index}"),
        start,
        int(output.channels_last),
        _ACTIVATIONS.index(output.activation),
        output.source_shape[-1] if output.source_shape else 1,
        f"bitmill_scale{index}",
        f"bitmill_bias{index}",
    )
    return f"{{{', '.join(map(str, fields))}}}"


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
