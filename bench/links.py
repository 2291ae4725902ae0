"""Frame rates through the host links, and what the host's driver costs.

    python bench/links.py targets [NUMBER]... [--cnv FILE] [--route]   whole designs
    python bench/links.py sdram [--model FILE] [--route]               ResNet-18, at the core
    python bench/links.py wire [BOARD]...                              the link alone
    python bench/links.py host                                         a CIFAR frame's cost

Rates are in the virtual board's simulated time, with a real link's round trip. FILE is FINN's
CNV W1A1 as `bitmill import` writes it, or a Bi-Real ResNet-18; without it, an untrained network has
the same shape.
"""

import argparse
import multiprocessing
import socket
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

import bitmill
import bitmill_boards
import bitmill_hw
import bitmill_sim
from bitmill_boards import links, plan
from bitmill_boards.folder import write_design
from bitmill_boards.links import packets
from bitmill_boards.links.session import Session
from bitmill_hw import compile_model, registers
from bitmill_hw.driver import Device, DeviceEngine
from bitmill_hw.registers import Register
from boards import dense_model, smallest

CIFAR_BYTES = 3 * 32 * 32
TARGETS = [
    ("cnv", "ecpix5-85f", 256, "10,000 frames/s"),
    ("pretrained:resnet20-bireal", "colorlight-5a-75b", 32, "250 frames/s"),
    ("cnv", "ulx3s-85f", 32, "85 frames/s"),
    ("pretrained:lenet5-tbn", "icebreaker", 48, "200 frames/s"),
]


def network(name, path):
    if name.startswith("pretrained:"):
        return bitmill.load(name)
    if path:
        return bitmill.load(path)
    import torch

    torch.manual_seed(0)
    side = 32 if name == "cnv" else 224
    net = bitmill.zoo.build(
        name, "bireal", shape=(3, side, side), classes=10 if side == 32 else 1000
    )
    x = torch.randint(256, (4, 3, side, side)) / 255
    return bitmill.convert(net.eval(), x, preprocessing=bitmill.Preprocessing())


def pixels(model, count):
    channels, height, width = model.input.shape
    return np.random.default_rng(0).integers(256, size=(count, height, width, channels), dtype="u1")


@contextmanager
def on_virtual_board(model, folder):
    with (
        bitmill_sim.VirtualBoard(folder) as virtual,
        bitmill_boards.Engine(model, folder, virtual.port) as engine,
    ):
        yield engine


def targets(arguments, folder):
    for number in arguments.numbers or range(len(TARGETS)):
        name, board, count, floor = TARGETS[number]
        model = network(name, arguments.cnv)
        target = bitmill_boards.generate(folder / str(number), board, [model])
        rates, x = plan.rates(target.board, target.design, model), pixels(model, count)
        with on_virtual_board(model, target.folder) as engine:
            np.testing.assert_array_equal(engine(x), bitmill.golden.Engine(model)(x))
            cycles = engine.link.read(Register.CYCLES) / count
        print(
            f"{name} on {board}: {engine.rate.frames_per_second:,.1f} frames/s, {cycles:,.0f} "
            f"cycles a frame with waits for the link; the floor is {floor}. Modelled: {rates}",
            flush=True,
        )
        if arguments.route:
            print(bitmill_boards.build(target.folder), flush=True)


def sdram(arguments, folder):
    """The ULX3S's core and SDRAM, fed by another board's Ethernet so that they never wait."""
    model = network("resnet18", arguments.model)
    target = bitmill_boards.generate(folder / "uart", "ulx3s-85f", [model])
    rgmii = bitmill_boards.find_board("ecpix5-85f").rgmii
    fed = write_design(
        folder / "fed", target.board.replace(host="ethernet", rgmii=rgmii), target.design
    )
    x, cycles = pixels(model, 2), []
    expected = bitmill.golden.Engine(model)(x)
    with on_virtual_board(model, fed.folder) as engine:
        for count in 1, 2:
            np.testing.assert_array_equal(engine(x[:count]), expected[:count])
            cycles.append(engine.link.read(Register.CYCLES))
    print(
        f"design {target.design.hash:08x}: {cycles[1] - cycles[0]:,} cycles a frame, and "
        f"{cycles[0]:,} for one alone; the floor is 3.3M",
        flush=True,
    )
    if arguments.route:
        print(bitmill_boards.build(target.folder), flush=True)


