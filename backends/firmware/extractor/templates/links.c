{% from "macros.j2" import case_labels, no_ip with context %}
/* Link headers. Each function takes a frame, the offset of a header and the frame's size, and
 * returns the offset of the IP header. If there is none, it returns that size or more. */
{% if is_linux %}

#define NO_IP ((size_t)1 << 40) /* less a status: the reason is not a truncated frame */
{% endif %}

#define DIRECTIONAL_BIT {{ "0x%X" % links.DIRECTIONAL_BIT }}u /* replies may come through a tunnel with another key */

/* Returns an id for the tunnel with the 24-bit `key`, inside the tunnel `outer_id`. */
static uint32_t derive_tunnel_id(uint32_t outer_id, uint32_t scope, uint32_t key)
{
    const uint64_t product = (uint64_t)(outer_id * 31 + scope) * {{ "0x%X" % links.HASH_MULTIPLIER }};
    return (((uint32_t)(product >> 16) & (DIRECTIONAL_BIT - 1)) ^ (key & 0xFFFFFF)) | (outer_id & DIRECTIONAL_BIT);
}

static int is_snap(const uint8_t *frame, size_t offset, size_t end)
{
    return offset + 8 <= end && read_be16(frame + offset) == 0xAAAA && read_be16(frame + offset + 2) == 0x0300;
}

static size_t skip_ppp(const uint8_t *frame, size_t offset, size_t end)
{
    if (offset + 4 > end) return end;
    if (read_be16(frame + offset) == 0xFF03) offset += 2; /* HDLC's address and control */
    if (frame[offset] == 0) offset += 1;                  /* the protocol's first byte, unless compressed */
    return frame[offset] == 0x21 || frame[offset] == 0x57 ? offset + 1 : {{ no_ip("NOT_IP") }};
}

/* `type` is the EtherType that describes the data at `offset`. */
static size_t skip_ethertype_headers(const uint8_t *frame, unsigned type, size_t offset, size_t end, packet *pkt)
{
    for (;; type = read_be16(frame + offset - 2)) {
        switch (type) {
        {{ case_labels(links.IP_TYPES, "0x%04X") }} /* IP */
            return offset;
        {{ case_labels([links.PPPOE_TYPE], "0x%04X") }} /* PPPoE */
            return skip_ppp(frame, offset + 6, end);
        {{ case_labels(links.VLAN_TYPES, "0x%04X") }} /* VLAN */
            offset += 4;
            break;
        {{ case_labels(links.MPLS_TYPES, "0x%04X") }} /* MPLS */
            do offset += 4;
            while (offset < end && !(frame[offset - 2] & 1));
            if (offset >= end || frame[offset] >> 4 != 0) return offset;
            offset += 4 + 14; /* a pseudowire's control word, then Ethernet again */
            break;
        {{ case_labels([links.BACKBONE_TYPE], "0x%04X") }} /* 802.1ah: a service instance tag, then Ethernet again */
            if (offset + 4 > end) return end;
            pkt->tunnel = derive_tunnel_id(pkt->tunnel, type, read_be32(frame + offset));
{% if is_flow %}
            pkt->origin = offset + 4;
{% endif %}
            offset += 4 + 14;
            break;
        default: /* 802.3 has a length here */
            if (type > 1500 || !is_snap(frame, offset, end)) return {{ no_ip("NOT_IP") }};
            offset += 8;
        }
        if (offset > end) return end;
    }
}

/* `type_offset` is the offset of that EtherType. */
static size_t skip_link_header(const uint8_t *frame, size_t type_offset, size_t offset, size_t end, packet *pkt)
{
    return offset <= end ? skip_ethertype_headers(frame, read_be16(frame + type_offset), offset, end, pkt) : end;
}

static size_t skip_nflog(const uint8_t *frame, size_t offset, size_t end)
{
    for (offset += 4; offset + 4 <= end;) {
        /* Attributes are in the byte order of the host that wrote them, and types are below 256. */
        const int is_big_endian = frame[offset + 2] == 0;
        const size_t size = is_big_endian ? read_be16(frame + offset) : read_le16(frame + offset);
        if (frame[offset + (is_big_endian ? 3 : 2)] == {{ links.NFLOG_PAYLOAD }}) return offset + 4;
        if (size < 4) return {{ no_ip("MALFORMED") }};
        offset += (size + 3) / 4 * 4;
    }
    return end;
}

