"""Upper bounds on the extractor's memory. Imports nothing heavy, as `tcc analyze` uses it."""

from tcc.runtime.traffic.options import SequenceOptions, SessionTableOptions

HEADER_BYTES = 512  # the maximum before the payload, in a frame sent over the serial port
RECORD_BYTES = 12  # before each such frame: its time, link type and size

MAX_PENDING = 8  # TCP segments that a session holds out of order
HISTORY_SIZE = 32  # recent datagrams that are searched for duplicates

_SESSION_BYTES = 60  # excluding the sample
_SEGMENT_BYTES, _REASSEMBLY_BYTES, _CONNECTION_BYTES = 16, 16, 104
_MSS_BYTES, _TIME_BYTES = 8, 8  # in a sequence's connection, and for each time that gaps need
_STATE_BYTES = 13 * HISTORY_SIZE + 232
_STACK_BYTES = 384  # from `feed` down to the model's entry, or to the callback's
_SEQUENCE_STACK_BYTES = 96
_CODE_BYTES, _MASK_CODE_BYTES, _NAME_MASK_CODE_BYTES = 12_800, 1024, 768
_SEQUENCE_CODE_BYTES, _SEQUENCE_PAYLOAD_CODE_BYTES = 1280, 1536


def estimate_ram_bytes(options: SessionTableOptions, slot_count: int, class_count: int = 0) -> int:
    """Return an upper bound on the extractor's RAM, including its stack."""
    stack_bytes = _STACK_BYTES + _SEQUENCE_STACK_BYTES * isinstance(options, SequenceOptions)
    return slot_count * _count_slot_bytes(options) + class_count + _STATE_BYTES + stack_bytes


def _count_slot_bytes(options: SessionTableOptions) -> int:
    """Return the size of one `sample` and two `connection` structures, as in session_state.c."""
    session_bytes, segment_bytes = _SESSION_BYTES + options.row_bytes, _SEGMENT_BYTES
    reassembly_bytes, connection_bytes = _REASSEMBLY_BYTES, _CONNECTION_BYTES
    if isinstance(options, SequenceOptions):
        session_bytes, connection_bytes = session_bytes + 2, connection_bytes + _MSS_BYTES
        if options.length:
            segment_bytes += 4  # the segment's size in the sample, and its captured size
        else:
            reassembly_bytes -= 8  # the sample has no bytes to commit
        if options.gaps:
            segment_bytes = _align_size(segment_bytes + _TIME_BYTES)
            reassembly_bytes += _TIME_BYTES
    reassembly_bytes += MAX_PENDING * segment_bytes
    return _align_size(session_bytes) + reassembly_bytes + 2 * connection_bytes


def _align_size(size: int) -> int:
    return size + -size % 8


def estimate_flash_bytes(options: SessionTableOptions) -> int:
    flash_bytes = _CODE_BYTES + _MASK_CODE_BYTES * options.headers
    if isinstance(options, SequenceOptions):
        flash_bytes += _SEQUENCE_CODE_BYTES + _SEQUENCE_PAYLOAD_CODE_BYTES * (options.length > 0)
    return flash_bytes + _NAME_MASK_CODE_BYTES * options.mask_server_name


def get_request_bytes(options: SessionTableOptions) -> int:
    """Return the frame buffer's size in bytes: a record header, frame headers and one sample."""
    return RECORD_BYTES + min(HEADER_BYTES + options.length, 0xFFFF)
