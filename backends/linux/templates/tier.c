/* Runs the int8 device tier on a batch of events. runtime/native/model.py calls it.
 *
 * Events go through each subgraph a block at a time. After an exit, the events that it did not
 * accept move to the start of the block. */

#include <stddef.h>
#include <stdint.h>

enum { RAW_SIZE = {{ raw_size }}, INPUT_SIZE = {{ input_size }}, CLASSES = {{ class_count }}, BLOCK_EVENTS = {{ block_events }} };

const struct {
{% for name in properties %}
    int64_t {{ name }};
{% endfor %}
} tcc_tier_properties = {{ properties.values() | list | initializer }};

{% include "inputs.c" %}
{% if detector %}

#define {{ PREFIX }}_UNKNOWN_THRESHOLD {{ detector.threshold }}u
{{ detector_code }}
{% endif %}

{% for subgraph in subgraphs %}
void {{ subgraph.symbol }}(const int8_t *inputs, int8_t *outputs, size_t count);
{% endfor %}

static struct {
    size_t rows[BLOCK_EVENTS]; /* each event's index in the batch */
{% for buffer in buffers %}
    int8_t {{ buffer.name }}[BLOCK_EVENTS][{{ buffer.size }}];
{% endfor %}
} block;
{% if exits %}

/* The real value of each int8 score, from -128 up. */
static const float real_scores[][256] = {{ real_scores | initializer }};

static void dequantize_scores(size_t exit_index, const int8_t *scores, float *values)
{
    for (size_t i = 0; i < CLASSES; i++) values[i] = real_scores[exit_index][scores[i] + 128];
}
{% endif %}
{% if exponentials | length %}

/* {{ fixed_point_one }} * exp(-gap / temperature), for a logit that is 0 to 255 steps below the highest. */
static const uint16_t exponentials[][256] = {{ exponentials | initializer }};

/* Writes the probabilities that device.onnx gives, and returns whether the exit accepts the event. */
static int try_exit(size_t exit_index, const int8_t *logits, const int32_t *thresholds, float *probabilities)
{
    const uint16_t *const powers = exponentials[exit_index];
    const uint32_t scale = {{ fixed_point_one }}u * {{ max_score }}u;
    size_t best = 0;
    uint32_t sum = 0;
    for (size_t i = 1; i < CLASSES; i++) best = logits[i] > logits[best] ? i : best;
    for (size_t i = 0; i < CLASSES; i++) sum += powers[logits[best] - logits[i]];
    const uint32_t score = scale / sum;
    for (size_t i = 0; i < CLASSES; i++) {
        probabilities[i] = (float)(powers[logits[best] - logits[i]] * score) / (float)scale;
    }
    return (int32_t)score >= thresholds[exit_index * CLASSES + best];
}
{% endif %}

/* The arrays of a batch. `logits` and `probabilities` are [exit][event][class]. */
struct batch {
    const void *inputs;
    const int32_t *thresholds; /* [exit][class] */
    float *logits, *probabilities;
    int8_t *handoff;
    uint32_t *distances;
    size_t event_count, is_quantized;
};

{% macro measure_distance(scores) %}
    for (size_t i = 0; i < count; i++) {
        unknown_measure_distance(block.{{ feature_buffer }}[i]{{ " + %d" % feature_offset if feature_offset }}, {{ scores }});
        batch->distances[block.rows[i]] = {{ prefix }}_get_distance();
    }
{%- endmacro %}
static void run_block(const struct batch *batch, size_t start, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const size_t row = block.rows[i] = start + i;
        if (batch->is_quantized)
            __builtin_memcpy(block.input[i], (const int8_t *)batch->inputs + row * INPUT_SIZE, INPUT_SIZE);
        else
            encode_event((const raw_value *)batch->inputs + row * RAW_SIZE, block.input[i]);
    }
{% for step in steps %}
{% if step.symbol is defined %}
    {{ step.symbol }}((const int8_t *)block.{{ step.source.name }}, (int8_t *)block.{{ (step.extended or step.output).name }}, count);
{% if step.extended %}
    for (size_t i = 0; i < count; i++) __builtin_memcpy(block.{{ step.output.name }}[i], block.{{ step.extended.name }}[i], {{ step.output.size }});
{% endif %}
{% else %}
{% set scores = "block.%s[i]" % step.scores.name %}
{% if detector and step.index == 0 %}
{{ measure_distance(scores) }}
{% endif %}
{% if exponentials | length %}
    { /* exit {{ step.name | comment }} */
        size_t kept = 0;
        for (size_t i = 0; i < count; i++) {
            const size_t offset = ({{ step.index }} * batch->event_count + block.rows[i]) * CLASSES;
            dequantize_scores({{ step.index }}, {{ scores }}, batch->logits + offset);
            if (try_exit({{ step.index }}, {{ scores }}, batch->thresholds, batch->probabilities + offset)) continue;
            if (kept < i) {
                block.rows[kept] = block.rows[i];
{% for buffer in step.live_buffers %}
                __builtin_memcpy(block.{{ buffer.name }}[kept], block.{{ buffer.name }}[i], {{ buffer.size }});
{% endfor %}
            }
            kept++;
        }
        if (!(count = kept)) return;
    }
{% else %}
    for (size_t i = 0; i < count; i++) {
        dequantize_scores(0, {{ scores }}, batch->probabilities + block.rows[i] * CLASSES);
    }
{% endif %}
{% endif %}
{% endfor %}
{% if detector and not exits %}
{{ measure_distance("NULL") }}
{% endif %}
{% if handoff %}
    for (size_t i = 0; i < count; i++) {
        __builtin_memcpy(batch->handoff + block.rows[i] * {{ handoff.size }}, block.{{ handoff.name }}[i], {{ handoff.size }});
    }
{% endif %}
}

/* Runs the events from `start` to `end`. Instances may run different events of one batch at once. */
void tcc_run_tier(const struct batch *batch, size_t start, size_t end)
{
    for (; start < end; start += BLOCK_EVENTS) {
        run_block(batch, start, end - start < BLOCK_EVENTS ? end - start : BLOCK_EVENTS);
    }
}
