{% from "macros.j2" import case_labels %}
/* Tunnels. A UDP datagram counts as one only if its tunnel header is valid, since any client may use
 * these ports. Each reader returns the inner EtherType, or 0 for an invalid header. */

enum {
    ETHERNET_TYPE = {{ "0x%04X" % tunnels.ETHERNET_TYPE }},
    IP_TYPE = {{ "0x%04X" % links.IP_TYPES[0] }}, /* either version, as given by the IP header */
    PPP_TYPE = {{ "0x%04X" % tunnels.PPP_TYPE }},
    ERSPAN_TYPE = {{ "0x%04X" % tunnels.ERSPAN_TYPE }},
    ERSPAN_III_TYPE = {{ "0x%04X" % tunnels.ERSPAN_III_TYPE }},
    WCCP_TYPE = {{ "0x%04X" % tunnels.WCCP_TYPE }},
    MAX_TUNNEL_DEPTH = {{ max_tunnel_depth }}
};

typedef struct {
    size_t offset; /* of the tunnel's header, and then of its payload */
    uint32_t key;
} tunnel_header;

static unsigned read_vxlan(const uint8_t *frame, size_t end, tunnel_header *tunnel)
{
    const uint8_t *header = frame + tunnel->offset;
    if (tunnel->offset + 8 > end || (header[0] & 0x7B) != 0x08 || header[7] != 0) return 0;
    tunnel->offset += 8;
    tunnel->key = read_be32(header + 4) >> 8;
    if (!(header[0] & 0x04) || header[3] == 3) return ETHERNET_TYPE; /* GPE names a protocol */
    return header[3] == 1 || header[3] == 2 ? IP_TYPE : 0;
}

static unsigned read_geneve(const uint8_t *frame, size_t end, tunnel_header *tunnel)
{
    const uint8_t *header = frame + tunnel->offset;
    if (tunnel->offset + 8 > end || header[0] >> 6 != 0) return 0;
    tunnel->offset += 8 + 4u * header[0];
    tunnel->key = read_be32(header + 4) >> 8;
    return read_be16(header + 2);
}

static unsigned read_gtp(const uint8_t *frame, size_t end, tunnel_header *tunnel)
{
    const uint8_t *header = frame + tunnel->offset;
    if (tunnel->offset + 8 > end || (read_be16(header) & 0xF0FF) != 0x30FF) return 0; /* v1, user data */
    tunnel->offset += header[0] & 7 ? 12 : 8;
    tunnel->key = read_be32(header + 4);
    /* An extension header starts with its size in words, and ends with the type of the next. */
    while (header[0] & 4 && tunnel->offset < end && frame[tunnel->offset - 1] != 0) {
        if (frame[tunnel->offset] == 0) return 0;
        tunnel->offset += 4u * frame[tunnel->offset];
    }
    return IP_TYPE;
}

static unsigned read_gre(const uint8_t *frame, size_t end, tunnel_header *tunnel)
{
    if (tunnel->offset + 4 > end) return 0;
    const unsigned flags = read_be16(frame + tunnel->offset), type = read_be16(frame + tunnel->offset + 2);
    if (flags & 0x4006) return 0;             /* source routing, or a version above 1 */
    tunnel->offset += flags & 0x8000 ? 8 : 4; /* checksum */
    if (flags & 0x2000) {
        /* PPTP, which is version 1, keeps a length in the upper half of the key. */
        if (tunnel->offset + 4 <= end) tunnel->key = read_be32(frame + tunnel->offset) & (flags & 1 ? 0xFFFFu : 0xFFFFFFFFu);
        tunnel->offset += 4;
    }
    if (flags & 0x1000) tunnel->offset += 4;         /* sequence number */
    if ((flags & 0x81) == 0x81) tunnel->offset += 4; /* PPTP's acknowledgement number */
    if (type == WCCP_TYPE) { /* version 2 has an extra header */
        if (tunnel->offset >= end || frame[tunnel->offset] >> 4 != 4) tunnel->offset += 4;
        return IP_TYPE;
    }
    if (type != ERSPAN_TYPE && type != ERSPAN_III_TYPE) return type;
    if ((type == ERSPAN_TYPE && !(flags & 0x1000)) || tunnel->offset + 12 > end) {
        return ETHERNET_TYPE; /* type I has no extra header */
    }
    const unsigned details = type == ERSPAN_TYPE ? 0 : read_be16(frame + tunnel->offset + 10);
    tunnel->key = read_be16(frame + tunnel->offset + 2) & 0x3FF;
    tunnel->offset += type == ERSPAN_TYPE ? 8 : details & 1 ? 20 : 12;
    return (details >> 10 & 0x1F) == 2 ? IP_TYPE : ETHERNET_TYPE;
}

