"""The accelerator inside an Amaranth design of your own: here, with a FIFO on its output.

Usage: python in_amaranth.py DESIGN > soc.v
"""

import sys

from amaranth import Cat, Module
from amaranth.lib import fifo, wiring
from amaranth.lib.wiring import Out

from bitmill_hw import Accelerator, Design
from bitmill_hw.verilog import convert


class Soc(wiring.Component):
    def __init__(self, design):
        self.core = Accelerator(design)
        members = dict(self.core.signature.members)
        super().__init__(members | {"waiting": Out(range(513))})

    def elaborate(self, platform):
        m = Module()
        m.submodules.core = core = self.core
        wiring.connect(m, wiring.flipped(self.s_axi), core.s_axi)
        wiring.connect(m, wiring.flipped(self.s_axis), core.s_axis)
        if "m_axi" in self.signature.members:
            wiring.connect(m, core.m_axi, wiring.flipped(self.m_axi))

        # The core stalls while its output is not taken, so a slow reader gains from a buffer.
        source, sink = core.m_axis, self.m_axis
        m.submodules.queue = queue = fifo.SyncFIFOBuffered(width=len(sink.tdata) + 1, depth=512)
        m.d.comb += [
            queue.w_data.eq(Cat(source.tdata, source.tlast)),
            queue.w_en.eq(source.tvalid),
            source.tready.eq(queue.w_rdy),
            Cat(sink.tdata, sink.tlast).eq(queue.r_data),
            sink.tvalid.eq(queue.r_rdy),
            queue.r_en.eq(sink.tready),
            self.waiting.eq(queue.level),
            self.interrupt.eq(core.interrupt),
        ]
        return m


if __name__ == "__main__":
    print(convert(Soc(Design.load(sys.argv[1])), "soc"))
