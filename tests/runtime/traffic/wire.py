"""Builds packets and capture files directly from the formats' specifications."""

import shutil
import struct
import subprocess
from ipaddress import ip_address

import pytest

FIN, SYN, RST, PSH, ACK, URG = 1, 2, 4, 8, 16, 32
CLIENT, SERVER = "192.0.2.1", "198.51.100.2"
CLIENT6, SERVER6 = "2001:db8::1", "2001:db8:ffff::2"
EPOCH = 1_700_000_000
MACS = bytes.fromhex("00005e00530100005e005302")
TIMESTAMP_OPTION = bytes.fromhex("0101080a 11111111 22222222")
SNAP = bytes.fromhex("aaaa03000000")

needs_tshark = pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
needs_tcpdump = pytest.mark.skipif(not shutil.which("tcpdump"), reason="needs tcpdump")


def build_tcp(
    payload=b"", ports=(40000, 80), flags=ACK, sequence=1, options=b"", checksum=0, ack=None
):
    offset = (20 + len(options)) // 4 << 4
    numbers = sequence % 2**32, (sequence + 7 if ack is None else ack) % 2**32
    header = struct.pack(">HHIIBBHHH", *ports, *numbers, offset, flags, 512, checksum, 0)
    return 6, header + options + payload


def build_udp(payload=b"", ports=(40000, 9999), checksum=0):
    return 17, struct.pack(">HHHH", *ports, 8 + len(payload), checksum) + payload


def build_extension(header_type, segment, body=bytes(6)):
    """Prepend an IPv6 extension header, or an authentication header, to `segment`."""
    size = (len(body) + 2) // 4 - 2 if header_type == 51 else len(body) // 8
    return header_type, bytes([segment[0], size]) + body + segment[1]


def build_ip(
    segment, source=CLIENT, destination=SERVER, *, mark=0, fragment=0, size=None, options=b""
):
    """Build an IP packet whose host-identifying header fields are derived from `mark`."""
    protocol, body = segment
    addresses = ip_address(source).packed + ip_address(destination).packed
    if ":" in source:
        size = len(body) if size is None else size
        return struct.pack(">IHBB", 6 << 28 | mark * 16, size, protocol, 64) + addresses + body
    header = 20 + len(options)
    size = header + len(body) if size is None else size
    fields = 0x40 | header // 4, 0, size, mark, fragment, 64, protocol, mark
    return struct.pack(">BBHHHBBH", *fields) + addresses + options + body


def prepend_ethertype(packet):
    return (b"\x08\x00" if packet[0] >> 4 == 4 else b"\x86\xdd") + packet


def build_ethernet(packet):
    return MACS + prepend_ethertype(packet)


def build_request(payload=b"", **fields):
    return build_ethernet(build_ip(build_tcp(payload, **fields)))


def build_reply(payload=b"", ports=(80, 40000), **fields):
    return build_ethernet(build_ip(build_tcp(payload, ports, **fields), SERVER, CLIENT))


def create_datagram(payload, port=40000):
    return build_ethernet(build_ip(build_udp(payload, (port, 9999))))


def build_server_name_extension(name):
    return struct.pack(">HHHBH", 0, len(name) + 5, len(name) + 3, 0, len(name)) + name


def get_unpadded_samples(sessions):
    return [bytes(sample).rstrip(b"\0") for sample in sessions.samples]


class Connection:
    """Builds the Ethernet frames of one TCP connection, with consistent sequence numbers."""

    def __init__(
        self,
        port=40000,
        starts=(1000, 5_000_000),
        hosts=(CLIENT, SERVER),
        mss=(None, None),
        options=b"",
    ):
        """`mss` is what each side advertises. `options` are the TCP options of later segments."""
        self._ports, self._hosts, self._next = (port, 80), hosts, list(starts)
        self._mss, self._options = mss, options

    def open(self):
        return [self._build_frame(0, SYN), self._build_frame(1, SYN | ACK), self.send()]

    def send(self, payload=b"", flags=ACK):
        return self._build_frame(0, flags, payload)

    def reply(self, payload=b"", flags=ACK):
        return self._build_frame(1, flags, payload)

    def close(self):
        return [self.send(flags=FIN | ACK), self.reply(flags=FIN | ACK), self.send()]

    def _build_frame(self, side, flags, payload=b""):
        step, sequence = 1 - 2 * side, self._next[side]
        self._next[side] += len(payload) + bool(flags & (SYN | FIN))
        options = self._options
        if flags & SYN and self._mss[side] is not None:
            options += struct.pack(">BBH", 2, 4, self._mss[side])
        segment = build_tcp(
            payload, self._ports[::step], flags, sequence, options, ack=self._next[1 - side]
        )
        return build_ethernet(build_ip(segment, *self._hosts[::step]))


def _build_ppp(packet):
    return (b"\x00\x21" if packet[0] >> 4 == 4 else b"\x00\x57") + packet


def _build_pppoe(packet):
    return struct.pack(">HHH", 0x1100, 1, len(packet) + 2) + _build_ppp(packet)


