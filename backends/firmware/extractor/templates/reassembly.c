/* A sample holds committed bytes, whose offsets are final, and then the bytes of a list of pending
 * TCP segments. A segment follows the earlier bytes of its own stream and the bytes that it
 * acknowledges; segments that crossed in flight keep their order of arrival. The first pending one
 * is committed once no earlier byte is missing, or by force, with zeros for the missing bytes. */

{% if options.length %}
static void insert_zeros(sample *slot, size_t offset, size_t count)
{
    input_byte *input = slot->session.input + BYTES_START;
    const size_t size = min_size(slot->session.size + count, LENGTH);
    for (size_t i = size; i > offset + count; i--) input[i - 1] = input[i - 1 - count];
    for (size_t i = offset; i < offset + count; i++) input[i] = ZERO;
    slot->session.size = (uint16_t)size;
}

static void copy_bytes(input_byte *restrict dest, const uint8_t *restrict src, size_t count)
{
    for (size_t i = 0; i < count; i++) dest[i] = (input_byte)(src[i] + ZERO);
}

/* Inserts any headers and `length` payload bytes from `skip` on, and sets the segment's sizes. */
static void insert_packet(sample *slot, size_t offset, const packet *pkt, size_t skip, size_t length, segment *seg)
{
    const size_t header_size = {{ "pkt->payload - pkt->ip" if options.headers else "0" }}, start = pkt->payload + skip;
    const size_t size = min_size(header_size + length, LENGTH - offset);
    input_byte *dest = slot->session.input + BYTES_START + offset;
    size_t captured = 0;
    insert_zeros(slot, offset, size);
    if (pkt->end > pkt->payload) { /* otherwise even the headers may be cut */
        captured = min_size(header_size + (pkt->end > start ? pkt->end - start : 0), size);
{% if options.headers %}
        copy_bytes(dest, pkt->frame + pkt->ip, min_size(header_size, size));
{% if masks_headers %}
        mask_headers((header_copy){dest, min_size(header_size, size)}, pkt);
{% endif %}
{% endif %}
        if (captured > header_size) copy_bytes(dest + header_size, pkt->frame + start, captured - header_size);
    }
    if (captured < size) slot->cut_size = (int32_t)(pkt->end - pkt->ip);
    slot->header_size = (uint16_t)min_size(header_size, LENGTH);
    seg->size = (uint16_t)size;
    seg->captured = (uint16_t)captured;
}

/* Commits the segment's bytes in the sample, up to `max_size`. */
static void commit_bytes(sample *slot, const segment *seg, size_t max_size)
{
    const size_t size = min_size(min_size(seg->size, max_size), (size_t)LENGTH - slot->committed);
    if (seg->captured < size) record_damage(slot, slot->cut_size);
    slot->committed = (uint16_t)(slot->committed + size);
}

/* Returns the offset in the sample of the pending segment at `position`, at most LENGTH. */
static size_t get_pending_offset(const sample *slot, unsigned position)
{
    size_t offset = slot->committed;
    for (unsigned i = 0; i < position; i++) offset += slot->pending[i].size;
    return min_size(offset, LENGTH);
}

{% endif %}
/* Returns whether a pending segment at `position` would start past the sample's end. */
static int is_past_end(const sample *slot, unsigned position)
{
{% if is_sequence %}
    return slot->session.packet_count + position >= PACKET_COUNT;
{% else %}
    return get_pending_offset(slot, position) >= LENGTH;
{% endif %}
}

static void drop_excess_segments(sample *slot)
{
    while (slot->pending_count && is_past_end(slot, slot->pending_count - 1u)) slot->pending_count--;
}

/* Returns a segment for `length` payload bytes of the packet, from `skip` on. */
static segment create_segment(const packet *pkt, unsigned side, size_t skip, size_t length)
{
    segment seg;
    seg.start = pkt->sequence + (uint32_t)skip;
    seg.ack = pkt->ack;
    seg.side = (uint8_t)side;
    seg.has_ack = (pkt->flags & ACK) != 0;
    seg.length = {{ "(uint32_t)length" if is_sequence or is_linux else "(uint16_t)min_size(length, LENGTH)" }};
{% if is_sequence %}
    seg.transport_header_bytes = (uint8_t)(pkt->payload - pkt->transport);
{% endif %}
{% if options.length %}
    seg.size = seg.captured = 0;
{% endif %}
{% if has_gaps %}
    seg.arrival_ns = pkt->arrival_ns;
{% endif %}
    return seg;
}

