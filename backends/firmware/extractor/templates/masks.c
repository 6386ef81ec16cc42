/* Zeroes the header fields that identify a host or a connection. */

typedef struct {
    input_byte *bytes; /* the prefix of a packet that fits in the sample */
    size_t size;
} header_copy;

static void zero_range(header_copy copy, size_t start, size_t end)
{
    for (size_t offset = start; offset < end && offset < copy.size; offset++) copy.bytes[offset] = ZERO;
}

/* Zeroes all but each option's kind and length, except for the segment size and the window scale. */
static void mask_tcp_options(header_copy copy, const uint8_t *ip, size_t offset, size_t end)
{
    while (offset < end) {
        const size_t kind = ip[offset], size = kind <= 1 ? 1 : ip[offset + 1];
        if (kind > 1 && (size < 2 || offset + size > end)) {
            zero_range(copy, offset, end);
            return;
        }
        if (kind > 3) zero_range(copy, offset + 2, offset + size);
        offset += size;
    }
}

static void mask_headers(header_copy copy, const packet *pkt)
{
    const uint8_t *ip = pkt->frame + pkt->ip;
    size_t offset = pkt->version == 4 ? (ip[0] & 15u) * 4 : 40;
    unsigned protocol = ip[pkt->version == 4 ? 9 : 6];
    if (pkt->version == 4) {
        zero_range(copy, 4, 6);       /* id */
        zero_range(copy, 10, offset); /* checksum, addresses, options */
    } else {
        if (copy.size > 1) copy.bytes[1] = (input_byte)((ip[1] & 0xF0) + ZERO);
        zero_range(copy, 2, 4);      /* with those four bits, the flow label */
        zero_range(copy, 8, offset); /* addresses */
    }
    while (offset < pkt->transport - pkt->ip) {
        const size_t size = get_extension_size(protocol, ip + offset);
        zero_range(copy, offset + 2, offset + size);
        protocol = ip[offset];
        offset += size;
    }
    if (protocol == UDP) {
        zero_range(copy, offset, offset + 4);     /* ports */
        zero_range(copy, offset + 6, offset + 8); /* checksum */
    } else {
        zero_range(copy, offset, offset + 12);      /* ports, sequence and acknowledgement numbers */
        zero_range(copy, offset + 16, offset + 18); /* checksum */
        mask_tcp_options(copy, ip, offset + 20, pkt->payload - pkt->ip);
    }
}