def build_wifi(packet, control=0x08, flags=0x01, extra_fields=b""):
    return (
        bytes([control, flags, 0, 0])
        + MACS
        + MACS[:6]
        + bytes(2)
        + extra_fields
        + SNAP
        + prepend_ethertype(packet)
    )


def _get_address_family(packet):
    return 2 if packet[0] >> 4 == 4 else 30


def _build_llc(packet):
    return MACS + struct.pack(">H", len(packet) + 8) + SNAP + prepend_ethertype(packet)


def _build_nflog(packet, order):
    attributes = struct.pack(order + "HH4x HH5s3x HH", 8, 1, 9, 10, b"drop", len(packet) + 4, 9)
    return (
        bytes([_get_address_family(packet) if packet[0] >> 4 == 4 else 10, 0, 0, 1])
        + attributes
        + packet
    )


def build_backbone_frame(frame, service_id=7):
    return MACS + bytes.fromhex("88a8 000a 88e7") + struct.pack(">I", service_id) + frame


# name: (link type, function that wraps an IP packet)
LINKS = {
    "ethernet": (1, build_ethernet),
    "padded": (1, lambda packet: build_ethernet(packet) + b"\xee" * 18),
    "vlan": (1, lambda packet: MACS + b"\x81\x00\x00\x05" + prepend_ethertype(packet)),
    "qinq": (
        1,
        lambda packet: MACS + b"\x88\xa8\x00\x05\x81\x00\x00\x06" + prepend_ethertype(packet),
    ),
    "llc": (1, _build_llc),
    "mpls": (1, lambda packet: MACS + bytes.fromhex("8847 00064040 00065140") + packet),
    "pseudowire": (
        1,
        lambda packet: MACS + bytes.fromhex("8847 00065140 00000000") + build_ethernet(packet),
    ),
    "pppoe in vlan": (1, lambda packet: MACS + b"\x81\x00\x00\x05\x88\x64" + _build_pppoe(packet)),
    "pppoe": (51, _build_pppoe),
    "ppp": (9, _build_ppp),
    "ppp compressed": (9, lambda packet: _build_ppp(packet)[1:]),
    "ppp in hdlc": (50, lambda packet: b"\xff\x03" + _build_ppp(packet)),
    "cisco hdlc": (104, lambda packet: b"\x0f\x00" + prepend_ethertype(packet)),
    "sll": (113, lambda packet: struct.pack(">HHH8x", 0, 1, 6) + prepend_ethertype(packet)),
    "sll2": (
        276,
        lambda packet: (
            prepend_ethertype(packet)[:2] + struct.pack(">2xIHBB8x", 1, 1, 0, 6) + packet
        ),
    ),
    "raw": (101, lambda packet: packet),
    "null": (0, lambda packet: struct.pack("<I", _get_address_family(packet)) + packet),
    "loop": (108, lambda packet: struct.pack(">I", _get_address_family(packet)) + packet),
    "wifi": (105, build_wifi),
    "wifi qos ht": (105, lambda packet: build_wifi(packet, 0x88, 0x81, bytes(6))),
    "wifi four addresses": (105, lambda packet: build_wifi(packet, flags=3, extra_fields=MACS[:6])),
    "radiotap": (127, lambda packet: struct.pack("<HHI", 0, 8, 0) + build_wifi(packet)),
    "radiotap padded": (
        127,
        lambda packet: struct.pack("<HHIB", 0, 9, 2, 32) + build_wifi(packet, 0x88, 1, bytes(4)),
    ),
    "avs": (163, lambda packet: struct.pack(">II56x", 0x80211001, 64) + build_wifi(packet)),
    "prism": (119, lambda packet: struct.pack("<II136x", 0x44, 144) + build_wifi(packet)),
    "ppi": (192, lambda packet: struct.pack("<HHI", 0, 8, 105) + build_wifi(packet)),
    "nflog": (239, lambda packet: _build_nflog(packet, "<")),
    "pktap": (258, lambda packet: struct.pack("<3I96x", 108, 1, 1) + build_ethernet(packet)),
    "802.1ah": (1, lambda packet: build_backbone_frame(build_ethernet(packet))),
}
BIG_ENDIAN_NFLOG = 239, lambda packet: _build_nflog(packet, ">")

TUNNEL_HOSTS = "203.0.113.1", "203.0.113.2"


def _wrap_in_udp(port, header, body):
    return build_udp(header + body, (50000, port))


def _build_gre(flags, ethertype, fields, body):
    return 47, struct.pack(">HH", flags, ethertype) + fields + body


def _build_gtp(flags, key, body):
    return _wrap_in_udp(2152, struct.pack(">BBHI", flags, 0xFF, len(body), key), body)


