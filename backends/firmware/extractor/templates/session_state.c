/* The state of a connection, and of the sample that it is filling. */

enum { MAX_PENDING = {{ max_pending }}, UNKNOWN_SIDE = 2 };
{% if not is_linux %}
/* Why bytes are missing. A positive value is the size to which the snap length cut an IP packet. */
enum { INTACT = {{ extraction.INTACT }}, LOST_SEGMENT = {{ extraction.LOST_SEGMENT }}, EVICTED = {{ extraction.EVICTED }}{{ ", COALESCED = %d" % extraction.COALESCED if is_sequence }} };
{% endif %}

typedef struct {
{% if has_gaps %}
    uint64_t arrival_ns; /* elapsed time */
{% endif %}
    uint32_t start, ack;
    uint{{ 32 if is_sequence or is_linux else 16 }}_t length;         /* in its stream */
{% if options.length %}
    uint16_t size, captured; /* in the sample, with any headers */
{% endif %}
    uint8_t side, has_ack{{ ", transport_header_bytes" if is_sequence }};
} segment;

typedef struct {
{% if not is_linux %}
    session session;
    segment pending[MAX_PENDING];
{% endif %}
{% if has_gaps %}
    uint64_t latest_ns; /* the highest `arrival_ns` in the sequence */
{% endif %}
    int32_t damage;
{% if options.length %}
    int32_t cut_size;
    uint16_t committed, header_size;
{% endif %}
    uint8_t pending_count, {{ "is_split" if is_linux else "is_used" }}{{ ", is_coalesced" if is_sequence }};
{% if is_linux %}
    cell_id owner; /* its connection, or 0 while its slot is free */
    session session;
    segment pending[{{ [max_pending, options.count + 1] | min if is_sequence else "MAX_PENDING" }}];
{% endif %}
} sample;

typedef struct {
{% include "entry_fields.c" %}
{% if is_linux %}
    uint8_t source_side : 2, has_handshake : 1, is_reset : 1, is_spilled : 1;
    uint32_t sample_index; /* or the first cell of a spilled sample */
    cell_id coverage;
{% else %}
    uint8_t source_side, has_handshake, is_reset;
    uint16_t sample_index;
{% endif %}
    stream streams[2];
} connection;

/* The queues of connections. */
enum {
    FREE,
    HANDSHAKE, /* no payload yet */
    OPEN,      /* OPEN and WAITING hold a sample */
    WAITING,   /* full or closed, but a segment is missing */
    FINISHED,  /* kept so that its later packets do not look like a new session */
    CLOSED,    /* the same, once its connection has closed */
    QUEUE_COUNT
};

static uint64_t get_timeout(unsigned queue) { return queue == WAITING ? WAIT_NS : TIMEOUT_NS; }

static int has_sample(const connection *conn) { return conn->queue == OPEN || conn->queue == WAITING; }

static void record_damage(sample *slot, int32_t damage)
{
    if (slot->damage == INTACT || damage < slot->damage) slot->damage = damage;
}

{% if is_sequence %}
static int is_full(const sample *slot) { return slot->session.packet_count == PACKET_COUNT; }

static int is_full_with_pending(const sample *slot) { return slot->session.packet_count + slot->pending_count >= PACKET_COUNT; }
{% else %}
static int is_full(const sample *slot) { return slot->committed == LENGTH; }

static int is_full_with_pending(const sample *slot) { return slot->session.size == LENGTH; }
{% endif %}
