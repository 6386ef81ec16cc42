/* A packet sequence: a little-endian size code for each packet{{ ", then a gap level for each" if options.gaps }}{{ ", then payload bytes" if options.length }}. */

enum { MAX_PACKET_SIZE = {{ sequences.MAX_PACKET_SIZE }}, SERVER_CODE_OFFSET = {{ sequences.SERVER_CODE_OFFSET }} };

static void write_size_code(sample *slot, size_t position, size_t code)
{
    slot->session.input[2 * position] = (input_byte)((int)(code & 0xFF) + ZERO);
    slot->session.input[2 * position + 1] = (input_byte)((int)(code >> 8) + ZERO);
}
{% if options.gaps %}

enum { GAPS_START = {{ options.gaps_start }}, GAP_LEVELS_PER_OCTAVE = {{ sequences.GAP_LEVELS_PER_OCTAVE }}, MAX_GAP_LEVEL = {{ sequences.GAP_LEVEL_COUNT - 1 }} };
#define GAP_UNIT_NS {{ sequences.GAP_UNIT_NS }}
#define MAX_GAP_NS {{ sequences.MAX_GAP_MS * sequences.GAP_UNIT_NS }}ll

/* Rounds the gap to milliseconds and returns its level, without a 64-bit division. */
static int encode_gap(int64_t gap_ns)
{
    if (gap_ns >= MAX_GAP_NS) return MAX_GAP_LEVEL;
    int level = 0;
    int64_t step_ns = GAP_UNIT_NS;
    for (gap_ns += GAP_UNIT_NS / 2; gap_ns >= 2 * GAP_LEVELS_PER_OCTAVE * step_ns; step_ns *= 2) level += GAP_LEVELS_PER_OCTAVE;
    for (; gap_ns >= step_ns; gap_ns -= step_ns) level++;
    return level;
}
{% endif %}

/* Appends `length` bytes of payload as wire packets, and returns how many of the bytes fit.
 * `seg` gives their header size{{ " and time" if options.gaps }}. */
static size_t append_to_sequence(connection *conn, sample *slot, const segment *seg, unsigned side, size_t length)
{
    if (!length || slot->session.packet_count == PACKET_COUNT) return 0;
    /* Only the first fragment of a fragmented datagram has to fit the MTU. */
    const size_t transport_bytes = seg->transport_header_bytes + (conn->protocol == UDP ? seg->length : length);
    size_t segment_size = infer_segment_size(&conn->streams[side], &conn->streams[1 - side], length, transport_bytes);
    if (!segment_size) {
        segment_size = length;
        slot->is_coalesced = 1;
    }
{% if is_linux %}
    if (segment_size < length) slot->is_split = 1;
{% endif %}
{% if options.gaps %}
    if (!slot->session.packet_count) slot->latest_ns = seg->arrival_ns;
    if ((int64_t)(seg->arrival_ns - slot->latest_ns) > 0) {
        slot->session.input[GAPS_START + slot->session.packet_count] = (input_byte)(encode_gap((int64_t)(seg->arrival_ns - slot->latest_ns)) + ZERO);
        slot->latest_ns = seg->arrival_ns;
    }
{% endif %}
    size_t appended_bytes = 0;
    while (appended_bytes < length && slot->session.packet_count < PACKET_COUNT) {
        const size_t size = min_size(segment_size, length - appended_bytes);
        write_size_code(slot, slot->session.packet_count++, side * SERVER_CODE_OFFSET + min_size(size, MAX_PACKET_SIZE));
        appended_bytes += size;
    }
    return appended_bytes;
}

/* Until the verdict the codes take side 1 as the server, since a late handshake can change that. */
static void reverse_directions(sample *slot)
{
    for (size_t position = 0; position < slot->session.packet_count; position++) {
        const input_byte *bytes = slot->session.input + 2 * position;
        const size_t code = (size_t)(bytes[1] - ZERO) << 8 | (size_t)(bytes[0] - ZERO);
        write_size_code(slot, position, code > SERVER_CODE_OFFSET ? code - SERVER_CODE_OFFSET : code + SERVER_CODE_OFFSET);
    }
}
