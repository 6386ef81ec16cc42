"""Zeroes the header fields that identify a host or a connection, in a session's copy of them.

Options and extensions can hold addresses, times and sequence numbers too, so they keep only their
kind and length, unless known to be harmless. The firmware's masks.c implements the same rules.
"""

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.traffic.headers import UDP
from tcc.runtime.traffic.jit import jitable, read_u8
from tcc.runtime.traffic.packets import get_extension_size

_NO_OPERATION, _WINDOW_SCALE = 1, 3


@jitable
def mask_identifiers(
    headers: NDArray[np.uint8], data: memoryview, ip: int, transport: int, payload: int
) -> None:
    """Zero the addresses, ports and other identifying fields in `headers`.

    `headers` is a possibly truncated copy of `data[ip:payload]`, which must be fully captured.
    """
    if read_u8(data, ip) >> 4 == 4:
        protocol, offset = read_u8(data, ip + 9), (read_u8(data, ip) & 15) << 2
        _zero_range(headers, 4, 6)  # id
        _zero_range(headers, 10, offset)  # checksum, addresses, options
    else:
        protocol, offset = read_u8(data, ip + 6), 40
        if len(headers) > 1:
            headers[1] &= 0xF0
        _zero_range(headers, 2, 4)  # with those four bits, the flow label
        _zero_range(headers, 8, offset)  # addresses
    while ip + offset < transport:
        size = get_extension_size(data, ip + offset, protocol)
        _zero_range(headers, offset + 2, offset + size)
        protocol, offset = read_u8(data, ip + offset), offset + size
    if protocol == UDP:
        _zero_range(headers, offset, offset + 4)  # ports
        _zero_range(headers, offset + 6, offset + 8)  # checksum
        return
    _zero_range(headers, offset, offset + 12)  # ports, sequence and acknowledgement numbers
    _zero_range(headers, offset + 16, offset + 18)  # checksum
    offset, end = offset + 20, payload - ip
    while offset < end:
        option_type = read_u8(data, ip + offset)
        if option_type <= _NO_OPERATION:
            offset += 1
            continue
        size = read_u8(data, ip + offset + 1)
        if size < 2 or offset + size > end:
            _zero_range(headers, offset, end)
            return
        if option_type > _WINDOW_SCALE:
            _zero_range(headers, offset + 2, offset + size)
        offset += size


@jitable
def _zero_range(headers: NDArray[np.uint8], start: int, end: int) -> None:
    for index in range(start, min(end, len(headers))):
        headers[index] = 0
