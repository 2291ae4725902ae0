"""A responder for one UDP port, and for ARP. It only ever replies to the sender of a frame.

Headers are written here as bytes, in the order of the wire, with the first in the lowest bits.
"""

from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import Any

from amaranth import Array, Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_boards.links.gateware.beats import arriving, leaving
from bitmill_boards.links.gateware.mac import LEAD

PEER = data.StructLayout({"mac": 48, "ip": 32, "port": 16})

_HEADER_WORDS = 11
"""Of `LEAD` and an Ethernet header, with IP and UDP or with ARP."""
_LEAST_WORDS = 16
_IP_BYTES, _UDP_BYTES, _UDP = 20, 8, 17
_IPV4 = bytes.fromhex("0800 45")
"""The Ethernet type, then version 4 with no options."""
_ARP = bytes.fromhex("0806 0001 0800 06 04 00")
"""The Ethernet type, then IPv4 over Ethernet, up to the operation's last byte."""
_VERDICT_CYCLES = 4


@dataclass(frozen=True)
class Station:
    """The board's addresses."""

    ip: IPv4Address
    port: int

    @property
    def mac(self) -> bytes:
        """Locally administered, and as unique as the IP address."""
        return b"\x02\xb1" + self.ip.packed


def _swapped(value: Value) -> Value:
    return Cat(value[8:16], value[:8])


def _constant(octets: bytes) -> Const:
    return Const(int.from_bytes(octets, "little"), 8 * len(octets))


def _is_checksummed(m: Module, total: Signal) -> Signal:
    """Return whether a sum of 16-bit words is all ones, in ones' complement.

    It takes two cycles.
    """
    folded, right = Signal(17), Signal()
    m.d.sync += [folded.eq(total[:16] + total[16:]), right.eq(folded == 0xFFFF)]
    return right


class Parser(wiring.Component):
    """Passes on the payload of each well-formed datagram for the station, and notes ARP requests.

    Members
    -------
    peer : Out
        The frame's sender. It is steady until the third word of the next frame.
    asked : Out
        Pulses after an ARP request for the station's address.
    """

    def __init__(self, station: Station) -> None:
        self._station = station
        super().__init__(
            {
                "frames": In(arriving(32, always_ready=False)), "requests": Out(arriving(32)),
                "peer": Out(PEER), "asked": Out(1),
            }
        )  # fmt: skip

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        station, frames, out = self._station, self.frames, self.requests
        # `at` has a bit for each word of the shortest frame. The last stays for all that follow.
        word, moves, at = Signal(32), Signal(), Signal(_LEAST_WORDS + 1, init=1)
        ending, intact = Signal(_VERDICT_CYCLES + 2), Signal()
        judge, restart = ending[-2], ending[-1]
        m.d.comb += frames.ready.eq(~ending.any())
        taken = frames.valid & frames.ready
        m.d.sync += [
            word.eq(frames.payload.data),
            moves.eq(taken & ~frames.payload.end),
            ending.eq(Cat(taken & frames.payload.end, ending)),
        ]
        with m.If(taken):
            m.d.sync += intact.eq(frames.payload.intact)
        with m.If(moves):
            m.d.sync += at.eq(Cat(0, at[:-2], at[-2:].any()))

        def holds(*fields: tuple[int, bytes] | tuple[int, bytes, bytes]) -> Signal:
            """Return whether the frame has these bytes at these offsets, under a mask if one is
            given.
            """
            values = masks = 0
            for offset, octets, *mask in fields:
                shift = 8 * (len(LEAD) + offset)
                values |= _constant(octets).value << shift
                masks |= _constant(mask[0] if mask else b"\xff" * len(octets)).value << shift
            misses, right = Signal(_HEADER_WORDS), Signal(init=1)
            for k in range(_HEADER_WORDS):
                value, bits = (x >> 32 * k & 0xFFFFFFFF for x in (values, masks))
                m.d.sync += misses[k].eq(moves & at[k] & (word & bits != value))
            m.d.sync += right.eq(restart | right & ~misses.any())
            return right

        mine, broadcast = holds((0, station.mac)), holds((0, b"\xff" * 6))
        unicast_source, unfragmented = (6, b"\0", b"\1"), (20, b"\0\0", b"\xbf\xff")
        arp = holds(unicast_source, (12, _ARP + b"\1"), (38, station.ip.packed))
        whole_words_under_2_kib = 38, b"\0\0", b"\xf8\x03"
        udp = holds(
            unicast_source, (12, _IPV4), unfragmented, (23, bytes([_UDP])), (30, station.ip.packed),
            (36, station.port.to_bytes(2)), whole_words_under_2_kib,
        )  # fmt: skip

        ip_length, udp_length, unsummed, is_arp = Signal(16), Signal(16), Signal(), Signal()
        left, in_payload, peer = Signal(9), Signal(), self.peer
        with m.If(moves):
            for index, captures in {
                2: [peer.mac[:32].eq(word)],
                3: [peer.mac[32:].eq(word), is_arp.eq(word[24:] == _ARP[1])],
                4: [ip_length.eq(_swapped(word[16:]))],
                7: [peer.ip.eq(Mux(is_arp, word[16:], word))],
                8: [peer.ip[16:].eq(Mux(is_arp, word, peer.ip[16:]))],
                9: [peer.port.eq(word)],
                10: [udp_length.eq(_swapped(word)), unsummed.eq(word[16:] == 0)],
            }.items():
                with m.If(at[index]):
                    m.d.sync += captures
            length, header_words = _swapped(word)[2:11], _UDP_BYTES // 4
            with m.If(at[_HEADER_WORDS - 1]):
                m.d.sync += [left.eq(length), in_payload.eq(length > header_words)]
            with m.Elif(in_payload):
                m.d.sync += [left.eq(left - 1), in_payload.eq(left != header_words + 1)]

        # UDP's pseudo-header has the protocol and UDP's length, which is IP's less its header.
        pseudo_header = int.from_bytes(((_UDP - _IP_BYTES) % 0xFFFF).to_bytes(2), "little")
        ip_sum, udp_sum = Signal(20), Signal(27, init=pseudo_header)
        halves, for_ip, for_udp, agreeing = Signal(17), Signal(), Signal(), Signal()
        m.d.sync += [
            halves.eq(word[:16] + word[16:]),
            for_ip.eq(moves & at[4:9].any()),
            for_udp.eq(moves & (at[7:_HEADER_WORDS].any() | in_payload)),
            agreeing.eq(ip_length - _IP_BYTES == udp_length),
        ]
        with m.If(for_ip):
            m.d.sync += ip_sum.eq(ip_sum + halves)
        with m.If(for_udp | moves & at[5]):
            m.d.sync += udp_sum.eq(udp_sum + Mux(for_udp, halves, _swapped(ip_length)))
        summed = _is_checksummed(m, ip_sum) & (_is_checksummed(m, udp_sum) | unsummed)

        whole = intact & at[-1]
        m.d.sync += [
            out.valid.eq(moves & in_payload | judge),
            out.payload.data.eq(word),
            out.payload.end.eq(judge),
            out.payload.intact.eq(whole & mine & udp & agreeing & summed & ~in_payload),
            self.asked.eq(judge & whole & arp & (mine | broadcast)),
        ]
        with m.If(restart):
            m.d.sync += [x.eq(x.init) for x in (at, in_payload, ip_sum, udp_sum)]
        return m