/* Commits `length` bytes: the segment's, or for a first fragment those of its whole datagram. */
static void commit_segment(connection *conn, sample *slot, const segment *seg, size_t length)
{
    if (conn->source_side == UNKNOWN_SIDE) conn->source_side = seg->side;
{% if is_sequence %}
    length = append_to_sequence(conn, slot, seg, seg->side, length);
{% elif is_linux %}
    slot->session.packet_count++;
{% endif %}
{% if options.length %}
    commit_bytes(slot, seg, {{ "length" if is_sequence else "LENGTH" }});
{% endif %}
{% if is_linux %}
    slot->session.payload_bytes += length;
{% else %}
    (void)length;
{% endif %}
}

/* Appends and commits a packet that nothing pending precedes. */
static void append_packet(connection *conn, sample *slot, const packet *pkt, unsigned side, size_t length)
{
    segment seg = create_segment(pkt, side, 0, pkt->payload_size);
{% if options.length %}
    insert_packet(slot, slot->session.size, pkt, 0, length, &seg);
{% endif %}
    commit_segment(conn, slot, &seg, length);
}

static void append_datagram(connection *conn, sample *slot, const packet *pkt, unsigned side)
{
    /* A first fragment represents its whole datagram, whose other bytes are missing. */
    const size_t size = read_be16(pkt->frame + pkt->transport + 4);
    append_packet(conn, slot, pkt, side, size > pkt->payload_size + 8 ? size - 8 : pkt->payload_size);
}

/* Returns the number of uncommitted bytes that the segment acknowledges. */
static uint32_t count_acknowledged_gap(const segment *seg, const stream *peer)
{
    const uint32_t gap = seg->has_ack ? measure_lead(peer->next, seg->ack) : 0;
    const int32_t remaining = measure_distance(peer->next, peer->end);
    if (!peer->has_fin) return gap;
    return remaining > 0 ? (uint32_t)min_size(gap, (size_t)remaining) : 0;
}

static void commit_first_segment(connection *conn, sample *slot)
{
    const segment *seg = &slot->pending[0];
    stream *sender = &conn->streams[seg->side], *peer = &conn->streams[1 - seg->side];
    if (seg->has_ack && !peer->is_anchored) {
        if (!peer->is_seen && conn->has_handshake) begin_stream(peer, seg->ack);
        peer->next = seg->ack;
        peer->is_anchored = conn->has_handshake;
    }
    if (seg->has_ack && conn->has_handshake) extend_stream(peer, seg->ack);
    const int32_t distance = sender->is_anchored ? measure_distance(sender->next, seg->start) : 0;
    const size_t sender_gap = distance > 0 ? (size_t)distance : 0;
    const size_t peer_gap = min_size(count_acknowledged_gap(seg, peer), count_outstanding_bytes(peer));
    if (sender_gap || peer_gap) {
{% if is_sequence %}
        /* The missing bytes count as the packets that they would fill. */
        append_to_sequence(conn, slot, seg, 1u - seg->side, peer_gap);
        append_to_sequence(conn, slot, seg, seg->side, sender_gap);
{% endif %}
{% if options.length %}
        /* Each gap counts as one packet, with the header size of the latest packet. */
        size_t size = sender_gap + peer_gap + (sender_gap && peer_gap ? 2u : 1u) * slot->header_size;
        size = min_size(size, (size_t)LENGTH - slot->committed);
        insert_zeros(slot, slot->committed, size);
        slot->committed = (uint16_t)(slot->committed + size);
{% endif %}
        peer->next += (uint32_t)peer_gap;
        record_damage(slot, LOST_SEGMENT);
    }
    sender->next = seg->start + seg->length;
    sender->is_anchored = 1;
    commit_segment(conn, slot, seg, seg->length);
    slot->pending_count--;
    for (unsigned i = 0; i < slot->pending_count && i + 1 < sizeof slot->pending / sizeof *seg; i++) slot->pending[i] = slot->pending[i + 1];
    drop_excess_segments(slot);
}

/* Advances `*skip` to the first payload byte that no pending segment holds, and returns the end
 * of the range that starts there. */
