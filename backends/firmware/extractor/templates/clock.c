/* Monotonic elapsed time, from timestamps that may step back or wrap. */

#define JITTER_NS {{ jitter_ns }}ll /* a timestamp up to this far behind is a late packet, not a clock step */
#define MAX_STEP_NS {{ max_step_ns }}ll
{% if is_linux %}
#define MAX_ELAPSED_NS {{ clock.MAX_ELAPSED_NS }}ull /* a file's timestamps could otherwise overflow it */
{% endif %}

static struct {
    uint64_t timestamp_ns, elapsed_ns;           /* the highest since the latest step back */
    uint64_t step_timestamp_ns, step_elapsed_ns; /* the same, just before that step */
} timeline;

static void reset_clock(void) { timeline.timestamp_ns = timeline.step_timestamp_ns = timeline.elapsed_ns = timeline.step_elapsed_ns = 0; }

/* Returns the elapsed time at `timestamp_ns`, which for a late packet is before `timeline.elapsed_ns`. */
static uint64_t advance_clock(uint64_t timestamp_ns)
{
    const uint64_t return_ns = timeline.step_timestamp_ns - JITTER_NS;
    int64_t step_ns = (int64_t)(timestamp_ns - timeline.timestamp_ns);
    if (step_ns < 0) {
        if (step_ns >= -JITTER_NS) return timeline.elapsed_ns + (uint64_t)step_ns;
        timeline.step_timestamp_ns = timeline.timestamp_ns;
        timeline.step_elapsed_ns = timeline.elapsed_ns;
    } else if ((int64_t)(timeline.timestamp_ns - return_ns) < 0 && (int64_t)(timestamp_ns - return_ns) >= 0) {
        /* Back on the earlier timeline, as when two interfaces with different clocks alternate. */
        const uint64_t counted_ns = timeline.elapsed_ns - timeline.step_elapsed_ns;
        step_ns = (int64_t)(timestamp_ns - timeline.step_timestamp_ns - counted_ns);
    }
    if (step_ns > 0) timeline.elapsed_ns += (uint64_t)(step_ns < MAX_STEP_NS ? step_ns : MAX_STEP_NS);
{% if is_linux %}
    timeline.elapsed_ns = min_size(timeline.elapsed_ns, MAX_ELAPSED_NS);
{% endif %}
    timeline.timestamp_ns = timestamp_ns;
    return timeline.elapsed_ns;
}
