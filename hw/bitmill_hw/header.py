"""The C header of a compiled model: its constants and tables, then the functions that use them."""

import math
from collections.abc import Iterable
from importlib import resources
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from bitmill.batches import Layout
from bitmill.model import INPUT, Model, Output
from bitmill.support.c_text import string_literal
from bitmill_hw import registers
from bitmill_hw.compiler.program import Program
from bitmill_hw.frame import Memory
from bitmill_hw.integer_edges import PixelCodes, fixed_point, score_shift
from bitmill_hw.naming import DEFAULT_NAME, renamed


def c_header(model: Model, program: Program, name: str = DEFAULT_NAME) -> str:
    """C99 that is also C++. No name from the model gets into it but the classes, as strings."""
    tables = [*_constants(model, program), *_pixels(model), *_outputs(model, program)]
    for key, stream in program.streams.items():
        beats = np.frombuffer(stream, f"<u{program.design.bus_bits // 8}").tolist()
        tables.append(_table("bitmill_word", key, (f"{beat:#x}u" for beat in beats)))
    if model.classes:
        tables.append(_table("char *const", "classes", ["@classes"]))
    text = _template("model").replace("@integers", _template("integers"))
    text = text.replace("@floats\n", _template("floats"))
    text = text.replace("@float_tables", "\n".join(_float_tables(model)))
    text = renamed(text.replace("@tables", "\n".join(tables)), name)
    # They come last, so that none of them is renamed.
    return text.replace("@classes", ",\n  ".join(map(string_literal, model.classes or ())))


def litex_header(core: str, name: str) -> str:
    """Return the driver of the header `name`, for the core that a LiteX SoC knows as `core`."""
    text = renamed(_template("litex"), name)
    return text.replace("@core", core.lower()).replace("@CORE", core.upper())


def _template(name: str) -> str:
    return resources.files("bitmill_hw").joinpath("templates", f"{name}.h.in").read_text()


def _constants(model: Model, program: Program) -> list[str]:
    design, word_bytes, edge = program.design, program.design.bus_bits // 8, model.input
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
        "INPUT_SIZE": edge.type.size,
        "INPUT_CHANNELS": edge.shape[0],
        # Where the source's last axis moves to the front, this is its length.
        "INPUT_INTERLEAVE": edge.source_shape[-1] if edge.channels_last else 1,
        "INPUT_BITS": program.inputs[INPUT].format.bits,
        "INPUT_WORDS": program.inputs[INPUT].size // word_bytes,
        "OUTPUTS": len(model.outputs),
        "OUTPUT_SIZE": sum(model.types[output.layer].size for output in model.outputs),
        "OUTPUT_WORDS": sum(packed.size for packed in program.outputs.values()) // word_bytes,
        "CLASSES": len(model.classes or ()),
    }
    return [
        *(f"#define BITMILL_{name} {value:#x}u" for name, value in constants.items()),
        *(f"#define BITMILL_{name} {value}u" for name, value in sizes.items()),
        f"\ntypedef uint{design.bus_bits}_t bitmill_word;\n",
    ]


def _pixels(model: Model) -> list[str]:
    layout, rule = Layout.of(model.input), model.preprocessing
    if rule is None or not {len(rule.mean), len(rule.std)} <= {1, layout.shape[2]}:
        return []
    pixels = PixelCodes.of(model)
    sizes = dict(zip(("HEIGHT", "WIDTH", "COLOURS"), layout.shape, strict=True))
    sizes |= {"PIXELS_IN_ORDER": pixels.in_order, "PIXELS_IN_PLANES": layout.channels_first}
    index_type = np.min_scalar_type(pixels.tables.max())
    return [
        *(f"#define BITMILL_{name} {value:d}u" for name, value in sizes.items()),
        _table("uint8_t", "pixel_codes", map(str, pixels.codes.ravel().tolist())),
        _table(f"{index_type}_t", "pixel_tables", map(str, pixels.tables.tolist())),
    ]


def _outputs(model: Model, program: Program) -> list[str]:
    word_bytes, shift = program.design.bus_bits // 8, score_shift(model)
    # Only a model with one output has several samples in a batch, so each sample's words adjoin.
    words = [packed.size // word_bytes // program.batch for packed in program.outputs.values()]
    first_words = dict(zip(program.outputs, accumulate(words, initial=0), strict=False))
    lines, entries = [f"#define BITMILL_SCORE_SHIFT ({shift})"], []
    for index, output in enumerate(model.outputs):
        tables = {f"fixed_scale{index}": output.scale, f"fixed_bias{index}": output.bias}
        lines += [_table("int64_t", x, map(str, fixed_point(y, shift))) for x, y in tables.items()]
        channels, height, width = model.types[output.layer].shape
        fields = (
            *(first_words[output.layer], program.outputs[output.layer].format.bits),
            *(channels, height * width, int(output.channels_last)),
            *(f"bitmill_{name}" for name in tables),
        )
        entries.append(_structure(fields))
    return [*lines, _table("bitmill_output", "outputs", entries)]


def _float_tables(model: Model) -> list[str]:
    edge = model.input
    table = edge.levels if edge.multiplier is None else edge.multiplier
    assert table is not None
    constants = {
        "LEVELS": edge.encoding.count - 1 if edge.multiplier is None else 0,
        "LOW": f"({edge.encoding.low})",
        "HIGH": edge.encoding.high,
    }
    lines = [f"#define BITMILL_INPUT_{name} {value}" for name, value in constants.items()]
    lines.append(_table("float", "quantizer", _floats(table)))
    entries = []
    for index, output in enumerate(model.outputs):
        tables = {f"scale{index}": output.scale, f"bias{index}": output.bias}
        lines += [_table("float", name, _floats(values)) for name, values in tables.items()]
        entries.append(_structure([*(f"bitmill_{name}" for name in tables), *_ending(output)]))
    return [*lines, _table("bitmill_ending", "endings", entries)]


def _ending(output: Output) -> list[object]:
    """Return the fields of ``bitmill_ending`` from `activation` on."""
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
    """Spell floats in hexadecimal, which is exact."""
    return [
        f"{value.hex()}f".replace("inff", "INFINITY").replace("0000000p", "p")
        for value in values.ravel().tolist()
    ]


def _structure(fields: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _table(kind: str, name: str, entries: Iterable[str]) -> str:
    entries = list(entries)
    count = max(1, 96 // (max(map(len, entries)) + 2))
    rows = (", ".join(entries[start : start + count]) for start in range(0, len(entries), count))
    return f"static const {kind} bitmill_{name}[] = {{\n  " + ",\n  ".join(rows) + "\n};"
