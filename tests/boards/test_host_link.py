"""The link's two ends together: the host's Python, and the gateware down to its UART pins."""

from types import SimpleNamespace

import numpy as np
import pytest
import serial
from hypothesis import given, settings
from hypothesis import strategies as st

import bitmill_boards
import bitmill_sim
from bitmill import BitmillError, MismatchError, golden
from bitmill_boards import frames, link
from bitmill_boards.frames import Kind
from bitmill_boards.link import SerialLink
from bitmill_hw import registers
from bitmill_hw.registers import Register
from support import boards

FLAG = bytes([frames.FLAG])
bodies = st.lists(st.sampled_from(b"\x7e\x7d\x5e\x5d\x00\xff"), min_size=1, max_size=40).map(bytes)


def request(tag, kind, register=0, payload=b""):
    header = frames.REQUEST.const({"tag": tag, "kind": kind, "register": register >> 2})
    return frames.encode(bytes([header.as_bits(), *payload]), frames.REQUEST_SEED)


def connect(target, board):
    return SerialLink(board.port, target.board, target.design.bus_bits)


def assert_runs(target, board, seed=0):
    model, x = boards.two_layers(seed)
    with bitmill_boards.Engine(model, target.folder, board.port) as engine:
        np.testing.assert_array_equal(engine(x), golden.Engine(model)(x))
        return engine.link.retries


@settings(derandomize=True, deadline=None)
@given(bodies, st.data())
def test_a_damaged_frame_never_gives_another_body(body, data):
    wire = bytearray(frames.encode(body, frames.REPLY_SEED))
    assert frames.decode(bytes(wire[1:-1]), frames.REPLY_SEED) == body
    assert frames.FLAG not in wire[1:-1]
    assert frames.decode(bytes(wire[1:-1]), frames.REQUEST_SEED) is None
    place = data.draw(st.integers(0, len(wire) - 1))
    wire[place : place + 1] = data.draw(st.binary(max_size=2))
    decoded = {frames.decode(part, frames.REPLY_SEED) for part in bytes(wire).split(FLAG)}
    assert decoded <= {None, body}


def test_registers_keep_bytes_that_look_like_framing(icebreaker, virtual):
    with connect(icebreaker, virtual) as host:
        for value in 0x7E7E7E7E, 0x7D7D7D7D, 0x5E7D5D7E, 0, 0xFFFFFFFF:
            host.write(Register.MODEL, value)
            assert host.read(Register.MODEL) == value


def test_every_layer_is_exact(icebreaker, virtual):
    model, x = boards.two_layers()
    with bitmill_boards.Engine(model, icebreaker.folder, virtual.port) as engine:
        np.testing.assert_equal(engine.trace(x), golden.Engine(model).trace(x))


def test_a_board_never_answers_with_another_model(icebreaker, virtual):
    for seed in 0, 1, 0:
        assert_runs(icebreaker, virtual, seed)


@pytest.mark.parametrize("seed", range(3))
def test_lost_and_corrupt_bytes_cost_only_time(icebreaker, seed):
    with bitmill_sim.VirtualBoard(icebreaker.folder, faults=0.002, seed=seed) as board:
        assert assert_runs(icebreaker, board) > 0


def test_a_wide_bus_rows_and_an_inexact_baud_rate(tmp_path):
    arty = bitmill_boards.find_board("arty-a7-35").replace(bus_bits=64, frame_bytes=64)
    target = boards.generate(tmp_path, arty, "2x2x16", clock_mhz=25, baud=4_100_000)
    with bitmill_sim.VirtualBoard(target.folder, faults=0.001) as board:
        assert_runs(target, board)


def test_a_repeated_request_is_answered_but_not_obeyed(icebreaker, virtual):
    with serial.Serial(virtual.port, timeout=20) as port:
        for tag, value in (1, 11), (1, 22):
            port.write(request(tag, Kind.WRITE, Register.MODEL, value.to_bytes(4, "little")))
            assert port.read(1) == FLAG
            assert frames.decode(port.read_until(FLAG)[:-1], frames.REPLY_SEED) == bytes([tag])
    with connect(icebreaker, virtual) as host:
        assert host.read(Register.MODEL) == 11


