"""Finds the IP header under a frame's link headers.

Each function takes a header's offset and the end of the captured bytes, and returns the offset of
the IP header or a code from `skips`. The firmware's links.c implements the same rules. A header
that wraps a whole frame moves `packet.origin`, from which the frame's size is counted.
"""

from typing import Any

from tcc.runtime.traffic.frames import ETHERNET
from tcc.runtime.traffic.jit import jitable, read_be16, read_be32, read_le16, read_le32, read_u8
from tcc.runtime.traffic.skips import ENCRYPTED, MALFORMED, NOT_IP, TRUNCATED, UNKNOWN_LINK

# Link types, as registered at tcpdump.org
LOOPBACK = (0, 108)
RAW_IP = (12, 14, 101, 228, 229)
PPP = (9, 50)
PPPOE, CISCO_HDLC, LINUX_SLL, LINUX_SLL2 = 51, 104, 113, 276
WIFI, PRISM, RADIOTAP, AVS, PPI = 105, 119, 127, 163, 192
NFLOG, PKTAP = 239, (149, 258)  # macOS writes PKTAP as DLT_USER2

IP_FAMILIES = (2, 10, 23, 24, 28, 30)  # AF_INET, then each system's own AF_INET6
IP_TYPES = (0x0800, 0x86DD)
VLAN_TYPES = (0x8100, 0x88A8, 0x9100)
MPLS_TYPES = (0x8847, 0x8848)
PPPOE_TYPE = 0x8864
BACKBONE_TYPE = 0x88E7  # 802.1ah
NFLOG_PAYLOAD, PKTAP_PACKET = 9, 1  # the attribute and the record that hold a packet
# The body may come after a driver's padding, a mesh header or an aggregate's first header.
WIFI_GAPS = (0, 2, 6, 14)
DIRECTIONAL_BIT = 1 << 30  # in a tunnel's id: replies may come through a tunnel with another key
HASH_MULTIPLIER = 0x4F1BBCDD
_SNAP = 0xAAAA0300


@jitable
def parse_link_headers(data: memoryview, offset: int, end: int, link: int, packet: Any) -> int:
    if link == ETHERNET and offset + 14 <= end and read_be16(data, offset + 12) in IP_TYPES:
        return offset + 14  # the usual case, without the tests below
    if link in PKTAP:
        if offset + 12 > end:
            return TRUNCATED
        if read_le32(data, offset + 4) != PKTAP_PACKET:
            return NOT_IP
        link, offset = read_le32(data, offset + 8), offset + read_le16(data, offset)
        packet.origin = offset
    if link == PPI:
        if offset + 8 > end:
            return TRUNCATED
        link, offset = read_le32(data, offset + 4), offset + read_le16(data, offset + 2)
    if link in (ETHERNET, LINUX_SLL, CISCO_HDLC):  # each ends with an EtherType
        offset += 14 if link == ETHERNET else 16 if link == LINUX_SLL else 4
        if offset > end:
            return TRUNCATED
        return parse_ethertype_chain(data, offset, end, read_be16(data, offset - 2), packet)
    if link == LINUX_SLL2:
        if offset + 20 > end:
            return TRUNCATED
        return parse_ethertype_chain(data, offset + 20, end, read_be16(data, offset), packet)
    if link in RAW_IP:
        return offset
    if link in LOOPBACK:
        if offset + 4 > end:
            return TRUNCATED
        # The family is in the byte order of the host that wrote it.
        return (
            offset + 4
            if read_u8(data, offset) | read_u8(data, offset + 3) in IP_FAMILIES
            else NOT_IP
        )
    if link in PPP or link == PPPOE:
        return find_ip_in_ppp(data, offset + 6 if link == PPPOE else offset, end)
    if link in (WIFI, PRISM, RADIOTAP, AVS):
        offset += _get_radio_header_size(data, offset, end, link)
        return _parse_wifi_header(data, offset, end, packet)
    if link == NFLOG:
        packet.origin = offset = _find_nflog_payload(data, offset, end)
        return offset
    return UNKNOWN_LINK


