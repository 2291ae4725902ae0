"""The link's two ends together: the host's Python, and the gateware down to its pins."""

import random
import time
from contextlib import closing

import numpy as np
import pytest
import serial

import bitmill_boards
import bitmill_sim
from bitmill import BitmillError, golden
from bitmill_boards import links
from bitmill_boards.links import packets, session, uart
from bitmill_boards.links.packets import Kind
from bitmill_boards.links.session import Session
from bitmill_boards.links.transport import PacketTransport
from bitmill_hw import registers
from bitmill_hw.driver import Device, DeviceEngine
from bitmill_hw.registers import Register
from support import boards
from support.boards import assert_runs, connect


@pytest.fixture(params=["icebreaker", "colorlight"])
def target(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def port(target):
    with boards.quick(target) as board:
        yield board.port


def open_wire(target, port):
    return links.of(target.board).open_wire(port)


def transport(target, wire):
    host = PacketTransport(wire, links.of(target.board).sizes(), target.design.bus_bits)
    host.write(Register.MEMORY_BASE, 0)
    return host


def test_registers_keep_bytes_that_look_like_framing(target, port):
    with connect(target, port) as host:
        for value in 0xC0C0C0C0, 0xDBDBDBDB, 0xDCDBDDDB, 0xDDC0DCC0, 0, 0xFFFFFFFF:
            host.write(Register.MODEL, value)
            assert host.read(Register.MODEL) == value


def test_every_layer_is_exact_and_of_the_right_model(target, port):
    for seed in 0, 1, 0:
        model, x = boards.two_layers(seed)
        with bitmill_boards.Engine(model, target.folder, port) as engine:
            np.testing.assert_equal(engine.trace(x[:2]), golden.Engine(model).trace(x[:2]))


@pytest.mark.parametrize("faults", [0.002, 0.006])
def test_damaged_bytes_cost_only_time(target, faults, monkeypatch):
    monkeypatch.setattr(session, "_WAIT_SECONDS", 0.015)
    with boards.quick(target, faults=faults, seed=1) as board:
        assert assert_runs(target, board.port) > 0


class Hostile:
    """A wire that loses, damages, repeats and reorders packets, and replays very old ones."""

    def __init__(self, wire, seed):
        self.wire, self.random = wire, random.Random(seed)
        self.history, self.held = {"in": [], "out": []}, {"in": [], "out": []}

    def __getattr__(self, name):
        return getattr(self.wire, name)

    def mangle(self, way, batch):
        result, self.held[way] = self.held[way][1:], self.held[way][:1]
        for packet in batch:
            self.history[way].append(packet)
            match self.random.randrange(16):
                case 0:
                    pass
                case 1:
                    place = self.random.randrange(len(packet) + 1)
                    result.append(packet[:place] + b"\1\2\3\4" + packet[place + 4 :])
                case 2:
                    result += packet, packet
                case 3 | 4:
                    self.held[way].insert(0, packet)
                case 5 | 6:
                    result += self.random.choice(self.history[way]), packet
                case _:
                    result.insert(len(result) - self.random.randrange(2), packet)
        return result

    def send(self, batch):
        self.wire.send(self.mangle("out", batch))

    def receive(self, seconds):
        return self.mangle("in", self.wire.receive(seconds))


@pytest.mark.parametrize("seed", range(2))
def test_a_hostile_wire_changes_no_answer(target, port, seed, monkeypatch):
    monkeypatch.setattr(session, "_WAIT_SECONDS", 0.01)
    model, x = boards.two_layers(seed)
    x = np.concatenate([x] * 4)
    with transport(target, Hostile(open_wire(target, port), seed)) as host:
        engine = DeviceEngine(model, Device(target.design, host))
        np.testing.assert_array_equal(engine(x), golden.Engine(model)(x))
        assert host.retries > 0


def test_answers_that_fill_the_buffer_many_times_over(target, port, monkeypatch):
    monkeypatch.setattr(session, "_WAIT_SECONDS", 0.01)
    sizes, word = links.of(target.board).sizes(), 4
    values = np.random.default_rng(0).integers(2**32, size=3 * sizes.outbox // word, dtype="<u4")
    write, read = (operation | Register.MODEL for operation in (1, 0))
    commands = np.stack([np.full_like(values, write), values, np.full_like(values, read)], axis=1)
    with closing(Hostile(open_wire(target, port), 2)) as wire:
        assert Session(wire, sizes).transfer(commands.tobytes(), 10**6) == values.tobytes()


def test_several_requests_are_in_flight_and_the_model_knows_the_rate(icebreaker):
    """The board drops input after a job's end, so only the link limits this."""
    link, size = links.of(icebreaker.board), 30_000
    data = np.random.default_rng(0).bytes(size)
    with bitmill_sim.VirtualBoard(icebreaker.folder) as board:
        model = boards.two_layers()[0]
        with bitmill_boards.Engine(model, icebreaker.folder, board.port) as engine:
            stream = next(iter(engine.program.streams.values()))
            began = engine.link.simulated_cycles
            engine.link.exchange(registers.command("obey"), stream + data, 0, 10**5)
            seconds = (engine.link.simulated_cycles - began) / (1e6 * icebreaker.board.clock_mhz)
    assert link.seconds_to_move(size + len(stream), 0) == pytest.approx(seconds, rel=0.1)
    assert size / seconds > 0.8 * icebreaker.board.baud / 10


def test_a_call_is_one_transfer(icebreaker, monkeypatch):
    (model, x), transfers, transfer = boards.two_layers(), [], Session.transfer
    with (
        boards.quick(icebreaker) as board,
        bitmill_boards.Engine(model, icebreaker.folder, board.port) as engine,
    ):
        engine(x[:1])
        monkeypatch.setattr(Session, "transfer", lambda *a: transfers.append(a) or transfer(*a))
        np.testing.assert_array_equal(engine(x[1:2]), golden.Engine(model)(x[1:2]))
    assert len(transfers) == 1


def test_a_wide_bus_and_a_bit_of_no_whole_number_of_cycles(tmp_path):
    arty = bitmill_boards.find_board("arty-a7-35").replace(bus_bits=64, frame_bytes=64)
    target = boards.generate(tmp_path, arty, "2x2x16")
    assert target.board.clock_mhz * 1e6 / target.board.baud == 100 / 12
    with boards.quick(target) as board:
        assert assert_runs(target, board.port) == 0


@pytest.mark.parametrize("seed", range(2))
def test_well_formed_nonsense_cannot_wedge_the_board(target, port, seed):
    """Requests that are obeyed, with any commands, and payloads that are ragged or too long."""
    rng, sizes = np.random.default_rng(seed), links.of(target.board).sizes()
    requests, answers = sizes.request_header.packer, sizes.reply_header.packer
    with closing(open_wire(target, port)) as wire:
        number = state = 0
        for size in rng.choice([0, 1, 4, 4, 8, 40, 1100, 1460], 30):
            flags = int(rng.choice([Kind.DATA, Kind.REWIND])) | state & 0xFC
            header = requests.pack(0, flags, int(rng.integers(1 << 16)), number)
            wire.send([packets.sealed(header + rng.bytes(size), packets.REQUEST_SEED)])
            wire.send([packets.sealed(rng.bytes(size % 6), packets.REQUEST_SEED)])
            wire.send([packets.sealed(bytes(requests.size), packets.REQUEST_SEED)])
            deadline, replies = time.monotonic() + 20, []
            while not replies and time.monotonic() < deadline:
                replies = [x for x in wire.receive(1) if len(x) > answers.size + 3]
            _, state, *_, number = answers.unpack_from(replies[-1])
        assert number > 0
        while wire.receive(0.1):
            pass
    assert_runs(target, port)


@pytest.mark.parametrize("sends", [7, 10, 14, 18])
def test_a_host_killed_in_mid_packet_leaves_no_trace(icebreaker, virtual, monkeypatch, sends):
    write, left = serial.Serial.write, iter(range(sends, -1, -1))

    def dying(port, content):
        if next(left):
            return write(port, content)
        write(port, content[: len(content) * 2 // 3])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(serial.Serial, "write", dying)
        for seed in 0, 1, 0:
            assert_runs(icebreaker, virtual.port, seed)
    assert_runs(icebreaker, virtual.port, seed=1)


def test_an_engine_that_was_interrupted_can_be_used_again(target, port, monkeypatch):
    model, x = boards.two_layers()
    take = Session._take

    def interrupted(self, reply, answers):
        if len(answers) > 8:
            raise KeyboardInterrupt
        return take(self, reply, answers)

    with bitmill_boards.Engine(model, target.folder, port) as engine:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Session, "_take", interrupted)
            engine(np.concatenate([x[::-1]] * 20))
        np.testing.assert_array_equal(engine(x), golden.Engine(model)(x))


def test_a_hung_job_times_out_and_the_board_recovers(target, port):
    model, x = boards.two_layers()
    with bitmill_boards.Engine(model, target.folder, port) as engine:
        # The first job waits for instructions. Then none runs, so nothing takes the input.
        for command, data in ("obey", b""), ("acknowledge", bytes(20_000)):
            with pytest.raises(TimeoutError):
                engine.link.exchange(registers.command(command), data, 0, 10)
            Device(target.design, engine.link)  # resets the job
        np.testing.assert_array_equal(engine(x), golden.Engine(model)(x))


def test_a_paused_host_is_not_taken_for_a_hung_job():
    """The board's clock leaps once, and the job ends soon afterwards."""

    sizes = packets.Sizes(1, 64, 64, 256, 128)

    class Leaping:
        port, advice, bytes_per_second = "", "", 1e9
        clocks = iter([0, 0, 0, 1, 30_000, 30_001, 30_002])
        sequence = 0

        def send(self, batch):
            tag, flags, _, _ = sizes.request_header.packer.unpack_from(batch[-1])
            obeyed, clock = flags & 3 != Kind.PROBE, next(self.clocks)
            self.sequence += obeyed
            flags = obeyed | (clock == 30_002) << 1
            body = sizes.reply_header.packer.pack(tag, flags, 0, 0, clock, self.sequence)
            self.receive = lambda _: [packets.sealed(body, packets.REPLY_SEED)]

    host = Session(Leaping(), sizes)
    assert host.transfer(b"", patience=100_000) == b""
    assert host.cycles == 30_002 * 1024


def test_a_board_that_goes_away(icebreaker, virtual):
    with connect(icebreaker, virtual.port) as host:
        virtual.close()
        with pytest.raises(BitmillError, match="lost the serial port"):
            host.read(Register.MODEL)


def test_an_echo_is_not_an_answer(icebreaker, monkeypatch):
    class Echo:
        port, advice, bytes_per_second, heard = "echo", "", 1e9, ()

        def send(self, batch):
            self.heard = [packets.sealed(x, packets.REQUEST_SEED) for x in batch]

        def receive(self, seconds):
            return self.heard

    monkeypatch.setattr(session, "_WAIT_SECONDS", 0.001)
    with pytest.raises(session.Silent, match="nothing answers on 'echo'"):
        Session(Echo(), uart.Uart(icebreaker.board).sizes())