static ptrdiff_t find_missing_range(const sample *slot, const packet *pkt, unsigned side, ptrdiff_t *skip)
{
    for (unsigned i = 0; i < slot->pending_count; i++) {
        const segment *seg = &slot->pending[i];
        const ptrdiff_t start = measure_distance(pkt->sequence, seg->start);
        if (seg->side != side) continue;
        if (start > *skip) return (ptrdiff_t)min_size((size_t)start, pkt->payload_size);
        if (start + (ptrdiff_t)seg->length > *skip) *skip = start + (ptrdiff_t)seg->length;
    }
    return (ptrdiff_t)pkt->payload_size;
}

/* Returns the index of a new segment among the pending ones. */
static unsigned find_position(const connection *conn, const sample *slot, const segment *added)
{
    unsigned position = 0;
    int is_past_position = 0;
    for (unsigned i = 0; i < slot->pending_count; i++) {
        const segment *seg = &slot->pending[i];
        if (seg->side == added->side) {
            is_past_position = measure_distance(added->start, seg->start) > 0;
        } else if (seg->has_ack && measure_lead(added->start, seg->ack)) {
            /* Segments that acknowledge each other come from a retransmission or a generator. */
            const int is_mutual = added->has_ack && measure_distance(seg->start, added->ack) > 0;
            is_past_position = is_past_position || conn->has_handshake || !is_mutual;
        }
        if (!is_past_position) position = i + 1;
    }
    return position;
}

/* Inserts the bytes that the sample lacks, and returns whether there were any. */
static int add_segment(connection *conn, sample *slot, const packet *pkt, unsigned side)
{
    stream *sender = &conn->streams[side];
{% if is_linux %}
    const stream *peer = &conn->streams[1 - side];
    if (!slot->pending_count && sender->next == pkt->sequence && peer->next == pkt->ack && sender->is_anchored && peer->is_anchored) {
        append_packet(conn, slot, pkt, side, pkt->payload_size); /* in order, as most segments are */
        sender->next += (uint32_t)pkt->payload_size;
        return 1;
    }
{% endif %}
    ptrdiff_t skip = 0;
    int is_added = 0;
    while (!is_full(slot)) {
        const int32_t committed = measure_distance(pkt->sequence, sender->next);
        if (sender->is_anchored && committed > skip) skip = committed;
        const ptrdiff_t end = find_missing_range(slot, pkt, side, &skip);
        if (skip >= end) break;
        segment seg = create_segment(pkt, side, (size_t)skip, (size_t)(end - skip));
        const unsigned position = find_position(conn, slot, &seg);
        if (is_past_end(slot, position)) break;
{% if options.length %}
        insert_packet(slot, get_pending_offset(slot, position), pkt, (size_t)skip, (size_t)(end - skip), &seg);
{% endif %}
        for (unsigned i = slot->pending_count++; i > position; i--) slot->pending[i] = slot->pending[i - 1];
        slot->pending[position] = seg;
        drop_excess_segments(slot);
        if (slot->pending_count == MAX_PENDING) commit_first_segment(conn, slot);
        skip = end;
        is_added = 1;
    }
    return is_added;
}

/* Commits the pending segments that no missing byte precedes. */
static void commit_ready_segments(connection *conn, sample *slot, int is_closed)
{
    while (slot->pending_count) {
        const segment *seg = &slot->pending[0];
        const stream *sender = &conn->streams[seg->side], *peer = &conn->streams[1 - seg->side];
        /* Without a handshake an earlier segment may still arrive, so wait unless a verdict is due. */
        const int is_due = is_closed || is_full_with_pending(slot);
        if (!is_due && !(sender->is_anchored && peer->is_anchored)) return;
        if (measure_lead(sender->next, seg->start)) return;
        if (peer->is_anchored && count_acknowledged_gap(seg, peer)) return;
        commit_first_segment(conn, slot);
    }
}

static int has_outstanding_bytes(const connection *conn)
{
    return count_outstanding_bytes(&conn->streams[0]) || count_outstanding_bytes(&conn->streams[1]);
}

/* Commits every pending segment by force, and marks any bytes that are known to be missing. */
static void commit_all_segments(connection *conn, sample *slot)
{
    while (slot->pending_count) commit_first_segment(conn, slot);
    if (!is_full(slot) && has_outstanding_bytes(conn)) record_damage(slot, LOST_SEGMENT);
}
