"""A design as one self-contained Verilog file."""

import hashlib
import re
from pathlib import Path
from typing import Any

import amaranth
from amaranth import Value
from amaranth.back import verilog

from bitmill import files
from bitmill_hw.accelerator import Accelerator
from bitmill_hw.design import Design
from bitmill_hw.units import CELLS

TOP = "bitmill_accelerator"

_SHAPING_FILES = (
    "accelerator.py", "design.py", "fabric.py", "frame.py", "isa.py", "registers.py", "verilog.py",
)  # fmt: skip


def convert(component: Any, name: str) -> str:
    """Verilog for a component, with ports named as AXI tools expect: ``s_axi_awaddr``."""
    ports = [
        ("_".join(map(str, path)), Value.cast(value), None)
        for path, _, value in component.signature.flatten(component)
    ]
    text = verilog.convert(component, name=name, ports=ports, emit_src=False)
    # Yosys 0.71 takes a wire named \x[1] for bit 1 of x, and leaves that bit undriven.
    text = re.sub(r"\\\S+", lambda name: name[0].replace("[", ".").replace("]", ""), text)
    # Simulators leave names that start with an underscore out of a trace.
    text = re.sub(r"\\\$(\d+) ", r"_\1 ", text)
    return f"{text}\n{CELLS.read_text()}"


def accelerator_verilog(design: Design) -> bytes:
    """The same bytes on every machine. They are kept in the user's cache."""
    digest = hashlib.sha256(f"{design.model_dump_json()} {amaranth.__version__}".encode())
    for source in sorted(Path(__file__).parent.glob("**/*.*")):
        if source.parent.name == "units" or source.name in _SHAPING_FILES:
            digest.update(source.read_bytes())
    path = files.cache_folder("verilog") / f"{digest.hexdigest()[:24]}.v"
    if (text := files.recall(path)) is None:
        header = f"// bitmill design {design.hash:08x}: array {design.array}\n"
        text = (header + _with_width_check(convert(Accelerator(design), TOP), design)).encode()
        files.keep(path, text)
    return text


def _with_width_check(text: str, design: Design) -> str:
    """Add a parameter that fails elaboration. Ports of the wrong width only draw a warning."""
    check = (
        f"  parameter BUS_BITS = {design.bus_bits};\n"
        f"  generate if (BUS_BITS != {design.bus_bits}) begin : wrong_width\n"
        f"    this_core_has_{design.bus_bits}_bit_streams mismatch ();\n"
        "  end endgenerate\n"
    )
    return re.sub(rf"module {TOP}\([^;]*;\n", lambda header: header[0] + check, text, count=1)


def stated_hash(text: bytes) -> int | None:
    """The design that a Verilog file says it was made from."""
    found = re.search(rb"// bitmill design ([0-9a-f]{8})", text)
    return int(found[1], 16) if found else None