class Builder(wiring.Component):
    """Wraps each reply in a frame for its `recipient`, and answers the ARP requests of `peer`.

    Replies carry no UDP checksum, as they end in a CRC of their own.
    """

    def __init__(self, station: Station) -> None:
        self._station = station
        super().__init__(
            {
                "replies": In(leaving(32)), "recipient": In(PEER), "length": In(11),
                "peer": In(PEER), "asked": In(1), "frames": Out(leaving(32)),
            }
        )  # fmt: skip

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        replies, out = self.replies, self.frames
        asker, arp_due, is_arp = Signal(PEER, reset_less=True), Signal(), Signal()
        headers = Mux(is_arp, self._arp_header(asker), self._udp_header(m))
        words = Array(headers.word_select(k, 32) for k in range(_HEADER_WORDS))
        count, moves = Signal(range(_LEAST_WORDS)), ~out.valid | out.ready
        long_enough = count == _LEAST_WORDS - 1
        with m.If(self.asked & ~arp_due):
            m.d.sync += [asker.eq(self.peer), arp_due.eq(1)]

        def send(word: Value | int, last: Value | int = 0) -> None:
            m.d.sync += [out.valid.eq(1), out.payload.data.eq(word), out.payload.last.eq(last)]
            m.d.sync += count.eq(count + ~long_enough)

        with m.If(moves):
            m.d.sync += out.valid.eq(0)
            with m.FSM():
                with m.State("idle"):
                    m.d.sync += [count.eq(0), is_arp.eq(arp_due)]
                    with m.If(arp_due | replies.valid):
                        m.next = "header"
                with m.State("header"):
                    send(words[count])
                    with m.If((count == _HEADER_WORDS - 1) & is_arp):
                        m.d.sync += arp_due.eq(0)
                        m.next = "pad"
                    with m.Elif(count == _HEADER_WORDS - 1):
                        m.next = "payload"
                with m.State("payload"):
                    m.d.comb += replies.ready.eq(1)
                    with m.If(replies.valid):
                        send(replies.payload.data, replies.payload.last & long_enough)
                        with m.If(replies.payload.last & long_enough):
                            m.next = "idle"
                        with m.Elif(replies.payload.last):
                            m.next = "pad"
                with m.State("pad"):
                    send(0, long_enough)
                    with m.If(long_enough):
                        m.next = "idle"
        return m

    def _arp_header(self, asker: Any) -> Value:
        station = self._station
        reply = _constant(station.mac + _ARP + b"\2" + station.mac + station.ip.packed)
        return Cat(_constant(LEAD), asker.mac, reply, asker.mac, asker.ip)

    def _udp_header(self, m: Module) -> Value:
        """Return the header.

        Its checksum settles in four cycles, and is not due before the seventh word.
        """
        station, host = self._station, self.recipient
        start, middle = _IPV4[2:] + b"\0", bytes([0, 0, 0x40, 0, 64, _UDP])  # do not fragment
        fixed = start + middle + station.ip.packed
        fixed_sum = sum(int.from_bytes(fixed[k : k + 2], "little") for k in range(0, len(fixed), 2))
        ip_length, udp_length, checksum = Signal(16), Signal(16), Signal(16)
        address_sum, total, folded = Signal(17), Signal(19), Signal(17)
        m.d.sync += [
            udp_length.eq(4 * self.length + _UDP_BYTES),
            ip_length.eq(4 * self.length + _UDP_BYTES + _IP_BYTES),
            address_sum.eq(host.ip[:16] + host.ip[16:]),
            total.eq(address_sum + _swapped(ip_length) + fixed_sum % 0xFFFF),
            folded.eq(total[:16] + total[16:]),
            checksum.eq(~(folded[:16] + folded[16])),
        ]
        return Cat(
            _constant(LEAD), host.mac, _constant(station.mac + _IPV4 + b"\0"),
            _swapped(ip_length), _constant(middle), checksum, _constant(station.ip.packed), host.ip,
            _constant(station.port.to_bytes(2)), host.port, _swapped(udp_length), Const(0, 16),
        )  # fmt: skip
