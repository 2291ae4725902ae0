"""The part of PYNQ that the driver uses, as strict as the board. It needs only NumPy.

The fabric is a simulator, behind the socket that BITMILL_FABRIC names. A buffer has a cached side
and a physical one, a channel must be started and idle, and the core's memory must be allocated.
"""

import os
from multiprocessing.connection import Client
from types import SimpleNamespace

import numpy as np

COMMAND, STATUS, MEMORY_BASE, IDENTITY = 0x0C, 0x10, 0x28, 0x3C
_buffers = {}


Clocks = SimpleNamespace(fclk0_mhz=62.5)
"""PYNQ applies the dividers that Vivado chose for another PLL."""


class Buffer(np.ndarray):
    def __enter__(self):
        return self

    def flush(self):
        self.physical[:] = self

    def invalidate(self):
        self[:] = self.physical

    def freebuffer(self, *_):
        del _buffers[self.physical_address]

    __exit__ = freebuffer


def allocate(shape, dtype):
    buffer = np.zeros(shape, dtype).view(Buffer)
    buffer.physical = np.full(shape, 0xA5, dtype)
    buffer.physical_address = max([0x1000_0000, *_buffers]) + (1 << 26)
    _buffers[buffer.physical_address] = buffer
    return buffer


class Channel:
    def __init__(self, moves):
        self.moves, self.running, self.idle, self.first = moves, True, False, True

    def start(self):
        self.running, self.idle, self.first = True, False, True

    def transfer(self, array, start=0, nbytes=0):
        if not self.running or not (self.idle or self.first):
            raise RuntimeError("DMA channel not started, or not idle")
        self.first = self.idle = False
        self.moves(array, start, nbytes or array.nbytes - start)


class Overlay:
    """A job runs once the driver has polled it for a while without sending more."""

    def __init__(self, path):
        print("a library that prints")
        with open(path) as bitstream, open(path.replace(".bit", ".hwh")):  # noqa: PTH123
            self.identity = int(bitstream.read())
        self.fabric = Client(os.environ["BITMILL_FABRIC"])
        self.command = self.sink = self.base = None
        self.data, self.received, self.polls = b"", 0, 0
        self.core = SimpleNamespace(read=self.read, write=self.write)
        self.dma = SimpleNamespace(
            sendchannel=Channel(self.send), recvchannel=Channel(self.listen), write=self.reset_dma,
            read=lambda address: {0: 0, 0x58: self.received}[address],
        )  # fmt: skip

    def call(self, *request):
        self.fabric.send(request)
        return self.fabric.recv()

    def reset_dma(self, address, value):
        self.dma.sendchannel.running = self.dma.recvchannel.running = False

    def send(self, source, start, size):
        source.flush()
        self.data += source.physical[start : start + size].tobytes()
        self.polls, self.dma.sendchannel.idle = 0, True

    def listen(self, sink, start, size):
        self.sink = sink

    def write(self, address, value):
        if address == MEMORY_BASE:
            self.base = value
            self.call("write", address, 0)  # the simulator's memory begins at 0
        elif address == COMMAND and value & 0b11:
            assert Clocks.fclk0_mhz == 100, "the fabric's clock was never set"
            assert self.base is None or len(_buffers[self.base]) >= self.call("memory_bytes")
            self.command, self.data, self.polls = value, b"", 0
        else:
            self.call("write", address, value)

    def read(self, address):
        if address == IDENTITY:
            return self.identity
        if self.command and address == STATUS:
            self.polls += 1
            if self.polls < 3:
                return 1
            output = self.call("exchange", self.command, self.data, 0, 1_000_000)
            self.command, self.received = None, len(output)
            if output:
                self.sink.physical[: len(output)] = np.frombuffer(output, np.uint8)
                self.dma.recvchannel.idle = True
        return self.call("read", address)
