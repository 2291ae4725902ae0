"""A board's top level around a stand-alone module: its source of frames, its flash and its LEDs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import wiring

from bitmill.errors import BitmillError
from bitmill_boards import families, sources, top
from bitmill_boards.board import Board
from bitmill_boards.links.gateware.uart import Receiver, Transmitter
from bitmill_boards.links.uart import bit_cycles
from bitmill_boards.memories.sdram import FAULTS_ADDRESS
from bitmill_boards.pins import Port
from bitmill_boards.standalone import module
from bitmill_boards.standalone.camera import Camera
from bitmill_boards.standalone.gateware.camera import FrontEnd
from bitmill_boards.standalone.gateware.intake import SHORTEST_QUEUE, Intake
from bitmill_boards.standalone.gateware.serial import Counter, Printer
from bitmill_boards.standalone.parameters import Standalone
from bitmill_hw.design import Design
from bitmill_hw.fabric import FABRICS, Area, Fabric, Ram

_CYCLES_A_SAMPLE = 4
"""More than a core takes, while it takes a frame steadily."""
_PAUSE_SECONDS = 0.02
_FASTEST_SENSOR_MHZ = 25


def camera_queue(standalone: Standalone, camera: Camera) -> int:
    """Return the pixels to hold so that none is lost, with the fastest pixel clock."""
    rows, columns, colours = standalone.format.shape
    down, across = camera.axes(standalone.format.shape)
    needed = _CYCLES_A_SAMPLE * colours / camera.pixel_bytes
    if not standalone.takes_steadily or needed * columns > camera.width * down.pitch:
        return max(SHORTEST_QUEUE, rows * columns)
    return SHORTEST_QUEUE if needed <= across.pitch else max(SHORTEST_QUEUE, columns)


def camera_area(standalone: Standalone, camera: Camera, fabric: Fabric) -> Area:
    _, columns, colours = standalone.format.shape
    down, across = camera.axes(standalone.format.shape)
    bits = colours * (7 + (down.box * across.box).bit_length())
    luts = 220 + 3 * bits + 25 * colours + 110 * (camera.format == "rgb565" and colours == 1)
    rams = [Ram(16, 11, 11), *[Ram(columns, bits, bits)] * (down.box > 1)]
    logic = module.with_rams(Area(round(luts * fabric.logic_share)), fabric, rams)
    return logic + _queue_area(camera_queue(standalone, camera), colours, fabric)


def _queue_area(depth: int, colours: int, fabric: Fabric) -> Area:
    if depth <= SHORTEST_QUEUE:
        return Area(round((20 + 24 * colours) * fabric.logic_share))
    logic = Area(round((20 + 5 * depth.bit_length()) * fabric.logic_share))
    return module.with_rams(logic, fabric, [Ram(depth, 8 * colours, 8 * colours)])


class Source(ABC):
    """Where a board's frames come from."""

    def __init__(self, board: Board, standalone: Standalone) -> None:
        self.board, self.standalone = board, standalone

    @abstractmethod
    def ports(self) -> dict[str, Port]: ...

    @abstractmethod
    def area(self, fabric: Fabric) -> Area: ...

    @abstractmethod
    def build(self, m: Module, pads: top.Pads, printer: Printer) -> tuple[Any, Value]:
        """Add its gateware. Returns what has `o`, `idle` and `abandon`, and any fault's pulse."""

    @abstractmethod
    def seconds_a_frame(self) -> float: ...