def test_garbage_and_damaged_requests_change_nothing(icebreaker, virtual):
    rng = np.random.default_rng(0)
    with connect(icebreaker, virtual) as host:
        host.write(Register.MODEL, 1234)
    with serial.Serial(virtual.port) as port:
        for tag in range(60):
            damaged = bytearray(request(tag % 4, Kind.WRITE, Register.MODEL, bytes(4)))
            damaged[rng.integers(1, len(damaged) - 1)] ^= 1 << rng.integers(8)
            port.write(damaged + rng.bytes(rng.integers(20)))
        port.write(FLAG + bytes(4) + FLAG + bytes(1200) + FLAG + b"\x7d" + FLAG)
    with connect(icebreaker, virtual) as host:
        assert host.read(Register.MODEL) == 1234
    assert_runs(icebreaker, virtual)


@pytest.mark.parametrize("seed", range(3))
def test_well_formed_nonsense_cannot_wedge_the_board(icebreaker, virtual, seed):
    """Right checksums around any header, and payloads that are ragged or too long."""
    rng, frame_bytes = np.random.default_rng(seed), icebreaker.board.frame_bytes
    sizes = [0, 1, 3, 4, 4, 4, 5, 8, frame_bytes - 1, frame_bytes, frame_bytes + 1, 3 * frame_bytes]
    with serial.Serial(virtual.port, timeout=0.02) as port:
        for size in rng.choice(sizes, 40):
            port.write(frames.encode(rng.bytes(1 + size), frames.REQUEST_SEED))
            port.read(4096)
    assert_runs(icebreaker, virtual)


@pytest.mark.parametrize("writes", [12, 15, 20, 26, 33])
def test_a_host_killed_in_mid_frame_leaves_no_trace(icebreaker, virtual, monkeypatch, writes):
    """While it loads the model, and while it runs it."""
    write, left = serial.Serial.write, iter(range(writes, -1, -1))

    def dying(port, frame):
        if next(left):
            return write(port, frame)
        write(port, frame[: len(frame) // 2])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(serial.Serial, "write", dying)
        assert_runs(icebreaker, virtual)
    assert_runs(icebreaker, virtual)


def test_an_engine_that_was_interrupted_can_be_used_again(icebreaker, virtual, monkeypatch):
    model, x = boards.two_layers()
    ask, streams = SerialLink._ask, iter(range(2, -1, -1))

    def interrupted(host, kind, *arguments, **options):
        if kind == Kind.STREAM and not next(streams):
            raise KeyboardInterrupt
        return ask(host, kind, *arguments, **options)

    with bitmill_boards.Engine(model, icebreaker.folder, virtual.port) as engine:
        engine.device.load(engine.program)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(SerialLink, "_ask", interrupted)
            engine(x[::-1])
        np.testing.assert_array_equal(engine(x), golden.Engine(model)(x))


def test_a_hung_job_is_reported_and_the_board_recovers(icebreaker, virtual):
    model, x = boards.two_layers()
    with bitmill_boards.Engine(model, icebreaker.folder, virtual.port) as engine:
        with pytest.raises(MismatchError, match="timed out while waiting"):
            engine.device._obey(b"", 0, "waiting")
        # No job is running, so nothing takes this input, and the cycle counter stands still.
        with pytest.raises(TimeoutError):
            engine.link.exchange(registers.command("acknowledge"), bytes(1024), 0, 10)
        np.testing.assert_array_equal(engine(x), golden.Engine(model)(x))


def test_a_board_that_goes_away(icebreaker, virtual):
    with connect(icebreaker, virtual) as host:
        virtual.close()
        with pytest.raises(BitmillError, match="lost the serial port"):
            host.read(Register.MODEL)


def test_an_echo_is_not_an_answer(icebreaker, monkeypatch):
    monkeypatch.setattr(link, "_FIRST_WAIT_SECONDS", 0)
    monkeypatch.setattr(link, "open_port", lambda *_: serial.serial_for_url("loop://", timeout=0))
    with pytest.raises(link.Silent, match="nothing answers on 'echo' at 3,000,000 baud"):
        SerialLink("echo", icebreaker.board, 32)


def test_a_paused_host_is_not_taken_for_a_hung_job(icebreaker):
    """The board's counter leaps once, and the job ends soon afterwards."""
    host = SerialLink.__new__(SerialLink)
    host._board, host._job_open = icebreaker.board, False
    counts = iter([0, 10**9, 10**9 + 1, 10**9 + 2])
    busy, done = (SimpleNamespace(done=x, holding=False) for x in (False, True))
    replies = iter([(busy, b"")] * 3 * link._POLLS_BETWEEN_CHECKS + [(done, b"answer")])
    host.write, host.read = (lambda *_: None), (lambda _: next(counts))
    host._ask = lambda *_, **__: next(replies)
    assert host.exchange(0, b"", 6, cycles=1000) == b"answer"
