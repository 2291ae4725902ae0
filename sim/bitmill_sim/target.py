"""The design that a simulation runs on: the user's folder, or one sized for the occasion."""

from pathlib import Path

from bitmill.model import Model
from bitmill_hw.compiler.excerpts import loading_any_tensor
from bitmill_hw.compiler.program import Program, compile_model
from bitmill_hw.design import Array, Design
from bitmill_hw.folder import compile_for_folder, read_verilog
from bitmill_hw.sizing import size_design
from bitmill_hw.verilog import accelerator_verilog

DesignSource = str | Path | Design | None

_QUICK_ARRAY = Array(rows=2, columns=32, lanes=64)
"""The default array is quick to build. Its two rows share the cost of simulating the control."""


def prepare(model: Model, design: DesignSource, layer: str | None = None) -> tuple[Program, bytes]:
    """Return the model's program, and the Verilog to run it on."""
    if isinstance(design, str | Path):
        parameters = Design.load(design)
        return compile_for_folder(model, parameters, design, layer), read_verilog(
            parameters, design
        )
    parameters = design or size_design([model], _QUICK_ARRAY)
    if layer and not design:
        parameters = loading_any_tensor(parameters)
    return compile_model(model, parameters, layer), accelerator_verilog(parameters)
