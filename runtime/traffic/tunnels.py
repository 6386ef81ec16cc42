"""Finds the IP header inside a tunnel. The firmware's tunnels.c implements the same rules.

Each function returns the offset of the inner IP header, a code from `skips`, or NOT_A_TUNNEL. A UDP
datagram is a tunnel only if its header is valid too, since any client may use these ports.
"""

from typing import Any

from tcc.runtime.traffic import links
from tcc.runtime.traffic.headers import ENDPOINT_WORDS, SERVICE, UDP, Endpoints
from tcc.runtime.traffic.jit import jitable, read_be16, read_be32, read_u8
from tcc.runtime.traffic.links import IP_TYPES, derive_tunnel_id
from tcc.runtime.traffic.skips import TRUNCATED

NOT_A_TUNNEL = -100

IP_IN_IP, GRE = (4, 41), 47
VXLAN_PORTS = (4789, 4790, 8472)  # standard, with a next-protocol field (GPE), and Linux's default
GENEVE_PORT, GTP_PORT, GRE_PORT = 6081, 2152, 4754
WCCP_TYPE = 0x883E
ETHERNET_TYPE, PPP_TYPE, ERSPAN_TYPE, ERSPAN_III_TYPE = 0x6558, 0x880B, 0x88BE, 0x22EB
_IPV4_TYPE = IP_TYPES[0]  # used for both versions: the IP header has its own version field


@jitable
def decapsulate_packet(
    data: memoryview, packet: Any, protocol: int, port: int, endpoints: Endpoints
) -> int:
    """Return the inner IP header's offset, and update `packet.tunnel` and `packet.origin`.

    `port` is the destination port of a UDP datagram.
    """
    offset, end = packet.payload + 0, packet.end + 0
    if protocol == UDP:
        if port in VXLAN_PORTS:
            ethertype, offset, key = _read_vxlan(data, offset, end)
        elif port == GENEVE_PORT:
            ethertype, offset, key = _read_geneve(data, offset, end)
        elif port == GTP_PORT:
            ethertype, offset, key = _read_gtp(data, offset, end)
        elif port == GRE_PORT:
            ethertype, offset, key = _read_gre(data, offset, end)
        else:
            return NOT_A_TUNNEL
    elif protocol == GRE:
        ethertype, offset, key = _read_gre(data, offset, end)
    elif protocol in IP_IN_IP:
        ethertype, key = _IPV4_TYPE, 0
    else:
        return NOT_A_TUNNEL
    is_ip = ethertype in IP_TYPES or ethertype in links.MPLS_TYPES or ethertype == PPP_TYPE
    if not is_ip and ethertype != ETHERNET_TYPE:
        return NOT_A_TUNNEL

    # A VNI names a tenant throughout a network. Other keys are local to two tunnel endpoints.
    scope = port if port in VXLAN_PORTS or port == GENEVE_PORT else _hash_addresses(endpoints)
    packet.tunnel = derive_tunnel_id(packet.tunnel, scope, key ^ key >> 24)
    if port == GTP_PORT or (key != 0 and (protocol == GRE or port == GRE_PORT)):
        packet.tunnel |= links.DIRECTIONAL_BIT
    if is_ip:
        if ethertype == PPP_TYPE:
            inner_offset = links.find_ip_in_ppp(data, offset, end)
        else:
            inner_offset = links.parse_ethertype_chain(data, offset, end, ethertype, packet)
        packet.origin += inner_offset - packet.ip  # keeps the outer link header in the frame size
        return inner_offset
    packet.origin = offset
    if offset + 14 > end:
        return TRUNCATED
    return links.parse_ethertype_chain(data, offset + 14, end, read_be16(data, offset + 12), packet)


