"""Amaranth's netlist as Verilog that a linter accepts: the same logic, with every width spelt out.

Amaranth trims each operand to its significant bits and leaves Verilog to extend it again, which
linters take for a mistake.
"""

import re

from amaranth.back import verilog

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SUMS = ("add", "sub")
_SHIFTS = ("shl", "shr", "sshr", "shift", "neg")
_CELL = re.compile(
    rf"^  cell \$({'|'.join(_COMPARISONS + _SUMS + _SHIFTS)}) (\S+)\n(.*?)^  end\n", re.M | re.S
)
_CHUNK = re.compile(r"\d+'(?P<constant>[01])[01]*|(?P<wire>[\\$]\S+) \[(?P<top>\d+)[\d:]*\]")
_BIT = r"(?:\\\S+ |\w+ ?)(?:\[\d+\])?"


def clean_verilog(rtlil: str) -> str:
    """Return Verilog for the RTLIL that Amaranth gives with ``emit_src=False``."""
    text = verilog._convert_rtlil_text(_CELL.sub(_with_matching_widths, rtlil))
    text = re.sub(r"(?m)^(?: *\(\*.*\*\)\n)* *wire (?:signed )?\[-1:0\] .*\n", "", text)
    text = re.sub(r"(?m)^( *assign .* = )! (.*);$", r"\1\2 == 0;", text)
    text = re.sub(rf"(?<= )({_BIT}), (?:\1, ){{2,}}", _as_replication, text)
    return _with_defaults(text)


def _with_matching_widths(cell: re.Match[str]) -> str:
    kind, name, body = cell.groups()
    parameters = dict(re.findall(r"parameter \\(\w+) (.*)", body))
    ports = dict(re.findall(r"connect \\(\w+) (.*)", body))
    widths = {port: int(parameters[f"{port}_WIDTH"]) for port in ports}
    if kind in _SHIFTS:
        kind = "shr" if kind == "shift" else kind  # the same, but Yosys would trim it again
        wanted = dict.fromkeys("AY", max(widths["A"], widths["Y"]))
    else:
        # A sum may have one more bit than its operands, for the carry.
        wanted = dict.fromkeys("AB", max(1, widths["A"], widths["B"], widths["Y"] - 1))
    spare = ""
    for port, width in wanted.items():
        if not (extra := width - widths[port]):
            continue
        if port == "Y":
            spare, padding = f"  wire width {extra} {name}_spare\n", f"{name}_spare"
        elif int(parameters[f"{port}_SIGNED"]):
            padding = " ".join([_sign_bit(ports[port])] * extra)
        else:
            padding = f"{extra}'{'0' * extra}"
        ports[port], parameters[f"{port}_WIDTH"] = f"{{ {padding} {ports[port]} }}", str(width)
    lines = [f"    parameter \\{key} {value}\n" for key, value in parameters.items()]
    lines += [f"    connect \\{port} {signal}\n" for port, signal in ports.items()]
    return f"{spare}  cell ${kind} {name}\n{''.join(lines)}  end\n"


def _sign_bit(signal: str) -> str:
    first = _CHUNK.search(signal)
    assert first, signal
    return f"1'{first['constant']}" if first["constant"] else f"{first['wire']} [{first['top']}]"


def _as_replication(copies: re.Match[str]) -> str:
    return f"{{{copies[0].count(', ')}{{{copies[1]}}}}}, "


def _with_defaults(text: str) -> str:
    """Give each case statement a default. Its signals have been assigned already."""
    lines, has_default = [], []
    for line in text.splitlines(keepends=True):
        statement = line.strip()
        if statement.startswith("casez ("):
            has_default.append(False)
        elif statement.startswith("default:"):
            has_default[-1] = True
        elif statement == "endcase" and not has_default.pop():
            lines.append(line.replace("endcase", "  default: ;"))
        lines.append(line)
    return "".join(lines)
