"""Zeroes the server name in payload bytes: in a TLS server_name extension and an HTTP Host header.

Both are found by their signature at any offset, not by parsing from the first byte. That also
covers a second ClientHello, STARTTLS, DTLS, a proxy's tunnel and a sample with a gap. The
firmware's server_name_mask.c implements the same rules.
"""

import re
import struct

import numpy as np
from numpy.typing import NDArray

# The extension's type (0) and size, the list's size, the name's type (0) and the name's size.
_EXTENSION_HEADER = struct.Struct(">HHHBH")
_MAX_NAME_BYTES = 255
_HOST_HEADER = re.compile(rb"\nhost:[ \t]*([^\r\n]*)", re.IGNORECASE)


def mask_server_names(payloads: NDArray[np.uint8]) -> None:
    """Zero the server names in each row of `payloads`, in place."""
    _mask_tls_names(payloads)
    may_have_host = (payloads[:, :-5] == ord("\n")) & (payloads[:, 5:] == ord(":"))
    for row in np.flatnonzero(may_have_host.any(axis=1)).tolist():
        for match in _HOST_HEADER.finditer(payloads[row].tobytes()):
            payloads[row, match.start(1) : match.end(1)] = 0


def _mask_tls_names(payloads: NDArray[np.uint8]) -> None:
    if payloads.shape[1] <= _EXTENSION_HEADER.size:
        return
    # The low bytes of the three sizes select the candidates.
    extension_sizes, list_sizes, name_sizes = payloads[:, 3:-5], payloads[:, 5:-3], payloads[:, 8:]
    rows, offsets = np.nonzero((extension_sizes - list_sizes == 2) & (list_sizes - name_sizes == 3))
    masked_end = 0, 0
    for row, offset in zip(rows.tolist(), offsets.tolist(), strict=True):
        *fields, size = _EXTENSION_HEADER.unpack_from(payloads[row].data, offset)
        is_header = fields == [0, size + 5, size + 3, 0] and size <= _MAX_NAME_BYTES
        if is_header and (row, offset) >= masked_end:
            start = offset + _EXTENSION_HEADER.size
            payloads[row, start : start + size] = 0
            masked_end = row, start + size
