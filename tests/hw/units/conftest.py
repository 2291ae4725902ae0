import numpy as np
import pytest
from amaranth import Module
from amaranth.lib.memory import Memory

from bitmill_hw.units import backing, memory, multiplier, pipeline


def _two_ports(m, depth, ports):
    bits, part_bits = ports["p_WIDTH"], ports["p_PART_BITS"]
    for part, start in enumerate(range(0, bits, part_bits)):
        span = slice(start, min(bits, start + part_bits))
        m.submodules[f"part{part}"] = ram = Memory(shape=span.stop - start, depth=depth, init=[])
        read, write = ram.read_port(), ram.write_port()
        m.d.comb += [
            read.addr.eq(ports["i_read_address"]),
            ports["o_read_data"][span].eq(read.data),
            write.addr.eq(ports["i_write_address"]),
            write.data.eq(ports["i_write_data"][span]),
            write.en.eq(ports["i_write_enable"][part]),
        ]


def _one_port(m, depth, ports):
    m.submodules.ram = ram = Memory(shape=ports["p_WIDTH"], depth=depth, init=[])
    read, write = ram.read_port(), ram.write_port()
    m.d.comb += [
        read.addr.eq(ports["i_address"]),
        read.en.eq(ports["i_enable"] & ~ports["i_write"]),
        ports["o_read_data"].eq(read.data),
        write.addr.eq(ports["i_address"]),
        write.data.eq(ports["i_write_data"]),
        write.en.eq(ports["i_enable"] & ports["i_write"]),
    ]


@pytest.fixture(autouse=True)
def behavioural_cells(monkeypatch):
    """Amaranth's simulator cannot run the Verilog ones."""

    def instantiate(m, module, name, depth, **ports):
        m.submodules[name] = ram = Module()
        {"bitmill_ram": _two_ports, "bitmill_single_port_ram": _one_port}[module](ram, depth, ports)

    for user in memory, backing:
        monkeypatch.setattr(user, "instantiate", instantiate)
    monkeypatch.setattr(multiplier, "own_register", pipeline.delay)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
