"""The client of the firmware's serial protocol, for a board, QEMU or tcc's board emulator."""

import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import serial
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.board import protocol
from tcc.runtime.board.protocol import BAUD_RATE, END, FrameKind, RequestStatus, SerialFrame
from tcc.runtime.errors import TccError

MAX_ATTEMPTS = 4
HELLO_TIMEOUT_SECONDS = 1.0
REQUEST_TIMEOUT_SECONDS = 15.0  # 240 M cycles on a board that fell back to 16 MHz
_IDENTITY = struct.Struct("<5I")


class ByteStream(Protocol):
    def write(self, data: bytes) -> None: ...

    def read(self, timeout_seconds: float) -> bytes:
        """Return the available bytes, or no bytes if none arrive within `timeout_seconds`."""


@frozen
class ClassifyResponse:
    output: NDArray[np.int8]
    cycles: int | None  # None where no cycle counter runs, as in emulators
    distance: int | None = None  # to the prototypes, in a build with `unknown`


class Client:
    """Sends requests to the firmware, after checking that it matches the image `flash`."""

    def __init__(
        self, transport: ByteStream, flash: bytes, timeout_seconds: float = REQUEST_TIMEOUT_SECONDS
    ) -> None:
        self._transport, self._timeout_seconds = transport, timeout_seconds
        self._sequence, self._partial_frame = 0, b""
        identity, clock_bytes = self._exchange_frames(FrameKind.HELLO, b"", HELLO_TIMEOUT_SECONDS)
        if len(identity) != _IDENTITY.size or identity not in flash:
            hint = "flash this build's firmware.bin"
            raise TccError(f"the board runs another build's firmware: {hint}")
        self.request_bytes: int = _IDENTITY.unpack(identity)[-1]
        self.clock_hz = int.from_bytes(clock_bytes, "little")

    def classify(self, row: NDArray[np.int8], kind: int = FrameKind.CLASSIFY) -> ClassifyResponse:
        """Classify `row`: a model input, or a packed table row if `kind` is `FrameKind.ADDON`."""
        return parse_classify_response(*self.send_request(kind, row.tobytes()))

    def send_request(self, kind: int, body: bytes = b"") -> list[bytes]:
        """Send a request, retrying on timeout, and return the bodies of its replies."""
        return self._exchange_frames(kind, body, self._timeout_seconds)

    def _exchange_frames(self, kind: int, body: bytes, timeout_seconds: float) -> list[bytes]:
        self._sequence = (self._sequence + 1) % 256
        request = protocol.encode_frame(SerialFrame(kind, self._sequence, body))
        replies: list[bytes] = []
        for _ in range(MAX_ATTEMPTS):
            if kind < FrameKind.ADDON:
                replies = []  # a retry reruns these; add-on requests are only acknowledged
            self._transport.write(request)
            for frame in self._receive_frames(timeout_seconds + len(request) * 10 / BAUD_RATE):
                if frame.kind == FrameKind.REPLY:
                    replies.append(frame.body)
                    continue
                status, reply_count = struct.unpack("<BH", frame.body)
                if status != RequestStatus.OK:
                    reason = "invalid size" if status == RequestStatus.BAD_SIZE else "unknown kind"
                    raise TccError(
                        f"the firmware rejected request kind {kind} ({len(body)} bytes): {reason}"
                    )
                if reply_count == len(replies):
                    return replies
                if kind >= FrameKind.ADDON:
                    raise TccError(
                        f"a reply was corrupted ({len(replies)} of {reply_count} arrived): "
                        "check the serial cable"
                    )
                break
        raise TccError(
            f"the firmware did not respond to request kind {kind} in {MAX_ATTEMPTS} attempts "
            f"(timeout {timeout_seconds:g} s): check the port, flash firmware.bin, reset the board"
        )

    def _receive_frames(self, timeout_seconds: float) -> Iterator[SerialFrame]:
        """Yield the current request's response frames, until none arrives for `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0 and (
            data := self._transport.read(remaining_seconds)
        ):
            *escaped_frames, self._partial_frame = (self._partial_frame + data).split(END)
            for frame in map(protocol.decode_frame, escaped_frames):
                if frame and frame.kind >= FrameKind.REPLY and frame.sequence == self._sequence:
                    yield frame
                    deadline = time.monotonic() + timeout_seconds


def parse_classify_response(reply: bytes, distance_reply: bytes = b"") -> ClassifyResponse:
    cycles = int.from_bytes(reply[:4], "little")
    distance = int.from_bytes(distance_reply, "little") if distance_reply else None
    return ClassifyResponse(np.frombuffer(reply, np.int8, offset=4), cycles or None, distance)


@frozen
class SerialTransport:
    port: serial.SerialBase

    def write(self, data: bytes) -> None:
        self.port.write(data)

    def read(self, timeout_seconds: float) -> bytes:
        deadline, data = time.monotonic() + timeout_seconds, b""
        while not data and time.monotonic() < deadline:
            data = self.port.read(self.port.in_waiting or 1)
        return data


@contextmanager
def open_port(port: str) -> Iterator[SerialTransport]:
    """Open `port`, which is a device path or a pyserial URL."""
    try:
        serial_port = serial.serial_for_url(
            port, BAUD_RATE, timeout=0.05, write_timeout=REQUEST_TIMEOUT_SECONDS
        )
    except (serial.SerialException, ValueError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or cause
        if isinstance(cause, PermissionError):
            reason = f"{reason}; on Linux, join the group that owns it, usually dialout"
        raise TccError(f"cannot open the serial port {port}: {reason}") from None
    with serial_port:
        try:
            yield SerialTransport(serial_port)
        except serial.SerialException as error:
            raise TccError(f"I/O error on the serial port {port}: {error}") from None