class CameraSource(Source):
    def __init__(self, board: Board, standalone: Standalone, camera: Camera) -> None:
        super().__init__(board, standalone)
        self._camera = camera

    def ports(self) -> dict[str, Port]:
        if not self.board.camera:
            raise BitmillError(
                f"board '{self.board.name}' has no pins for a camera. Give --board a .toml file "
                "that extends it with `camera.pclk`, `.href`, `.vsync` and `.data`."
            )
        ports = self.board.camera.ports("camera")
        return ports | {"camera_pclk": Port(ports["camera_pclk"].pins, self.board.clock_mhz)}

    def area(self, fabric: Fabric) -> Area:
        return camera_area(self.standalone, self._camera, fabric)

    def build(self, m: Module, pads: top.Pads, printer: Printer) -> tuple[Any, Value]:
        shape, depth = self.standalone.format.shape, camera_queue(self.standalone, self._camera)
        m.submodules.camera = front = FrontEnd(self._camera, shape, depth)
        for name in front.camera.signature.members:
            m.d.comb += getattr(front.camera, name).eq(top.sense(m, pads[f"camera_{name}"]))
        if "camera_xclk" in pads:
            half = math.ceil(self.board.clock_mhz / (2 * _FASTEST_SENSOR_MHZ))
            timer, clock = Signal(range(half)), Signal()
            m.d.sync += [timer.eq(Mux(timer == 0, half - 1, timer - 1))]
            m.d.sync += clock.eq(clock ^ (timer == 0))
            top.drive(m, pads["camera_xclk"], clock)
        return front, front.broken

    def seconds_a_frame(self) -> float:
        camera = self._camera
        return camera.width * camera.height * camera.pixel_bytes / (1e6 * self.board.clock_mhz)


class SerialSource(Source):
    """A frame's samples as plain bytes on the UART."""

    @property
    def pause_seconds(self) -> float:
        """The silence after which a byte begins a frame."""
        return max(_PAUSE_SECONDS, 40 / self.board.baud)

    @property
    def _depth(self) -> int:
        samples = 0 if self.standalone.takes_steadily else self.standalone.format.samples
        return max(SHORTEST_QUEUE, samples)

    def ports(self) -> dict[str, Port]:
        assert self.board.pins and self.board.pins.rx  # a UART has both
        return {"rx": Port((self.board.pins.rx,))}

    def area(self, fabric: Fabric) -> Area:
        return Area(round(90 * fabric.logic_share)) + _queue_area(self._depth, 1, fabric)

    def build(self, m: Module, pads: top.Pads, printer: Printer) -> tuple[Any, Value]:
        pause = round(self.pause_seconds * 1e6 * self.board.clock_mhz)
        m.submodules.receiver = receiver = Receiver(bit_cycles(self.board))
        m.submodules.counter = counter = Counter(self.standalone.format.samples, pause)
        m.submodules.intake = intake = Intake(1, self._depth)
        wiring.connect(m, receiver.o, counter.i)
        wiring.connect(m, counter.o, intake.i)
        m.d.comb += receiver.rx.eq(top.sense(m, pads["rx"]))
        m.d.comb += [counter.again.eq(printer.ends), intake.broken.eq(counter.paused)]
        return intake, Const(0)

    def seconds_a_frame(self) -> float:
        return 10 * self.standalone.format.samples / self.board.baud