# name: from an Ethernet frame and a tenant's key, to the protocol and body of the outer IP packet
TUNNELS = {
    "vxlan": lambda frame, key: _wrap_in_udp(4789, struct.pack(">II", 0x08 << 24, key << 8), frame),
    "vxlan on linux's port": lambda frame, key: _wrap_in_udp(
        8472, struct.pack(">II", 8 << 24, key << 8), frame
    ),
    "vxlan-gpe": lambda frame, key: _wrap_in_udp(
        4790, struct.pack(">B2xBI", 0x0C, 1 if frame[14] >> 4 == 4 else 2, key << 8), frame[14:]
    ),
    "geneve": lambda frame, key: _wrap_in_udp(
        6081, struct.pack(">HHI", 0, 0x6558, key << 8), frame
    ),
    "geneve with options": lambda frame, key: _wrap_in_udp(
        6081, b"\2\0" + frame[12:14] + struct.pack(">IHBB4x", key << 8, 0x108, 1, 1), frame[14:]
    ),
    "gtp-u": lambda frame, key: _build_gtp(0x30, key, frame[14:]),
    "gtp-u with an extension": lambda frame, key: _build_gtp(
        0x34, key, bytes.fromhex("00000085 01100900") + frame[14:]
    ),
    "gre with every field": lambda frame, key: _build_gre(
        0xB000, int.from_bytes(frame[12:14]), struct.pack(">4xI4x", key), frame[14:]
    ),
    "gre in udp": lambda frame, key: _wrap_in_udp(
        4754, struct.pack(">H2sI", 0x2000, frame[12:14], key), frame[14:]
    ),
    "nvgre": lambda frame, key: _build_gre(0x2000, 0x6558, struct.pack(">I", key << 8), frame),
    "pptp": lambda frame, key: _build_gre(
        0x3081, 0x880B, struct.pack(">HH8x", len(frame) - 12, key), _build_ppp(frame[14:])
    ),
    "erspan ii": lambda frame, key: _build_gre(
        0x1000, 0x88BE, struct.pack(">4xHH4x", 0x1000, key), frame
    ),
    "erspan iii": lambda frame, key: _build_gre(
        0x1000, 0x22EB, struct.pack(">4xHH6xH8x", 0x2000, key, 1), frame
    ),
    # These have no key, so only their outer addresses distinguish tenants.
    "erspan i": lambda frame, _: _build_gre(0, 0x88BE, b"", frame),
    "gre": lambda frame, _: _build_gre(0, int.from_bytes(frame[12:14]), b"", frame[14:]),
    "wccp": lambda frame, _: _build_gre(0, 0x883E, bytes(4), frame[14:]),
    "ip-in-ip": lambda frame, _: (4 if frame[14] >> 4 == 4 else 41, frame[14:]),
}
KEYLESS_TUNNELS = "erspan i", "gre", "wccp", "ip-in-ip"


def encapsulate_frame(tunnel_name, frame, key=5, hosts=TUNNEL_HOSTS):
    return build_ethernet(build_ip(TUNNELS[tunnel_name](frame, key), *hosts))


def build_pcap(frames, link=1, order="<", nanoseconds=False, snap=None):
    """Build a pcap file. Each frame is (seconds, bytes), or bytes alone for 1 ms spacing."""
    magic, ticks_per_s = (0xA1B23C4D, 10**9) if nanoseconds else (0xA1B2C3D4, 10**6)
    parts = [struct.pack(order + "IHH8xII", magic, 2, 4, snap or 262144, link)]
    for number, frame in enumerate(frames):
        seconds, data = frame if isinstance(frame, tuple) else (number / 1000, frame)
        time = divmod(EPOCH * ticks_per_s + round(seconds * ticks_per_s), ticks_per_s)
        parts.append(struct.pack(order + "IIII", *time, len(data[:snap]), len(data)) + data[:snap])
    return b"".join(parts)


def build_block(block_type, body, order="<"):
    body += bytes(-len(body) % 4)
    size = struct.pack(order + "I", len(body) + 12)
    return struct.pack(order + "I", block_type) + size + body + size


def build_section_block(order="<"):
    return build_block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1), order)


def build_interface_block(link=1, resolution=6, offset_s=0, order="<"):
    fields = link, 0, 9, 1, resolution, 14, 8, offset_s
    return build_block(1, struct.pack(order + "H2xI HHB3x HHq 4x", *fields), order)


def build_packet_block(frame, ticks, interface_index=0, order="<"):
    header = struct.pack(
        order + "5I", interface_index, *divmod(ticks, 1 << 32), len(frame), len(frame)
    )
    return build_block(6, header + frame, order)


def read_tshark_fields(path, *fields):
    """Return a row for each frame, with the first value of each of `fields`."""
    options = ["-o", "ip.defragment:false", "-o", "ipv6.defragment:false", "-E", "occurrence=f"]
    options += ["-d", "udp.port==8472,vxlan"]
    command = [
        "tshark",
        "-n",
        "-r",
        path,
        "-T",
        "fields",
        *options,
        *(f"-e{field}" for field in fields),
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [line.split("\t") for line in lines]


def follow_tcp_streams(path):
    """Return the bytes of both directions of each connection, as tshark reassembles them."""
    numbers = sorted({number for (number,) in read_tshark_fields(path, "tcp.stream") if number})
    command = [
        "tshark",
        "-n",
        "-q",
        "-r",
        path,
        *(f"-zfollow,tcp,raw,{number}" for number in numbers),
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    reports = [report.split("\n=")[0] for report in output.split("\nNode 1: ")[1:]]
    return [bytes.fromhex(report.partition("\n")[2]) for report in reports]
