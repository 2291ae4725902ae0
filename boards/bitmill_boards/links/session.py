"""The host's end of the framing: two exact streams, over a wire that may do anything to packets."""

import secrets
import time
import zlib
from collections import deque
from typing import NamedTuple, Protocol

from bitmill.errors import BitmillError
from bitmill_boards.links import packets
from bitmill_boards.links.packets import CRC_BYTES, Kind, Sizes

PROGRAMMING_ADVICE = "Program the board with `bitmill deploy`. "

_TAGS = 256
_MOST_IN_FLIGHT = 64
_LEAST_PAYLOAD, _FIRST_PAYLOAD = 64, 256
_WAIT_SECONDS = 0.05
_BACK_OFF = 1.4
_OPENING_PROBES = 8
_PROBES = 12
_MOST_RESENDS = 200
"""Of one request, before the wire counts as unusable."""
_WITNESSES = 3
"""So many replies must show another host, as a late copy of an old packet can look like one."""
_LEAST_CHECKS = 8
_OBEYED, _IDLE = 1, 2


class Silent(BitmillError):
    """Nothing answers on a port."""


class Wire(Protocol):
    """Carries packets. It may lose, damage, repeat and reorder them."""

    port: str
    advice: str
    """What to check if the board stays silent."""
    bytes_per_second: float

    def send(self, packets: list[bytes]) -> None: ...

    def receive(self, seconds: float) -> list[bytes]:
        """Return the packets that have come, after waiting this long at most for the first."""

    def close(self) -> None: ...


class _Request(NamedTuple):
    """The contents of a sequence number never change, as any copy of it may be the one obeyed."""

    kind: Kind
    received: int
    payload: bytes | memoryview
    end: int
    """Of its payload, in the stream of commands."""


class _Reply(NamedTuple):
    tag: int
    flags: int
    consumed: int
    position: int
    clock: int
    sequence: int
    payload: bytes


