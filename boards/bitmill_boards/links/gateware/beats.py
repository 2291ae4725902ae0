"""The streams between the stages of a link."""

from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out


def arriving(bits: int, always_ready: bool = True) -> stream.Signature:
    """Return the signature of packets from a wire.

    After its data, each has a beat of its own that marks the `end`.

    That beat says whether the wire found the packet `intact`.
    """
    layout = data.StructLayout({"data": bits, "end": 1, "intact": 1})
    return stream.Signature(layout, always_ready=always_ready)


def leaving(bits: int) -> stream.Signature:
    """Return the signature of packets for a wire."""
    return stream.Signature(data.StructLayout({"data": bits, "last": 1}))


def wire_signature(bits: int, address_bits: int) -> wiring.Signature:
    """Return what a wire offers the framing.

    Members
    -------
    sender : Out
        The address of a request's host. It is steady from the request's end for three cycles, in
        which no beat comes.
    recipient, length : In
        Where a reply goes, and its beats. Both are steady while it is sent.
    """
    return wiring.Signature(
        {
            "requests": Out(arriving(bits)),
            "sender": Out(address_bits),
            "replies": In(leaving(bits)),
            "recipient": In(address_bits),
            "length": In(11),
        }
    )