@jitable
def _hash_addresses(endpoints: Endpoints) -> int:
    """Return a hash of both addresses that is the same in both directions."""
    total = 0
    for word in range(SERVICE):
        source = derive_tunnel_id(0, endpoints[word] & 0xFFFFFFFF, 0)
        destination = derive_tunnel_id(0, endpoints[ENDPOINT_WORDS + word] & 0xFFFFFFFF, 0)
        total = total * 31 + source + destination
    return total & 0xFFFFFFFF


# The readers return the inner EtherType (0 for an invalid header), its offset and the tunnel's key.


@jitable
def _read_vxlan(data: memoryview, offset: int, end: int) -> tuple[int, int, int]:
    if offset + 8 > end or read_u8(data, offset) & 0x7B != 0x08 or read_u8(data, offset + 7) != 0:
        return 0, 0, 0
    ethertype = ETHERNET_TYPE
    if read_u8(data, offset) & 0x04:  # GPE: 1 and 2 are IP, and 3 is Ethernet
        next_protocol = read_u8(data, offset + 3)
        ethertype = _IPV4_TYPE if 1 <= next_protocol <= 2 else ethertype * (next_protocol == 3)
    return ethertype, offset + 8, read_be32(data, offset + 4) >> 8


@jitable
def _read_geneve(data: memoryview, offset: int, end: int) -> tuple[int, int, int]:
    if offset + 8 > end or read_u8(data, offset) >> 6 != 0:
        return 0, 0, 0
    inner_offset = offset + 8 + 4 * read_u8(data, offset)
    return read_be16(data, offset + 2), inner_offset, read_be32(data, offset + 4) >> 8


@jitable
def _read_gtp(data: memoryview, offset: int, end: int) -> tuple[int, int, int]:
    if offset + 8 > end or read_be16(data, offset) & 0xF0FF != 0x30FF:  # version 1, with user data
        return 0, 0, 0
    flags, key = read_u8(data, offset), read_be32(data, offset + 4)
    offset += 12 if flags & 7 else 8
    # An extension header starts with its size in words, and ends with the type of the next.
    while flags & 4 and offset < end and read_u8(data, offset - 1) != 0:
        if read_u8(data, offset) == 0:
            return 0, 0, 0
        offset += 4 * read_u8(data, offset)
    return _IPV4_TYPE, offset, key


@jitable
def _read_gre(data: memoryview, offset: int, end: int) -> tuple[int, int, int]:
    if offset + 4 > end or read_be16(data, offset) & 0x4006:  # source routing, or a version above 1
        return 0, 0, 0
    flags, ethertype, key = read_be16(data, offset), read_be16(data, offset + 2), 0
    offset += 8 if flags & 0x8000 else 4  # checksum
    if flags & 0x2000:
        if offset + 4 <= end:  # PPTP, which is version 1, keeps a length in the upper half
            key = read_be16(data, offset + 2) if flags & 1 else read_be32(data, offset)
        offset += 4
    if flags & 0x1000:  # sequence number
        offset += 4
    if flags & 0x81 == 0x81:  # PPTP's acknowledgement number
        offset += 4
    if ethertype == WCCP_TYPE:  # version 2 has a header of its own
        is_ip_next = offset < end and read_u8(data, offset) >> 4 == 4
        return _IPV4_TYPE, offset if is_ip_next else offset + 4, key
    if ethertype != ERSPAN_TYPE and ethertype != ERSPAN_III_TYPE:
        return ethertype, offset, key
    if (ethertype == ERSPAN_TYPE and flags & 0x1000 == 0) or offset + 12 > end:
        return ETHERNET_TYPE, offset, key  # type I has no header of its own
    session_id = read_be16(data, offset + 2) & 0x3FF
    if ethertype == ERSPAN_TYPE:
        return ETHERNET_TYPE, offset + 8, session_id
    details = read_be16(data, offset + 10)  # the frame type, and whether a subheader follows
    ethertype = _IPV4_TYPE if details >> 10 & 0x1F == 2 else ETHERNET_TYPE
    return ethertype, offset + (20 if details & 1 else 12), session_id
