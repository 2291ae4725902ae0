"""The Ethernet responder, judged by Scapy and by Linux's own network stack."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing

import pytest
from scapy.layers.inet import IP, UDP, IPOption_NOP
from scapy.layers.l2 import ARP, Dot1Q, Ether

from bitmill import BitmillError
from bitmill_boards import links, programming
from bitmill_boards.links import packets
from bitmill_boards.links.ethernet import UDP_PORT
from bitmill_boards.links.session import Session
from bitmill_hw.registers import Register
from support import boards
from support.classifiers import colour_folder

BOARD_IP, BOARD_MAC = "169.254.66.77", "02:b1:a9:fe:42:4d"
HOST_IP, HOST_MAC = "169.254.255.254", "0a:ff:fe:fd:fc:fb"


def probe(tag=7, ether=(), ip=(), udp=(), padding=0):
    body = bytes([tag]) + bytes(7 + padding)
    return (
        Ether(**{"src": HOST_MAC, "dst": BOARD_MAC} | dict(ether))
        / IP(**{"src": HOST_IP, "dst": BOARD_IP} | dict(ip))
        / UDP(**{"sport": 50_000, "dport": UDP_PORT} | dict(udp))
        / packets.sealed(body, packets.REQUEST_SEED)
    )


def who_has(address=BOARD_IP, ether=(), **fields):
    asking = ARP(**{"hwsrc": HOST_MAC, "psrc": HOST_IP, "pdst": address} | fields)
    return Ether(**{"src": HOST_MAC, "dst": "ff:ff:ff:ff:ff:ff"} | dict(ether)) / asking


@pytest.fixture
def cable(colorlight):
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    with ours, theirs, boards.quick(colorlight, frames=theirs.fileno()):
        ours.settimeout(30)
        yield ours


def ask(cable, frame):
    cable.send(bytes(frame))
    return Ether(cable.recv(2048))


def test_arp_is_answered_to_the_sender(cable):
    for ether in {}, {"dst": BOARD_MAC}:
        reply = ask(cable, who_has(ether=ether))
        expected = ARP(op=2, hwsrc=BOARD_MAC, psrc=BOARD_IP, hwdst=HOST_MAC, pdst=HOST_IP)
        assert bytes(reply) == bytes(Ether(src=BOARD_MAC, dst=HOST_MAC) / expected).ljust(62, b"\0")


@pytest.mark.parametrize("host", [HOST_IP, "10.0.0.1", "255.254.253.252"])
def test_a_reply_is_a_valid_datagram_for_the_sender(cable, host):
    for port, options in (1, {}), (65535, {"udp": {"chksum": 0}}), (9, {"padding": 1460}):
        udp = {"sport": port} | options.pop("udp", {})
        reply = ask(cable, probe(ip={"src": host, "flags": "DF", "id": port}, udp=udp, **options))
        payload = bytes(reply[UDP].payload)[:16]
        expected = Ether(src=BOARD_MAC, dst=HOST_MAC) / IP(src=BOARD_IP, dst=host, id=0, flags="DF")
        expected /= UDP(sport=UDP_PORT, dport=port, chksum=0) / payload
        assert bytes(reply).rstrip(b"\0") == bytes(expected).rstrip(b"\0")
        assert packets.sealed(payload[:-4], packets.REPLY_SEED) == payload


def test_other_and_malformed_frames_are_ignored(cable):
    good = probe()
    ignored = [
        *(probe(ether=x) for x in (
            {"dst": "02:b1:a9:fe:42:4e"}, {"dst": "ff:ff:ff:ff:ff:ff"},
            {"src": "01:00:5e:00:00:01"}, {"type": 0x86DD},
        )),
        *(probe(ip=x) for x in (
            {"dst": "169.254.66.78"}, {"dst": "169.254.255.255"}, {"chksum": 1}, {"version": 6},
            {"flags": "MF"}, {"frag": 1}, {"frag": 256}, {"proto": 6}, {"len": 44}, {"len": 36},
            {"options": [IPOption_NOP()] * 4},
        )),
        *(probe(udp=x) for x in ({"dport": UDP_PORT + 1}, {"chksum": 1}, {"len": 16}, {"len": 0})),
        probe(ip={"len": 1000}, udp={"len": 980, "chksum": 0}), probe(padding=1),
        probe(padding=4000),
        Ether(src=HOST_MAC, dst=BOARD_MAC) / Dot1Q() / good[IP], bytes(good)[:45],
        who_has("169.254.66.78"), who_has(op=2), who_has(ptype=0x86DD, plen=4),
        who_has(ether={"dst": HOST_MAC}), who_has(ether={"src": "ff:ff:ff:ff:ff:ff"}),
    ]  # fmt: skip
    for tag, frame in enumerate(ignored, 100):
        cable.send(bytes(frame))
        assert bytes(ask(cable, probe(tag))).index(bytes([tag]), 42) == 42, repr(frame)


def test_one_host_is_served_at_a_time(colorlight, tmp_path, monkeypatch):
    link = links.of(colorlight.board)
    with boards.quick(colorlight) as board, boards.connect(colorlight, board.port) as first:
        with pytest.raises(BitmillError, match="another program is using"):
            boards.connect(colorlight, board.port)

        monkeypatch.setenv("BITMILL_CACHE", str(tmp_path))  # as on another computer
        with closing(link.open_wire(board.port)) as wire:
            send = wire.send
            wire.send = lambda batch: (first.read(Register.MODEL), send(batch))
            with pytest.raises(BitmillError, match="another host is using"):
                Session(wire, link.sizes())

        with boards.connect(colorlight, board.port) as second:
            second.write(Register.MODEL, 2)
            assert second.read(Register.MODEL) == 2
            first.write(Register.MODEL, 1)
            with pytest.raises(BitmillError, match="another host has taken it over"):
                first.read(Register.MODEL)
            assert second.read(Register.MODEL) == 2


def test_deploy_and_eval_report_the_memory_and_the_rate(command, colorlight, tmp_path):
    boards.colours().save(model := tmp_path / "colours.bml")
    with boards.quick(colorlight) as board:
        where = "--design", colorlight.folder, "--port", board.port
        assert json.loads(command("deploy", model, *where, "--json").out)["memory_tested"]
        images = colour_folder(tmp_path / "images")
        scored = command("eval", model, "--data", images, "--split", "all", "--on", "board", *where)
        assert "100.00%" in scored.out and "frames/s through its link, in simulated" in scored.out
    assert "with no virtual board for" in command("deploy", model, *where).err
    for port in "udp://127.0.0.1:x", "udp://", tmp_path:
        assert "udp://" in command("deploy", model, *where[:3], port).err


def test_a_board_without_a_programmer_needs_a_cable(colorlight, tmp_path, monkeypatch):
    (tmp_path / "openFPGALoader").write_text(f'#!/bin/sh\necho "$@" > "{tmp_path}/asked"\n')
    (tmp_path / "openFPGALoader").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programming, "build", lambda *_: None)
    with pytest.raises(BitmillError, match="Name one with --cable"):
        programming.program_fpga(colorlight, "udp://127.0.0.1")
    programming.program_fpga(colorlight, "udp://127.0.0.1", cable="ft232")
    assert (tmp_path / "asked").read_text() == f"--cable ft232 {colorlight.bitstream}\n"


IN_A_NAMESPACE = """
import fcntl, os, struct, subprocess, sys
from bitmill_boards import BoardDesign
from support import boards

TUNSETIFF, TAP_WITHOUT_HEADERS = 0x400454CA, 0x1002
target, tap = BoardDesign.load(sys.argv[1]), os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", b"board", TAP_WITHOUT_HEADERS))
for setting in "address add 169.254.0.1/16 dev board", "link set board up":
    subprocess.run(["ip", *setting.split()], check=True)
with boards.quick(target, frames=tap) as board:
    boards.assert_runs(target, board.port)
print(subprocess.check_output(["ip", "neighbour"], text=True))
"""


def test_linux_talks_to_the_board_through_a_tap_device(colorlight):
    isolated = ["unshare", "--map-root-user", "--net"]
    trial = [*isolated, "ip", "tuntap", "add", "dev", "trial", "mode", "tap"]
    if not all(map(shutil.which, ("unshare", "ip"))) or subprocess.run(trial).returncode:
        pytest.skip("a TAP device cannot be made in a network namespace here")
    boards.quick(colorlight).close()  # which may need the network, to install Verilator
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    script = [*isolated, sys.executable, "-c", IN_A_NAMESPACE, colorlight.folder]
    assert BOARD_MAC in subprocess.check_output(script, env=environment, text=True, timeout=300)
