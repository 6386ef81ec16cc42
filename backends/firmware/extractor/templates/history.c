/* The fingerprints of the latest distinct packets, in a ring. */

enum { HISTORY_SIZE = {{ memory.HISTORY_SIZE }} };

typedef uint32_t packet_fingerprint;

static struct {
    uint64_t timestamps_ns[HISTORY_SIZE];
    packet_fingerprint fingerprints[HISTORY_SIZE];
    uint8_t copy_counts[HISTORY_SIZE];
    size_t next, size;
} history;

static void reset_history(void) { history.size = 0; }

static uint32_t hash_word(uint32_t hash, uint32_t word)
{
    hash = (hash ^ word) * 0x9E3779B1u;
    return hash ^ hash >> 15;
}

/* Covers the fields that routers preserve, and the bytes from the transport header up to `end`. */
static packet_fingerprint compute_fingerprint(const packet *pkt, size_t end)
{
    uint32_t hash = hash_word(hash_word(pkt->version, pkt->tunnel), pkt->identification);
{% if is_flow %}
    hash = hash_word(hash, pkt->protocol);
{% endif %}
    hash = hash_word(hash, (uint32_t)pkt->payload_size);
    for (size_t i = 0; i < 32; i += 4) hash = hash_word(hash, read_be32(pkt->endpoints[i / 16].address + i % 16));
    for (size_t i = pkt->transport; i < end; i++) hash = hash_word(hash, pkt->frame[i]);
    return hash;
}

/* Returns the index of the latest packet with `fingerprint`, or HISTORY_SIZE. */
static size_t find_in_history(packet_fingerprint fingerprint)
{
    for (size_t age = 1; age <= history.size; age++) {
        const size_t index = (history.next - age) % HISTORY_SIZE;
        if (history.fingerprints[index] == fingerprint) return index;
    }
    return HISTORY_SIZE;
}

/* Returns the new packet's index. */
static size_t append_to_history(packet_fingerprint fingerprint)
{
    const size_t index = history.next++ % HISTORY_SIZE;
    history.fingerprints[index] = fingerprint;
    if (history.size < HISTORY_SIZE) history.size++;
    return index;
}
