"""Builds TLS ClientHello records from RFC 8446."""


def prefix_length(data, size=2):
    return len(data).to_bytes(size) + data


def build_extension(extension_type, body):
    return extension_type.to_bytes(2) + prefix_length(body)


def build_client_hello(name, *, random=bytes(range(32)), key_share=b"k" * 32, record_bytes=16384):
    """Build a ClientHello whose server name follows its key share, in records of `record_bytes`."""
    extensions = build_extension(51, prefix_length(b"\x11\xec" + prefix_length(key_share)))
    if name:
        extensions += build_extension(0, prefix_length(b"\0" + prefix_length(name.encode())))
    extensions += build_extension(16, prefix_length(b"\x02h2")) + build_extension(23, b"")
    body = b"\3\3" + random + prefix_length(b"s" * 32, 1) + prefix_length(b"\x13\1\x13\2")
    message = b"\1" + prefix_length(body + b"\1\0" + prefix_length(extensions), 3)
    starts = range(0, len(message), record_bytes)
    return b"".join(b"\x16\3\1" + prefix_length(message[i : i + record_bytes]) for i in starts)
