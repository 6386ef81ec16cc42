/* Tracks the start and the end of a TCP connection's two byte streams. */

#define MAX_WINDOW {{ tcp.MAX_WINDOW }} /* a sequence number further from a stream's end is outside the stream */
#define MAX_SYN_DISTANCE {{ tcp.MAX_SYN_DISTANCE }} /* from a stream's start to a segment that overtook its SYN */

typedef struct {
    uint32_t start;      /* the first byte's sequence number, or else the first one seen */
    uint32_t next;       /* of the first byte that is not committed to the sample */
    uint32_t end;        /* after the last byte that is known to have been sent */
{% if is_sequence %}
    uint16_t mss;        /* that its sender advertised, or 0 */
    uint16_t raised_mss{{ " : 11" if is_linux }}; /* a larger one that its sender has used, or 0 */
{% endif %}
{% if is_sequence and is_linux %}
    uint16_t is_anchored : 1; /* no byte before `next` can still be added */
    uint16_t is_seen : 1, has_syn : 1, has_fin : 1;
{% else %}
    uint8_t is_anchored; /* no byte before `next` can still be added */
    uint8_t is_seen, has_syn, has_fin;
{% endif %}
} stream;

static int32_t measure_distance(uint32_t origin, uint32_t sequence) { return (int32_t)(sequence - origin); }

/* Returns the distance if `sequence` is ahead of `origin` by at most MAX_WINDOW, and otherwise 0. */
static uint32_t measure_lead(uint32_t origin, uint32_t sequence)
{
    return sequence - origin <= MAX_WINDOW ? sequence - origin : 0;
}

static int is_within_distance(uint32_t origin, uint32_t sequence, uint32_t limit)
{
    return sequence - origin + limit <= 2 * limit;
}

static void begin_stream(stream *tcp_stream, uint32_t sequence)
{
    tcp_stream->start = tcp_stream->next = tcp_stream->end = sequence;
    tcp_stream->is_seen = 1;
    tcp_stream->has_fin = 0;
}

static int is_outside_window(const stream *tcp_stream, uint32_t sequence)
{
    return tcp_stream->is_seen && !is_within_distance(tcp_stream->end, sequence, MAX_WINDOW);
}

/* Returns whether a SYN or SYN-ACK belongs to another connection. */
static int is_new_handshake(const stream *sender, const stream *peer, const packet *pkt)
{
    if (pkt->flags & ACK && !sender->has_syn && is_outside_window(sender, pkt->sequence)) return 1;
    /* A SYN-ACK may acknowledge data that came with the SYN. */
    if (pkt->flags & ACK) return peer->is_seen && !is_within_distance(pkt->ack, peer->start, MAX_SYN_DISTANCE);
    return sender->is_seen && sender->start - pkt->sequence > (sender->has_syn ? 0u : MAX_SYN_DISTANCE);
}

/* Starts the stream at `sequence`, as a handshake shows, unless its start is already fixed. */
static void anchor_stream(stream *tcp_stream, uint32_t sequence, int may_replace)
{
    if (tcp_stream->is_seen && !tcp_stream->is_anchored && tcp_stream->start - sequence <= MAX_SYN_DISTANCE) {
        tcp_stream->start = tcp_stream->next = sequence;
    } else if (!tcp_stream->is_seen || (may_replace && tcp_stream->start != sequence)) {
        begin_stream(tcp_stream, sequence);
    } else {
        return;
    }
    tcp_stream->is_anchored = 1;
}

/* Records that the bytes before `sequence` have been sent. */
static void extend_stream(stream *tcp_stream, uint32_t sequence)
{
    if (!tcp_stream->has_fin) tcp_stream->end += measure_lead(tcp_stream->end, sequence);
}

static void record_segment(stream *tcp_stream, const packet *pkt)
{
    if (!tcp_stream->is_seen) begin_stream(tcp_stream, pkt->sequence);
    if (pkt->flags & FIN) {
        tcp_stream->end = pkt->sequence + (uint32_t)pkt->payload_size;
        tcp_stream->has_fin = 1;
    }
    extend_stream(tcp_stream, pkt->sequence + (uint32_t)pkt->payload_size);
}

/* Returns the number of bytes that were sent but not committed to the sample. */
static uint32_t count_outstanding_bytes(const stream *tcp_stream)
{
    const int32_t count = tcp_stream->is_anchored ? measure_distance(tcp_stream->next, tcp_stream->end) : 0;
    /* A FIN takes a sequence number too, so a single one may be a FIN that was not captured. */
    return count > 1 - tcp_stream->has_fin ? (uint32_t)count : 0;
}
