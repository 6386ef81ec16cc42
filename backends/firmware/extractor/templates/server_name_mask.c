/* Zeroes the server name in a TLS server_name extension and in an HTTP Host header. Both are found
 * by their signature at any offset. `bytes` holds each byte plus ZERO. */

enum { EXTENSION_HEADER_BYTES = 9 };

static int read_input_be16(const input_byte *bytes) { return (bytes[0] - ZERO) << 8 | (bytes[1] - ZERO); }

static void mask_tls_names(input_byte *bytes, size_t size)
{
    for (size_t offset = 0; offset + EXTENSION_HEADER_BYTES < size;) {
        /* The extension's type (0) and size, the list's size, the name's type (0) and its size. */
        const input_byte *header = bytes + offset++;
        if (header[0] != ZERO || header[1] != ZERO) continue;
        const int name_size = header[8] - ZERO;
        if (read_input_be16(header + 4) != name_size + 3 || read_input_be16(header + 2) != name_size + 5 || read_input_be16(header + 6)) continue;
        offset += EXTENSION_HEADER_BYTES - 1;
        for (const size_t end = min_size(offset + (size_t)name_size, size); offset < end; offset++) bytes[offset] = ZERO;
    }
}

static void mask_http_hosts(input_byte *bytes, size_t size)
{
    static const char name[] = "host";
    for (size_t offset = 0; offset + 5 < size;) {
        const input_byte *line = bytes + offset++;
        if (line[0] != '\n' + ZERO || line[5] != ':' + ZERO) continue;
        size_t matched = 0;
        while (matched < 4 && ((line[1 + matched] - ZERO) | 0x20) == name[matched]) matched++;
        if (matched < 4) continue;
        for (offset += 5; offset < size && (bytes[offset] == ' ' + ZERO || bytes[offset] == '\t' + ZERO);) offset++;
        while (offset < size && bytes[offset] != '\r' + ZERO && bytes[offset] != '\n' + ZERO) bytes[offset++] = ZERO;
    }
}
