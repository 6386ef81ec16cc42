/* The sizes of the TCP segments that offload (TSO, GRO or LRO) merged into one packet. */

enum { TCP_HEADER_BYTES = {{ segmentation.TCP_HEADER_BYTES }}, ETHERNET_MSS = {{ segmentation.ETHERNET_MSS }} };
/* A server behind a tunnelling load balancer advertises an MSS between this and ETHERNET_MSS, but
 * replies outside the tunnel, in larger segments. A smaller MSS is the sender's real limit. */
enum { MIN_TUNNEL_MSS = {{ segmentation.MIN_TUNNEL_MSS }} };
enum { END_OF_OPTIONS, NO_OPERATION, MSS_OPTION };

/* Stores the MSS option of a SYN or SYN-ACK in its sender's stream, if it was captured. */
static void record_mss(stream *sender, const packet *pkt)
{
    size_t offset = pkt->transport + TCP_HEADER_BYTES;
    while (!sender->mss && offset + 4 <= pkt->payload && offset + 4 <= pkt->end) {
        const uint8_t *option = pkt->frame + offset;
        if (option[0] == END_OF_OPTIONS || (option[0] != NO_OPERATION && option[1] < 2)) return;
        if (option[0] == MSS_OPTION && option[1] == 4) sender->mss = (uint16_t)read_be16(option + 2);
        offset += option[0] == NO_OPERATION ? 1u : option[1];
    }
}

/* Returns the size at which to split a packet: 0 if it is oversized, with no MSS. The packet has
 * `length` bytes of payload, and `transport_bytes` with its transport header. */
static size_t infer_segment_size(stream *sender, const stream *peer, size_t length, size_t transport_bytes)
{
    if (!sender->mss || !peer->mss) return transport_bytes <= TCP_HEADER_BYTES + ETHERNET_MSS ? length : 0;
    const size_t size_with_options = transport_bytes - TCP_HEADER_BYTES, option_bytes = size_with_options - length;
    size_t mss = sender->raised_mss ? sender->raised_mss : sender->mss;
    if (mss >= MIN_TUNNEL_MSS && size_with_options > mss && size_with_options <= peer->mss && size_with_options <= ETHERNET_MSS) {
        mss = sender->raised_mss = (uint16_t)size_with_options;
    }
    mss = min_size(mss, peer->mss);
    return mss > option_bytes ? mss - option_bytes : 1;
}