/* Returns a hash of the two addresses that is the same in both directions. */
static uint32_t hash_addresses(const packet *pkt)
{
    uint32_t total = 0;
    for (size_t i = 0; i < 16; i += 4) {
        total = total * 31 + derive_tunnel_id(0, read_be32(pkt->endpoints[0].address + i), 0) +
                derive_tunnel_id(0, read_be32(pkt->endpoints[1].address + i), 0);
    }
    return total;
}

{% if is_linux %}
{% set ports = tunnels.VXLAN_PORTS + (tunnels.GENEVE_PORT, tunnels.GTP_PORT, tunnels.GRE_PORT) %}
static int may_be_tunnel_port(unsigned port) { return port >= {{ ports | min }} && port <= {{ ports | max }}; }

{% endif %}
/* Returns 0 if the packet is not tunnelled, and otherwise an offset as `find_ip` does. */
static size_t find_inner_ip(packet *pkt)
{
    const uint8_t *frame = pkt->frame;
    const unsigned port = pkt->endpoints[1].port;
    tunnel_header tunnel = {pkt->payload, 0};
    uint32_t scope = port; /* a VNI is global; other keys are local to two tunnel endpoints */
    unsigned type;
    switch (pkt->protocol == UDP ? port << 8 : pkt->protocol) {
    {% for port in tunnels.VXLAN_PORTS %}case {{ port }}u << 8:{{ " " if not loop.last }}{% endfor %} /* UDP ports */
        type = read_vxlan(frame, pkt->end, &tunnel);
        break;
    case {{ tunnels.GENEVE_PORT }}u << 8:
        type = read_geneve(frame, pkt->end, &tunnel);
        break;
    case {{ tunnels.GTP_PORT }}u << 8:
        type = read_gtp(frame, pkt->end, &tunnel);
        scope = hash_addresses(pkt);
        break;
    case {{ tunnels.GRE_PORT }}u << 8: case {{ tunnels.GRE }}: /* and IP protocols */
        type = read_gre(frame, pkt->end, &tunnel);
        scope = hash_addresses(pkt);
        break;
    {{ case_labels(tunnels.IP_IN_IP) }} /* IP in IP */
        type = IP_TYPE;
        scope = hash_addresses(pkt);
        break;
    default:
        return 0;
    }
    switch (type) {
    case ETHERNET_TYPE: case PPP_TYPE: {{ case_labels(links.IP_TYPES + links.MPLS_TYPES, "0x%04X") }} /* IP and MPLS */
        break;
    default:
        return 0;
    }
    pkt->tunnel = derive_tunnel_id(pkt->tunnel, scope, tunnel.key ^ tunnel.key >> 24);
    if (port == {{ tunnels.GTP_PORT }} || (tunnel.key != 0 && (pkt->protocol == {{ tunnels.GRE }} || port == {{ tunnels.GRE_PORT }}))) {
        pkt->tunnel |= DIRECTIONAL_BIT;
    }
    if (type == ETHERNET_TYPE) {
{% if is_flow %}
        pkt->origin = tunnel.offset;
{% endif %}
        return skip_link_header(frame, tunnel.offset + 12, tunnel.offset + 14, pkt->end, pkt);
    }
    const size_t inner = type == PPP_TYPE ? skip_ppp(frame, tunnel.offset, pkt->end) : skip_ethertype_headers(frame, type, tunnel.offset, pkt->end, pkt);
{% if is_flow %}
    pkt->origin += inner - pkt->ip; /* keeps the outer link header in the frame's size */
{% endif %}
    return inner;
}