@jitable
def parse_ethertype_chain(
    data: memoryview, offset: int, end: int, ethertype: int, packet: Any
) -> int:
    while ethertype not in IP_TYPES:
        if ethertype == PPPOE_TYPE:
            return find_ip_in_ppp(data, offset + 6, end)
        if ethertype in VLAN_TYPES:
            offset += 4
        elif ethertype <= 1500 and _is_snap(data, offset, end):  # 802.3 has a length here
            offset += 8
        elif ethertype in MPLS_TYPES:
            offset += 4
            while offset < end and read_u8(data, offset - 2) & 1 == 0:  # not yet the bottom label
                offset += 4
            if offset >= end or read_u8(data, offset) >> 4 != 0:
                return offset
            offset += 4 + 14  # a pseudowire's control word, then Ethernet again
        elif ethertype == BACKBONE_TYPE:
            if offset + 4 > end:
                return TRUNCATED
            packet.tunnel = derive_tunnel_id(packet.tunnel, BACKBONE_TYPE, read_be32(data, offset))
            packet.origin = offset + 4
            offset += 4 + 14  # the service instance tag, then the customer's Ethernet header
        else:
            return NOT_IP
        if offset > end:
            return TRUNCATED
        ethertype = read_be16(data, offset - 2)
    return offset


@jitable
def derive_tunnel_id(outer_id: int, scope: int, key: int) -> int:
    """Return a tunnel id: a hash of `outer_id` and the 32-bit `scope`, XOR the 24-bit `key`."""
    scope_hash = (outer_id * 31 + scope & 0xFFFFFFFF) * HASH_MULTIPLIER >> 16 & DIRECTIONAL_BIT - 1
    return scope_hash ^ key & 0xFFFFFF | outer_id & DIRECTIONAL_BIT


@jitable
def _find_nflog_payload(data: memoryview, offset: int, end: int) -> int:
    offset += 4
    while offset + 4 <= end:
        # Attributes are in the byte order of the host that wrote them, and types are below 256.
        is_big_endian = read_u8(data, offset + 2) == 0
        size = read_be16(data, offset) if is_big_endian else read_le16(data, offset)
        if read_u8(data, offset + (3 if is_big_endian else 2)) == NFLOG_PAYLOAD:
            return offset + 4
        if size < 4:
            return MALFORMED
        offset += size + 3 & ~3
    return TRUNCATED


@jitable
def _is_snap(data: memoryview, offset: int, end: int) -> bool:
    return offset + 8 <= end and read_be32(data, offset) == _SNAP


@jitable
def find_ip_in_ppp(data: memoryview, offset: int, end: int) -> int:
    if offset + 4 > end:
        return TRUNCATED
    if read_be16(data, offset) == 0xFF03:  # HDLC's address and control
        offset += 2
    if read_u8(data, offset) == 0:  # the protocol's first byte, which compression leaves out
        offset += 1
    return offset + 1 if read_u8(data, offset) == 0x21 or read_u8(data, offset) == 0x57 else NOT_IP


@jitable
def _get_radio_header_size(data: memoryview, offset: int, end: int, link: int) -> int:
    if link == WIFI or offset + 8 > end:
        return 0
    if link == RADIOTAP:
        return read_le16(data, offset + 2)
    # Drivers put AVS headers under Prism's link type too.
    return read_be16(data, offset + 6) if read_be16(data, offset) == 0x8021 else 144


@jitable
def _parse_wifi_header(data: memoryview, offset: int, end: int, packet: Any) -> int:
    if offset + 10 > end:
        return TRUNCATED
    control, flags = read_u8(data, offset), read_u8(data, offset + 1)
    if control & 0x4F != 0x08:  # not a data frame with a body
        return NOT_IP
    if flags & 0x40:
        return ENCRYPTED
    size = 30 if flags & 3 == 3 else 24  # four addresses between access points
    if control & 0x80:  # QoS control, and then perhaps HT control
        size += 6 if flags & 0x80 else 2
    if offset + size + 8 > end:
        return TRUNCATED
    for gap in WIFI_GAPS:
        body = offset + size + gap
        if _is_snap(data, body, end):
            return parse_ethertype_chain(data, body + 8, end, read_be16(data, body + 6), packet)
    return NOT_IP
