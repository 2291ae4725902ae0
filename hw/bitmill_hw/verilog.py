"""A design as one self-contained Verilog file."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import amaranth
from amaranth import Value
from amaranth.back import rtlil
from amaranth.lib import data

from bitmill.support import files
from bitmill_hw import isa
from bitmill_hw.accelerator import Accelerator
from bitmill_hw.collector import collecting_rarely
from bitmill_hw.design import Design
from bitmill_hw.lint import clean_verilog
from bitmill_hw.naming import renamed
from bitmill_hw.units import CELLS

TOP = "bitmill_accelerator"

_SHAPING_FILES = (
    "accelerator.py", "design.py", "fabric.py", "frame.py", "isa.py", "registers.py", "verilog.py",
    "lint.py",
)  # fmt: skip
_CPP_WORD = r"""  // Some C++ compilers reserve this name, so Verilator would rename it in C++.
  /* verilator lint_off SYMRSVDWORD */
\g<0>  /* verilator lint_on SYMRSVDWORD */
"""


@collecting_rarely()
def convert(component: Any, name: str) -> str:
    """Return Verilog for a component, with ports named as AXI tools expect: ``s_axi_awaddr``."""
    ports = [
        ("_".join(map(str, path)), Value.cast(value), None)
        for path, _, value in component.signature.flatten(component)
    ]
    text = clean_verilog(rtlil.convert(component, name=name, ports=ports, emit_src=False))
    # Yosys 0.71 takes a wire named \x[1] for bit 1 of x, and leaves that bit undriven.
    text = re.sub(r"\\\S+", lambda name: name[0].replace("[", ".").replace("]", ""), text)
    # Simulators leave names that start with an underscore out of a trace.
    text = re.sub(r"\\\$(\d+\w*) ", r"_\1 ", text)
    text = re.sub(r"\\\$auto\$\S+\$(\d+) ", r"_auto\1 ", text)
    text = re.sub(r"(?m)^  output interrupt;\n", _CPP_WORD, text, count=1)
    # A module that nothing uses would count as a second top level.
    cells = re.finditer(r"(?ms).*?^module (\w+).*?^endmodule\n", CELLS.read_text())
    return text + "".join(f"\n{x[0].lstrip()}" for x in cells if f"  {x[1]} " in text)


def accelerator_verilog(design: Design) -> bytes:
    """Return a design's Verilog, which is the same on every machine.

    It is kept in the user's cache.
    """
    digest = hashlib.sha256(f"{design.model_dump_json()} {amaranth.__version__}".encode())
    for source in sorted(Path(__file__).parent.glob("**/*.*")):
        if source.parent.name == "units" or source.name in _SHAPING_FILES:
            digest.update(source.read_bytes())
    path = files.cache_folder("verilog") / f"{digest.hexdigest()[:24]}.v"
    if (text := files.recall(path)) is None:
        header = f"// bitmill design {design.hash:08x}: array {design.array}\n"
        header += f"// bitmill instructions {instruction_hash(design):08x}\n"
        text = (header + _with_width_check(convert(Accelerator(design), TOP), design)).encode()
        files.keep(path, text)
    return renamed(text.decode(), design.name).encode()


def _with_width_check(text: str, design: Design) -> str:
    """Add a parameter that fails elaboration. Ports of the wrong width only draw a warning."""
    check = (
        f"  parameter BUS_BITS = {design.bus_bits};\n"
        f"  generate if (BUS_BITS != {design.bus_bits}) begin : wrong_width\n"
        f"    this_core_has_{design.bus_bits}_bit_streams mismatch ();\n"
        "  end endgenerate\n"
    )
    return re.sub(rf"module {TOP}\([^;]*;\n", lambda header: header[0] + check, text, count=1)


def instruction_hash(design: Design) -> int:
    """Return 32 bits that follow the layout of a design's instructions and tables."""

    def fields(layout: data.Layout) -> Iterator[object]:
        for name, field in layout:
            inner = list(fields(field.shape)) if isinstance(field.shape, data.Layout) else []
            yield name, field.offset, field.width, inner

    machine = isa.machine(design)
    layouts = {engine.name: list(fields(x)) for engine, x in machine.instructions.items()}
    tables = {memory.name: sections for memory, sections in machine.tables.items()}
    text = json.dumps([layouts, tables], sort_keys=True)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])


def stated_hash(text: bytes, of: Literal["design", "instructions"] = "design") -> int | None:
    """Return the hash that a Verilog file states for its design, or for its instructions."""
    found = re.search(rb"// bitmill %b ([0-9a-f]{8})" % of.encode(), text)
    return int(found[1], 16) if found else None
