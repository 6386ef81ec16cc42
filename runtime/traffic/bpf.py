"""Compiles a filter expression in tcpdump's syntax to classic BPF, with the system's libpcap."""

import ctypes
import os
import struct
from ctypes import c_char_p, c_int, c_uint, c_void_p
from functools import cache
from typing import NamedTuple

from tcc.runtime.errors import TccError

# Debian kept the name of an old version. Other distributions and macOS use the others.
_LIBRARY_NAMES = "libpcap.so.1", "libpcap.so.0.8", "libpcap.so", "libpcap.A.dylib"
_ERROR_BYTES = 256  # PCAP_ERRBUF_SIZE
_MAX_SNAP_BYTES = 262_144
_INTERFACE_DOWN = -9  # PCAP_ERROR_IFACE_NOT_UP
_INSTRUCTION = struct.Struct("HBBI")
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06  # each with a constant operand


class Instruction(NamedTuple):
    code: int
    true_offset: int = 0  # of a conditional jump
    false_offset: int = 0
    operand: int = 0


Program = tuple[Instruction, ...]
ACCEPT_ALL: Program = (Instruction(RETURN, operand=_MAX_SNAP_BYTES),)


class ProgramDescriptor(ctypes.Structure):
    """libpcap's `struct bpf_program`."""

    _fields_ = (("count", c_uint), ("instructions", c_void_p))


@cache
def load_libpcap() -> ctypes.CDLL:
    for name in _LIBRARY_NAMES:
        try:
            libpcap = ctypes.CDLL(name)
        except OSError:
            continue
        libpcap.pcap_create.restype = libpcap.pcap_open_offline.restype = c_void_p
        libpcap.pcap_geterr.restype = c_char_p
        return libpcap
    raise TccError("--filter needs libpcap: install it (on Debian, `apt install libpcap0.8`)")


def compile_file_filter(expression: str, link: int) -> Program:
    """Return the program for frames of the type `link` in a file, as `tcpdump -r` compiles it."""
    # Only for a file does libpcap translate link types, and match every system's IPv6 family.
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb"):
        with os.fdopen(write_descriptor, "wb") as pipe:
            pipe.write(struct.pack("=IHH8xII", 0xA1B2C3D4, 2, 4, _MAX_SNAP_BYTES, link))
        handle = _open_handle("pcap_open_offline", f"/dev/fd/{read_descriptor}")
    try:
        return _compile_expression(handle, expression, f"link type {link}")
    finally:
        load_libpcap().pcap_close(handle)


def compile_interface_filter(expression: str, name: str) -> Program:
    """Return the program for the Ethernet interface `name`, as `tcpdump -i` compiles it.

    The kernel moves a VLAN tag to the frame's metadata. Only for an open interface does libpcap
    generate the code that reads it there.
    """
    libpcap, handle = load_libpcap(), _open_handle("pcap_create", name)
    try:
        if (status := libpcap.pcap_activate(handle)) < 0:
            reason = "it is down" if status == _INTERFACE_DOWN else _get_error(handle)
            raise TccError(f"cannot compile --filter for {name}: {reason}")
        return _compile_expression(handle, expression, name)
    finally:
        libpcap.pcap_close(handle)


def set_snap_length(program: Program, snap_bytes: int) -> Program:
    """Return `program` changed to keep the first `snap_bytes` of each frame that it accepts."""
    return tuple(
        step._replace(operand=snap_bytes) if step.code == RETURN and step.operand else step
        for step in program
    )


def encode_program(program: Program) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(b"".join(_INSTRUCTION.pack(*step) for step in program))


def _open_handle(function_name: str, source: str) -> c_void_p:
    error = ctypes.create_string_buffer(_ERROR_BYTES)
    if not (address := getattr(load_libpcap(), function_name)(os.fsencode(source), error)):
        raise TccError(f"cannot compile --filter: {error.value.decode(errors='replace')}")
    return c_void_p(address)


def _compile_expression(handle: c_void_p, expression: str, input_name: str) -> Program:
    libpcap, descriptor = load_libpcap(), ProgramDescriptor()
    text, is_optimized, netmask = os.fsencode(expression), c_int(1), c_uint(0)
    if libpcap.pcap_compile(handle, ctypes.byref(descriptor), text, is_optimized, netmask):
        reason = _get_error(handle)
        raise TccError(f"--filter {expression!r} is invalid for {input_name}: {reason}")
    code = ctypes.string_at(descriptor.instructions, descriptor.count * _INSTRUCTION.size)
    libpcap.pcap_freecode(ctypes.byref(descriptor))
    return tuple(map(Instruction._make, _INSTRUCTION.iter_unpack(code)))


def _get_error(handle: c_void_p) -> str:
    return str(load_libpcap().pcap_geterr(handle).decode(errors="replace"))
