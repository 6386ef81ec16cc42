/* Finished events, in the caller's buffers. */

enum { INTACT = {{ extraction.INTACT }}, LOST_SEGMENT = {{ extraction.LOST_SEGMENT }}, EVICTED = {{ extraction.EVICTED }}, COALESCED = {{ extraction.COALESCED }} };

/* Addresses are in network byte order. */
typedef struct {
{% for name in extraction.EVENT.names %}
    {% set field = extraction.EVENT[name] %}
    {{ field.base.name }}_t {{ name }}{{ "[%d]" % field.shape if field.shape }};
{% endfor %}
} event;
_Static_assert(sizeof(event) == {{ extraction.EVENT.itemsize }}, "`event` must have the layout of EVENT");

/* The caller reads these after each call, and then clears all but `opened_count`. */
typedef struct {
    int64_t {{ front_end.COUNTER_NAMES | join(", ") }};
    int64_t status_counts[{{ statuses | length }}]; /* of frames, by their negated status */
} table_counters;

static table_counters *counters;

static struct {
    event *events;
    uint8_t *samples;
    int64_t capacity;
    int32_t file_index; /* of the current batch */
} output;

/* Once this is true, the buffers still have space for the events that one packet can end. */
static int is_output_full(void) { return counters->finished_count + {{ front_end.MAX_EVENTS_PER_PACKET }} > output.capacity; }

static void *get_next_sample(size_t sample_bytes) { return output.samples + (size_t)counters->finished_count * sample_bytes; }
