"""``bitmill_pynq.py``: the driver's two modules as one file, with a design and models filled in."""

import base64
import json
import pprint
import re
import zlib
from collections.abc import Sequence
from importlib import resources
from itertools import accumulate
from typing import Any

from bitmill.batches import Layout, pixel_values
from bitmill.model import INPUT, Model
from bitmill_boards.board import Board
from bitmill_hw import registers
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.design import Design


def settings(board: Board, design: Design) -> dict[str, Any]:
    """Return what the driver's `Accelerator` must know."""
    return {
        "clock_mhz": board.clock_mhz,
        "design": design.hash,
        "memory_bytes": design.program_limit * design.bus_bits // 8 * design.has_axi_master,
        "registers": {register.name: register.value for register in registers.Register},
        "commands": {name: 1 << field.offset for name, field in registers.COMMAND},
        "status": {name: 1 << field.offset for name, field in registers.STATUS},
    }


def driver_file(board: Board, design: Design, models: Sequence[Model]) -> str:
    driver, network = (
        resources.files(__package__).joinpath(name).read_text()
        for name in ("pynq_driver.py", "pynq_network.py")
    )
    known = pprint.pformat(settings(board, design), sort_dicts=False, width=100)
    held = "".join(f"    {json.dumps(_described(model, design))!r},\n" for model in models)
    network = re.sub(r"from bitmill_boards.*\n", "", network)
    driver = driver.replace("Any] = {}\n", f"Any] = {known}\n", 1)
    return f"{driver}\n\n" + network.replace("[str] = []\n", f"[str] = [\n{held}]\n", 1)


def _described(model: Model, design: Design) -> dict[str, Any]:
    """Return what the driver's `Network` must know, as plain values."""
    program, edge, layout = compile_model(model, design), model.input, Layout.of(model.input)
    sizes = [packed.size // program.batch for packed in program.outputs.values()]
    starts = dict(zip(program.outputs, accumulate(sizes, initial=0), strict=False))
    pixels: dict[str, Any] | None = None
    if model.preprocessing:
        pixels = {"shape": layout.shape, "channels_first": layout.channels_first}
        pixels["values"] = pixel_values(model).tolist()
    return {
        "classes": model.classes,
        "tag": program.tag,
        "registers": {"ENTRY": program.addresses[0], "STOP": program.addresses[-1]},
        "batch": program.batch,
        "most_batches": (1 << registers.BATCH_BITS) - 1,
        "cycles": int(program.cycles()),
        "pixels": pixels,
        "input": {
            **edge.model_dump(include={"source_shape", "shape", "channels_last"}),
            "multiplier": None if edge.multiplier is None else edge.multiplier.tolist(),
            "levels": None if edge.levels is None else edge.levels.tolist(),
            "low": edge.encoding.low,
            "high": edge.encoding.high,
            "bits": program.inputs[INPUT].format.bits,
            "bytes": program.inputs[INPUT].size // program.batch,
        },
        "output_bytes": sum(sizes),
        "outputs": [
            {
                **output.model_dump(exclude={"layer", "scale", "bias"}),
                "scale": output.scale.tolist(),
                "bias": output.bias.tolist(),
                "shape": model.types[output.layer].shape,
                "start": starts[output.layer],
                "bits": program.outputs[output.layer].format.bits,
            }
            for output in model.outputs
        ],
        "streams": [base64.b64encode(zlib.compress(x)).decode() for x in program.streams.values()],
    }
