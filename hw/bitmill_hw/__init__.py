"""The accelerator: its parameters, gateware, compiler, cost model and driver."""

from typing import TYPE_CHECKING

from bitmill.support import lazy

if TYPE_CHECKING:
    from bitmill_hw.accelerator import Accelerator
    from bitmill_hw.budget import Budget
    from bitmill_hw.compiler.program import Program, compile_model
    from bitmill_hw.design import Array, Design
    from bitmill_hw.export import compile_to
    from bitmill_hw.folder import generate
    from bitmill_hw.performance import predict
    from bitmill_hw.sizing import size_design

__all__ = [
    "Accelerator", "Array", "Budget", "Design", "Program", "compile_model", "compile_to",
    "generate", "predict", "size_design",
]  # fmt: skip

__getattr__ = lazy.attributes(
    __name__,
    {
        "Accelerator": ".accelerator",
        "Array": ".design",
        "Budget": ".budget",
        "Design": ".design",
        "Program": ".compiler.program",
        "compile_model": ".compiler.program",
        "compile_to": ".export",
        "generate": ".folder",
        "predict": ".performance",
        "size_design": ".sizing",
    },
)