def wire(arguments, folder):
    """After a job has ended, the board drops its input as fast as the link brings it."""
    for name in arguments.boards or ("icebreaker", "ulx3s-85f", "colorlight-5a-75b", "ecpix5-85f"):
        board = bitmill_boards.find_board(name)
        target, link = smallest(board, folder / name, backed=False), links.of(board)
        frames = 500 if board.host == "ethernet" else 40
        data = np.random.default_rng(0).bytes(frames * CIFAR_BYTES)
        with (
            bitmill_sim.VirtualBoard(target.folder) as virtual,
            closing(link.connect(virtual.port, target.folder, target.design)) as host,
        ):
            end = min(compile_model(dense_model(), target.design).streams.values(), key=len)
            began = host.simulated_cycles
            host.exchange(registers.command("obey"), end + data, 0, 10**6)
            rate = frames * 1e6 * board.clock_mhz / (host.simulated_cycles - began)
        modelled = 1 / link.seconds_to_move(CIFAR_BYTES, 0)
        print(f"{name}: {rate:,.1f} CIFAR frames/s simulated, {modelled:,.1f} modelled", flush=True)


def sink(server, sizes):
    """Answers at once as a board would that has no core."""
    sequence = consumed = 0
    asking, answering = sizes.request_header.packer, sizes.reply_header.packer
    while True:
        request, host = server.recvfrom(2048)
        if request:
            tag, flags, _, number = asking.unpack_from(request)
            if obeyed := number == sequence and flags & 3 != packets.Kind.PROBE:
                sequence += 1
                consumed += len(request) - asking.size - packets.CRC_BYTES
            place = consumed % (2 * sizes.inbox) // sizes.beat
            reply = answering.pack(tag, 2 | obeyed, place, 0, 0, sequence)
            server.sendto(packets.sealed(reply, packets.REPLY_SEED), host)


class Unplugged:
    """A transport that takes no time, and answers with zeros."""

    def __init__(self, program):
        self.values = {Register.IDENTITY: registers.IDENTITY, Register.MODEL: program.tag}
        self.values[Register.DESIGN] = program.design.hash

    def read(self, register):
        return self.values.get(register, 0)

    def write(self, register, value):
        pass

    def exchange(self, command, data, reply_size, cycles):
        return bytes(reply_size)


def microseconds(work, frames):
    times = []
    for _ in range(5):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return 1e6 * min(times) / frames


def host(arguments, folder):
    board, frames = bitmill_boards.find_board("ecpix5-85f"), 1024
    link, model = links.of(board), bitmill.load("pretrained:resnet20-bireal")
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        responder = multiprocessing.Process(target=sink, args=(server, link.sizes()), daemon=True)
        responder.start()
        with closing(link.open_wire("udp://{}:{}".format(*server.getsockname()))) as port:
            session, data = Session(port, link.sizes()), bytes(frames * CIFAR_BYTES)
            moving = microseconds(lambda: session.transfer(data, 10**9), frames)
        responder.kill()
    program = compile_model(model, plan.size_for(board, [model], bitmill_hw.Array.parse("1x16x32")))
    engine = DeviceEngine(model, Device(program.design, Unplugged(program)), program)
    x = bitmill.batches.as_batch(model, pixels(model, 256))
    packing = microseconds(lambda: engine(x), len(x))
    print(f"{moving:.1f} µs to send a frame over loopback, {packing:.1f} to quantize and pack it")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    parsers = {run: commands.add_parser(run.__name__) for run in (targets, sdram, wire, host)}
    for run, each in parsers.items():
        each.set_defaults(run=run)
    parsers[targets].add_argument("numbers", nargs="*", type=int)
    parsers[targets].add_argument("--cnv", type=Path)
    parsers[sdram].add_argument("--model", type=Path)
    for run in targets, sdram:
        parsers[run].add_argument("--route", action="store_true")
    parsers[wire].add_argument("boards", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.run(arguments, Path(scratch))
