"""The C header of an exported model. Its functions are in `templates/`."""

import math
from pathlib import Path
from string import Template

from bitmill import batches
from bitmill.cpu.codegen import team
from bitmill.cpu.codegen.memory import ALIGNMENT
from bitmill.cpu.codegen.program import Program
from bitmill.cpu.targets import TARGETS
from bitmill.cpu.workload import Workload
from bitmill.model import Model, Preprocessing
from bitmill.support.c_text import string_literal

_TEMPLATES = Path(__file__).parent / "templates"
_MOST_THREADS = 8


def _filled(template: str, **fields: object) -> str:
    return Template((_TEMPLATES / template).read_text("utf-8")).substitute(fields)


def header(model: Model, program: Program, name: str, target: str) -> str:
    prefix, (triple, isa, check) = name.upper(), TARGETS[target]
    outputs = [f"output{k if len(model.outputs) > 1 else ''}" for k in range(len(model.outputs))]
    shapes = [model.input.source_shape, *(edge.source_shape for edge in model.outputs)]
    threads = Workload.of(model, isa).threads(_MOST_THREADS)
    workspace = program.arena_bytes + threads * program.thread_bytes + ALIGNMENT
    lines = ["/* The floats in one sample, in row-major order. */"]
    lines += [
        f"#define {prefix}_{tensor.upper()}_SIZE {math.prod(shape)} /* shape {list(shape)} */"
        for tensor, shape in zip(["input", *outputs], shapes, strict=True)
    ]
    lines += ["", f"#define {prefix}_WORKSPACE_BYTES {workspace}"]
    lines += [f"#define {prefix}_MAX_THREADS {threads} /* more would not make it faster */"]
    names = {
        "name": name,
        "NAME": prefix,
        "outputs": ", ".join(f"float *{output}" for output in outputs),
        "output_names": ", ".join(outputs),
    }
    images = "\n"
    if pixels := model.preprocessing:
        lines += _normalization(pixels, prefix)
        layout = batches.Layout.of(model.input)
        height, width, colours = layout.shape
        if layout.picture and {len(pixels.mean), len(pixels.std)} <= {1, colours}:
            sizes = {"WIDTH": width, "HEIGHT": height, "COLOURS": colours}
            lines += [f"#define {prefix}_{size} {value}" for size, value in sizes.items()]
            planar = f"colour * {width * height} + position"
            element = planar if layout.channels_first else f"position * {colours} + colour"
            images = _filled("image.h.in", **names, element=element)
    if model.classes:
        labels = "".join(f"    {string_literal(label)}, \\\n" for label in model.classes)
        lines += ["", f"#define {prefix}_CLASSES {{ \\\n{labels}}}"]
    return _filled(
        "model.h.in",
        **names,
        target=target,
        digest=model.digest,
        needs=check.needs,
        includes=check.includes,
        supported=check.body,
        constants="\n".join(lines),
        underscore="_" * ("apple" in triple),
        team_words=team.block_bytes(threads) // 4,
        output_fields=", ".join(f"*{output}" for output in outputs),
        job_outputs=", ".join(f"job->{output}" for output in outputs),
        images=images,
    )


def _normalization(pixels: Preprocessing, prefix: str) -> list[str]:
    colours = max(len(pixels.mean), len(pixels.std))
    mean, std = (
        ", ".join(map(repr, values * (colours // len(values))))
        for values in (pixels.mean, pixels.std)
    )
    crop = f"#define {prefix}_CROP {pixels.crop!r} /* the share of a photo's centre that is kept */"
    return [
        "",
        "/* An input is (pixel * PIXEL_SCALE - MEAN[colour]) / STD[colour], in double.",
        "   A list of one holds for every colour. */",
        f"#define {prefix}_PIXEL_SCALE {pixels.pixel_scale!r}",
        f"#define {prefix}_MEAN {{{mean}}}",
        f"#define {prefix}_STD {{{std}}}",
        *([crop] if pixels.crop else []),
    ]
