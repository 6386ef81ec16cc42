"""Infers the sizes of the TCP segments that offload (TSO, GRO or LRO) merged into one packet.

The firmware's segmentation.c implements the same rules.
"""

from typing import Any

from tcc.runtime.traffic.jit import jitable, read_be16, read_u8

TCP_HEADER_BYTES = 20  # without options
ETHERNET_MSS = 1460
# A server behind a tunnelling load balancer advertises an MSS between this and `ETHERNET_MSS`, but
# replies outside the tunnel, in larger segments. A smaller MSS is the sender's real limit.
MIN_TUNNEL_MSS = 1200
_END_OF_OPTIONS, _NO_OPERATION, _MSS_OPTION = 0, 1, 2


@jitable
def record_mss(stream: Any, data: memoryview, packet: Any) -> None:
    """Store the MSS option of a SYN or SYN-ACK in its sender's `stream`, if it was captured."""
    offset, end = packet.transport + TCP_HEADER_BYTES, min(packet.payload, packet.end)
    while not stream.mss and offset + 4 <= end:
        option_type, size = read_u8(data, offset), read_u8(data, offset + 1)
        if option_type == _NO_OPERATION:
            size = 1
        elif option_type == _END_OF_OPTIONS or size < 2:
            break
        elif option_type == _MSS_OPTION and size == 4:
            stream.mss = stream.send_mss = read_be16(data, offset + 2)
        offset += size


@jitable
def infer_segment_size(stream: Any, peer: Any, length: int, transport_bytes: int) -> int:
    """Return the size at which to split a packet of `stream`: 0 if it is oversized, with no MSS.

    The packet has `length` bytes of payload, and `transport_bytes` with its transport header.
    """
    size_with_options = transport_bytes - TCP_HEADER_BYTES
    if not stream.mss or not peer.mss:
        return length if size_with_options <= ETHERNET_MSS else 0
    if MIN_TUNNEL_MSS <= stream.send_mss < size_with_options <= min(peer.mss, ETHERNET_MSS):
        stream.send_mss = size_with_options
    size: int = min(stream.send_mss, peer.mss) - (size_with_options - length)
    return max(size, 1)