static size_t skip_wifi(const uint8_t *frame, size_t offset, size_t end, packet *pkt)
{
    /* The body may come after a driver's padding, a mesh header or an aggregate's first header. */
    static const uint8_t gaps[] = { {{- links.WIFI_GAPS | join(", ") -}} };
    if (offset + 10 > end) return end;
    const unsigned control = frame[offset], flags = frame[offset + 1];
    if ((control & 0x4F) != 0x08) return {{ no_ip("NOT_IP") }}; /* no data */
    if (flags & 0x40) return {{ no_ip("ENCRYPTED") }}; /* encrypted */
    offset += (flags & 3) == 3 ? 30 : 24;               /* four addresses, or three */
    if (control & 0x80) offset += flags & 0x80 ? 6 : 2; /* QoS, and optionally HT control */
{% if is_linux %}
    if (offset + 8 > end) return end;
{% endif %}
    for (size_t i = 0; i < sizeof gaps; i++) {
        const size_t body = offset + gaps[i];
        if (is_snap(frame, body, end)) return skip_link_header(frame, body + 6, body + 8, end, pkt);
    }
    return {{ no_ip("NOT_IP") }};
}

static size_t find_ip(uint32_t link_type, const uint8_t *frame, size_t end, packet *pkt)
{
    size_t offset = 0;
{% if not is_linux %}
    if (end < 20) return end;
{% endif %}
    if (link_type == {{ links.PKTAP | join(" || link_type == ") }}) { /* PKTAP and PPI name the inner link type */
{% if is_linux %}
        if (end < 12) return end;
{% endif %}
        if (read_le32(frame + 4) != {{ links.PKTAP_PACKET }}) return {{ no_ip("NOT_IP") }};
        link_type = read_le32(frame + 8);
        offset = {{ "pkt->origin = " if is_flow }}read_le16(frame);
    }
    if (link_type == {{ links.PPI }}) {
        if (offset + 8 > end) return end;
        link_type = read_le32(frame + offset + 4);
        offset += read_le16(frame + offset + 2);
    }
{% if not is_linux %}
    if (offset + 20 > end) return end;
{% endif %}
    switch (link_type) {
    case {{ links.ETHERNET }}: /* Ethernet */
        return skip_link_header(frame, offset + 12, offset + 14, end, pkt);
    case {{ links.LINUX_SLL }}: /* Linux SLL */
        return skip_link_header(frame, offset + 14, offset + 16, end, pkt);
    case {{ links.LINUX_SLL2 }}: /* Linux SLL2 */
        return skip_link_header(frame, offset, offset + 20, end, pkt);
    case {{ links.CISCO_HDLC }}: /* Cisco HDLC */
        return skip_link_header(frame, offset + 2, offset + 4, end, pkt);
    {{ case_labels(links.RAW_IP) }} /* raw IP */
        return offset;
    {{ case_labels(links.LOOPBACK) }} /* loopback: an address family, in either byte order */
{% if is_linux %}
        if (offset + 4 > end) return end;
{% endif %}
        switch (frame[offset] | frame[offset + 3]) {
        {{ case_labels(links.IP_FAMILIES) }}
            return offset + 4;
        default:
            return {{ no_ip("NOT_IP") }};
        }
    {{ case_labels(links.PPP) }} /* PPP */
        return skip_ppp(frame, offset, end);
    case {{ links.PPPOE }}: /* PPPoE */
        return skip_ppp(frame, offset + 6, end);
    case {{ links.WIFI }}: /* 802.11 */
        return skip_wifi(frame, offset, end, pkt);
    case {{ links.RADIOTAP }}: /* radiotap */
{% if is_linux %}
        if (offset + 8 > end) return end;
{% endif %}
        return skip_wifi(frame, offset + read_le16(frame + offset + 2), end, pkt);
    {{ case_labels([links.PRISM, links.AVS]) }} /* Prism or AVS: drivers mislabel one as the other */
{% if is_linux %}
        if (offset + 8 > end) return end;
{% endif %}
        return skip_wifi(frame, offset + (read_be16(frame + offset) == 0x8021 ? read_be16(frame + offset + 6) : 144), end, pkt);
    case {{ links.NFLOG }}: /* NFLOG */
        return {{ "pkt->origin = " if is_flow }}skip_nflog(frame, offset, end);
    default:
        return {{ no_ip("UNKNOWN_LINK") }};
    }
}