class StandaloneShell(top.Shell):
    """The answers go to the UART and the LEDs: an error, a dropped frame, and then the class."""

    def __init__(self, board: Board, standalone: Standalone) -> None:
        super().__init__(board)
        self.standalone, camera = standalone, standalone.camera
        self.source = (
            CameraSource(board, standalone, camera) if camera else SerialSource(board, standalone)
        )
        self.ports()  # refuses a board that lacks any

    @property
    def digits(self) -> int:
        """The digits of each value on the UART."""
        return max(bits for _, bits in self.standalone.format.outputs) // 4

    def ports(self) -> dict[str, Port]:
        board = self.board
        if not (board.pins and board.pins.tx):
            raise BitmillError(
                f"board '{board.name}' has no UART on which to give answers. Use --board generic, "
                "and put the module in a top level of your own."
            )
        ports = {"tx": Port((board.pins.tx,)), **self.source.ports()}
        if self.standalone.store.members():
            if not board.flash:
                raise BitmillError(
                    f"board '{board.name}' has no flash that bitmill can use. Give --model-in "
                    "bitstream."
                )
            ports |= board.flash.ports("flash")
        return ports | ({"leds": Port(board.leds)} if board.leds else {})

    def sources(self) -> tuple[str, ...]:
        return sources.MODULE_FILE, *top.source_names(self.board)

    def files(self, design: Design) -> dict[str, str]:
        core = top.Instantiated(module.NAME, module.signature(design, self.standalone))
        level = top.Top(design, self.board, self.ports(), self._build, core)
        return level.files(self.sources())

    def area(self) -> Area:
        fabric, held = FABRICS[self.board.family], self.standalone.format
        luts = 95 + 2 * held.value_bits + 6 * held.classes.bit_length()
        around = Area(round(luts * fabric.logic_share)) + self.source.area(fabric)
        return around + module.area(self.standalone, fabric, self.board.bus_bits)

    def seconds_to_move(self, sent: float, received: float) -> float:
        characters = self.standalone.format.values * (self.digits + 1) + 4
        return self.source.seconds_a_frame() + 10 * characters / self.board.baud

    def _build(
        self, m: Module, pads: top.Pads, core: Any, registers: Mapping[int, Value], ready: Value
    ) -> None:
        m.submodules.printer = printer = Printer(self.digits, self.standalone.format.classes)
        m.submodules.transmitter = transmitter = Transmitter(bit_cycles(self.board))
        source, broken = self.source.build(m, pads, printer)
        wiring.connect(m, printer.o, transmitter.i)
        top.drive(m, pads["tx"], transmitter.tx)
        samples, answers = core.s_axis, core.m_axis
        m.d.comb += [
            samples.tdata.eq(source.o.payload.data),
            samples.tuser.eq(source.o.payload.first),
            samples.tvalid.eq(source.o.valid),
            source.o.ready.eq(samples.tready),
            source.idle.eq(core.idle),
            core.abandon.eq(source.abandon),
            printer.i.payload.value.eq(answers.tdata),
            printer.i.payload.best.eq(answers.tuser),
            printer.i.payload.last.eq(answers.tlast),
            printer.i.valid.eq(answers.tvalid),
            answers.tready.eq(printer.i.ready),
            printer.idle.eq(core.idle),
        ]
        faulty, sound = Signal(), Signal()
        m.d.sync += [faulty.eq(registers.get(FAULTS_ADDRESS, Const(0)).any()), sound.eq(ready)]
        if "memory_ready" in core.signature.members:
            m.d.comb += core.memory_ready.eq(sound & ~faulty)
        if self.standalone.store.members():
            self._flash(m, pads, core.flash)
        if self.board.leds:
            self._leds(m, pads, core.error | faulty, core.dropped | broken, answers)

    def _flash(self, m: Module, pads: top.Pads, spi: Any) -> None:
        levels = {"cs_n": spi.cs_n, "clk": spi.clk, "copi": spi.copi}
        for name, level in (levels | {"wp_n": Const(1), "hold_n": Const(1)}).items():
            if f"flash_{name}" in pads:
                top.drive(m, pads[f"flash_{name}"], level)
        if "flash_clk" not in pads:
            m.submodules.flash_clock = families.of(self.board).configuration_clock(spi.clk)
        m.d.comb += spi.cipo.eq(top.sense(m, pads["flash_cipo"]))

    def _leds(self, m: Module, pads: top.Pads, error: Value, drops: Value, answers: Any) -> None:
        dropped, best = Signal(), Signal.like(answers.tuser)
        with m.If(drops):
            m.d.sync += dropped.eq(1)
        with m.If(answers.tvalid & answers.tlast):
            m.d.sync += [dropped.eq(0), best.eq(answers.tuser)]
        lit = Signal(len(self.board.leds))
        m.d.comb += lit.eq(Cat(error, dropped, best))
        top.drive(m, pads["leds"], lit ^ Cat(Const(x.active_low) for x in self.board.leds))