class Session:
    """Keeps as many requests in flight as the board has room for, and goes back after a loss.

    Opening one ends the board's last session. After any exception it cannot be used again.
    """

    def __init__(self, wire: Wire, sizes: Sizes) -> None:
        self.retries = 0
        """Requests that had to be sent again."""
        self.cycles = 0
        """What the board's own clock has counted since the session opened."""
        self.simulated = False
        self._wire, self._sizes = wire, sizes
        self._sequences = 1 << sizes.sequence_bits
        self._pack, self._unpacker = sizes.request_header.packer.pack, sizes.reply_header.packer
        self._tag = secrets.randbelow(_TAGS)
        self._awaited: dict[int, int] = {}
        """For each tag sent since the last going back, the sequence number that is due by then."""
        self._strangers: set[int] = set()
        """The tags of the latest requests, if they were answered from outside the session."""
        self._in_flight: deque[_Request] = deque()
        self._sent = self._accepted = self._consumed = self._received = 0
        self._payload = min(_FIRST_PAYLOAD, sizes.request)
        """It doubles until the first loss. Then each loss halves it, and it grows slowly."""
        self._resends = self._polls_due = self._last_short = 0
        self._gap, self._rewind_due = False, 0
        self._session = self._confirmed = self._clock = 0
        self._open()

    def transfer(self, commands: bytes, patience: int) -> bytes:
        """Send commands, and return their answers once the board has carried them all out.

        Raises `TimeoutError` if the board goes `patience` of its own cycles without progress.
        """
        unsent, answers, stalled = memoryview(commands), bytearray(), 0
        while True:
            unsent = self._fill(unsent)
            for reply in self._replies(_PROBES):
                progress, cycles = (self._consumed, self._received), self.cycles
                if not self._take(reply, answers):
                    continue
                complete = reply.flags & _IDLE and len(reply.payload) < self._sizes.reply
                if complete and not unsent and not self._waiting(reply):
                    return bytes(answers)
                # The board also counts while it waits for a host that has been paused.
                stalled += min(self.cycles - cycles, patience // _LEAST_CHECKS)
                if progress != (self._consumed, self._received):
                    stalled = 0
                if stalled > patience:
                    raise TimeoutError

    def _open(self) -> None:
        """A host that is at work moves the sequence on between any two probes."""
        self._ask(Kind.PROBE, _OPENING_PROBES)
        moves = 0
        for _ in range(_MOST_RESENDS):
            before = self._confirmed
            if self._ask(Kind.PROBE, _PROBES).sequence != before:
                if (moves := moves + 1) == _WITNESSES:
                    raise BitmillError(
                        f"another host is using the board on '{self._wire.port}'. Wait for it."
                    )
                continue
            reply = self._ask(Kind.OPEN, _PROBES)
            if reply.flags & _OBEYED and reply.sequence == (before + 1) % self._sequences:
                self._awaited.clear()
                return
        raise self._too_noisy()

    def _ask(self, kind: Kind, probes: int) -> _Reply:
        """Send one request outside a session, and take the board's state from the reply."""
        self._awaited.clear()
        self._wire.send([self._packet(_Request(kind, 0, b"", 0), self._confirmed)])
        while True:
            for reply in self._replies(probes):
                if reply.tag in self._awaited:
                    self._session, self._confirmed = reply.flags >> 2, reply.sequence
                    self._clock = reply.clock
                    return reply

    def _fill(self, unsent: memoryview) -> memoryview:
        """Send what there is room for, and enough polls to fetch the answers."""
        sizes, flight = self._sizes, self._in_flight
        batch: list[bytes] = []
        room = sizes.inbox - CRC_BYTES - (self._sent - self._consumed)
        received = self._received // sizes.beat % (2 * sizes.outbox // sizes.beat)
        while len(flight) < _MOST_IN_FLIGHT:
            size = min(len(unsent), self._payload)
            sequence, kind = self._confirmed + len(flight), Kind.DATA
            # Short packets breed short ones, so only one at a time takes the last of the room.
            worthwhile = size <= room or (2 * room >= size and self._confirmed > self._last_short)
            if not (size and worthwhile) and flight and len(batch) >= self._polls_due:
                break
            if size > room:
                size, self._last_short = room, sequence
            if self._gap:
                kind, self._gap, self._rewind_due = Kind.REWIND, False, sequence + 1
            self._sent += size
            flight.append(_Request(kind, received, unsent[:size], self._sent))
            batch.append(self._packet(flight[-1], sequence))
            unsent, room = unsent[size:], room - size
        self._polls_due = 0
        # A virtual board holds its clock until the host has had its turn, even an empty one.
        if batch or self.simulated:
            self._wire.send(batch)
        return unsent

    def _packet(self, request: _Request, sequence: int) -> bytes:
        self._tag = tag = (self._tag + 1) % _TAGS
        self._awaited[tag] = sequence + (request.kind != Kind.PROBE)
        flags = request.kind | self._session << 2
        header = self._pack(tag, flags, request.received, sequence % self._sequences)
        return packets.sealed(header + request.payload, packets.REQUEST_SEED)

    def _replies(self, probes: int) -> list[_Reply]:
        """Wait for whole replies. In a silence, probe: the answer shows what was lost."""
        wire, header = self._wire, self._unpacker
        backlog = (self._sent - self._accepted + self._sizes.reply) / wire.bytes_per_second
        for attempt in range(probes):
            wait = _WAIT_SECONDS * _BACK_OFF**attempt + 2 * backlog
            deadline = time.monotonic() + wait
            while (left := deadline - time.monotonic()) > 0:
                arrived = wire.receive(left)
                if packets.STILL_SIMULATING in arrived:
                    self.simulated, deadline = True, time.monotonic() + wait
                if replies := [
                    _Reply._make((*header.unpack_from(x), x[header.size : -CRC_BYTES]))
                    for x in arrived
                    if len(x) >= header.size + CRC_BYTES
                    and zlib.crc32(x, packets.REPLY_SEED) == packets.CRC_RESIDUE
                ]:
                    return replies
            sequence = self._confirmed + len(self._in_flight)
            wire.send([self._packet(_Request(Kind.PROBE, 0, b"", 0), sequence)])
        if probes == _OPENING_PROBES:
            raise Silent(f"nothing answers on '{wire.port}'. {PROGRAMMING_ADVICE}{wire.advice}")
        raise Silent(
            f"the board on '{wire.port}' stopped answering. Check the cable and the power. "
            f"{wire.advice}"
        )

    def _take(self, reply: _Reply, answers: bytearray) -> bool:
        """Learn from a reply. Returns whether it tells of all that was sent, and misses nothing."""
        sizes, flight = self._sizes, self._in_flight
        ahead = (reply.sequence - self._confirmed) % self._sequences
        if ahead > len(flight) or reply.flags >> 2 != self._session:
            self._strangers |= {reply.tag} & {self._tag}
            if len(self._strangers) == _WITNESSES:
                raise BitmillError(
                    f"the board on '{self._wire.port}' was restarted, or another host has taken "
                    "it over. Try again."
                )
            return False
        self._strangers.clear()
        for _ in range(ahead):
            self._accepted, self._resends = flight.popleft().end, 0
            growth = _LEAST_PAYLOAD // 4 * sizes.beat if self.retries else self._payload
            self._payload = min(self._payload + growth, sizes.request)
        self._confirmed += ahead
        if (ticks := (reply.clock - self._clock) & 0xFFFF) < 0x8000 or ahead:
            self._clock, self.cycles = reply.clock, self.cycles + (ticks << packets.CLOCK_SHIFT)
        self._consumed = max(self._consumed, self._accepted - self._waiting(reply))
        if self._awaited.get(reply.tag, 0) > self._confirmed:
            self._go_back()

        known = (self._received - reply.position * sizes.beat) % (2 * sizes.outbox)
        if known > len(reply.payload):
            if self._confirmed >= self._rewind_due:
                self._gap, self._polls_due = True, 1
            return False
        if fresh := reply.payload[known:]:
            answers += fresh
            self._received += len(fresh)
            more = len(fresh) == sizes.reply and len(flight) * sizes.reply < sizes.outbox
            self._polls_due += 1 + more
        return bool(reply.flags & _OBEYED) and self._accepted == self._sent

    def _waiting(self, reply: _Reply) -> int:
        """Return the bytes that were in the board's inbox when it made this reply."""
        return (self._accepted - reply.consumed * self._sizes.beat) % (2 * self._sizes.inbox)

    def _go_back(self) -> None:
        """Send again.

        The board passes over all that follows a loss. Shorter packets are lost less often.
        """
        self._resends += 1
        if self._resends > _MOST_RESENDS:
            raise self._too_noisy()
        self._awaited.clear()
        self.retries += len(self._in_flight)
        self._payload = max(_LEAST_PAYLOAD, self._payload // 8 * 4)
        numbered = enumerate(self._in_flight, self._confirmed)
        self._wire.send([self._packet(request, sequence) for sequence, request in numbered])

    def _too_noisy(self) -> BitmillError:
        return BitmillError(
            f"too many packets are lost on the way to '{self._wire.port}'. {self._wire.advice}"
        )
