"""Opens the packet sockets of a Linux interface, each with a ring buffer that the kernel fills.

packet(7) and the kernel's packet_mmap document describe the options and the ring (TPACKET_V3).
"""

import ctypes
import errno
import mmap
import os
import socket
import struct
import sys
from contextlib import ExitStack

from tcc.runtime.errors import TccError
from tcc.runtime.traffic import bpf
from tcc.runtime.traffic.bpf import Instruction
from tcc.runtime.traffic.frames import ETHERNET

BLOCK_BYTES, MIN_BLOCK_COUNT = 1 << 17, 32
BLOCK_MILLISECONDS = 20  # timeout after which the kernel releases a partial block

_SOL_PACKET, _ETH_P_ALL, _ATTACH_FILTER = 263, 3, 26
_ADD_MEMBERSHIP, _RX_RING, _STATISTICS, _VERSION, _FANOUT = 1, 5, 6, 10, 18
_PROMISCUOUS, _TPACKET_V3 = 1, 2
_FANOUT_HASH, _FANOUT_ROLLOVER = 0, 0x1000  # with the flag, a full ring overflows into the others
_MAX_FANOUT_ATTEMPTS = 4
_LOOPBACK, _RAW_IP = 772, 101
# From the kernel's hardware types to pcap's link types. Those of tunnels and PPP have no header.
_LINK_TYPES = {1: ETHERNET, _LOOPBACK: ETHERNET, 801: 105, 802: 119, 803: 127}
_LINK_TYPES |= dict.fromkeys((512, 519, 65534), _RAW_IP)

_DROP_ALL = (Instruction(bpf.RETURN),)
_PACKET_TYPE_OFFSET, _OUTGOING = 0xFFFFF004, 4  # SKF_AD_OFF + SKF_AD_PKTTYPE, PACKET_OUTGOING
# Loopback shows each frame twice. PACKET_IGNORE_OUTGOING would need Linux 4.20, and no fan-out.
_DROP_OUTGOING = (
    Instruction(bpf.LOAD_WORD, operand=_PACKET_TYPE_OFFSET),
    Instruction(bpf.JUMP_IF_EQUAL, false_offset=1, operand=_OUTGOING),
    *_DROP_ALL,
)


def is_interface(name: str) -> bool:
    try:
        return bool(socket.if_nametoindex(name))
    except (OSError, ValueError):
        return False


class Interface:
    """Holds `socket_count` sockets on the interface `name`, which share its frames.

    They capture nothing until `start_capture`. Closing `stack` closes them.
    """

    def __init__(
        self, name: str, socket_count: int, ring_bytes: int, expression: str, stack: ExitStack
    ) -> None:
        self.name = name
        self.sockets = [stack.enter_context(_open_socket(name)) for _ in range(socket_count)]
        hardware_type = self.sockets[0].getsockname()[3]
        if hardware_type not in _LINK_TYPES:
            hint = f"pipe in `tcpdump -U -w - -i {name}`"
            raise TccError(f"{name} has the unsupported hardware type {hardware_type}: {hint}")
        self.link = _LINK_TYPES[hardware_type]
        prefix = _DROP_OUTGOING if hardware_type == _LOOPBACK else ()
        self._program = prefix + self._compile_filter(expression)
        self.stop_capture()
        block_count = max(ring_bytes // socket_count // BLOCK_BYTES, MIN_BLOCK_COUNT)
        self.rings = [stack.enter_context(_map_ring(item, block_count)) for item in self.sockets]
        membership = socket.if_nametoindex(name), _PROMISCUOUS
        _set_option(self.sockets[0], _ADD_MEMBERSHIP, "iH10x", *membership)
        for packet_socket in self.sockets:
            packet_socket.bind((name, _ETH_P_ALL))
        if socket_count > 1:
            self._join_fanout_group()

    @property
    def is_deleted(self) -> bool:
        return not self.sockets[0].getsockname()[0]

    def start_capture(self, snap_bytes: int) -> None:
        """Capture the first `snap_bytes` of each matching frame from now on."""
        try:
            self._attach_program(bpf.set_snap_length(self._program, snap_bytes))
        except OSError as error:
            raise TccError(
                f"the kernel rejected the {len(self._program):,} instructions of --filter "
                f"({error.strerror}): simplify it, or pipe in `tcpdump -U -w - -i {self.name}`"
            ) from None

    def stop_capture(self) -> None:
        """Stop capturing. The frames in the rings can still be read."""
        self._attach_program(_DROP_ALL)

    def read_drop_count(self) -> int:
        """Return the number of packets dropped because a ring was full, since the last call."""
        counts = (item.getsockopt(_SOL_PACKET, _STATISTICS, 12) for item in self.sockets)
        return sum(struct.unpack("3I", data)[1] for data in counts)

    def read_link_error(self) -> bool:
        """Return whether the interface has gone down since the last call."""
        return max(item.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for item in self.sockets) > 0

    def _compile_filter(self, expression: str) -> bpf.Program:
        if not expression:
            return bpf.ACCEPT_ALL
        if self.link == ETHERNET:
            return bpf.compile_interface_filter(expression, self.name)
        return bpf.compile_file_filter(expression, self.link)

    def _attach_program(self, program: bpf.Program) -> None:
        code = bpf.encode_program(program)
        descriptor = struct.pack("HP", min(len(program), 0xFFFF), ctypes.addressof(code))
        for packet_socket in self.sockets:
            packet_socket.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, descriptor)

    def _join_fanout_group(self) -> None:
        """Join a group with a random id, since the kernel can choose one only from Linux 4.12."""
        for attempt_number in range(1, _MAX_FANOUT_ATTEMPTS + 1):
            group = int.from_bytes(os.urandom(2)) | (_FANOUT_HASH | _FANOUT_ROLLOVER) << 16
            try:
                for packet_socket in self.sockets:
                    _set_option(packet_socket, _FANOUT, "I", group)
                return
            except OSError as error:  # EINVAL if the id is in use, or the interface is down
                if error.errno != errno.EINVAL or attempt_number == _MAX_FANOUT_ATTEMPTS:
                    reason = f"{error.strerror}. The interface must be up"
                    raise TccError(f"cannot use --fanout on {self.name}: {reason}") from None


def _open_socket(name: str) -> socket.socket:
    if sys.platform != "linux":
        raise TccError(f"tcc captures only on Linux: pipe in `tcpdump -U -w - -i {name}`")
    try:
        packet_socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    except PermissionError:
        raise TccError(
            f"capturing on {name} needs root or CAP_NET_RAW. Or pipe in "
            f"`sudo tcpdump -U -w - -i {name}`, and pass - as the input"
        ) from None
    packet_socket.bind((name, 0))  # no protocol yet, so nothing arrives before the ring
    return packet_socket


def _map_ring(packet_socket: socket.socket, block_count: int) -> mmap.mmap:
    ring_bytes, layout = BLOCK_BYTES * block_count, (BLOCK_BYTES, block_count) * 2
    _set_option(packet_socket, _VERSION, "i", _TPACKET_V3)
    try:
        _set_option(packet_socket, _RX_RING, "5I8x", *layout, BLOCK_MILLISECONDS)
    except OSError as error:
        reason = f"{error.strerror}. Lower --ring-mb"
        raise TccError(f"cannot allocate a ring buffer of {ring_bytes:,} B: {reason}") from None
    return mmap.mmap(packet_socket.fileno(), ring_bytes)


def _set_option(packet_socket: socket.socket, option: int, layout: str, *values: int) -> None:
    packet_socket.setsockopt(_SOL_PACKET, option, struct.pack(layout, *values))
