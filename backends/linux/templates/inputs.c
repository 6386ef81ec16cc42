/* Converts an event's raw inputs to int8. */
{% if layout %}

#include "{{ prefix }}_features.c"
{% set encode_numbers = "interpolate_numbers" if curves else "encode_numbers" %}
{% if curves %}

{% include "numbers_simd.c" %}
{% endif %}

typedef float raw_value;

/* A raw row has a number for each column. A text column's number is an index into its values. */
static void encode_event(const raw_value *row, int8_t *input)
{
{% if layout.texts %}
    static const uint32_t text_positions[] = {{ text_positions | initializer }};
    static const uint32_t value_counts[] = {{ layout.texts | map(attribute="source.values") | map("length") | list | initializer }};
    for (size_t i = 0; i < INPUT_SIZE; i++) input[i] = INT8_MIN;
    for (size_t i = 0; i < {{ PREFIX }}_TEXTS; i++) {
        const float index = row[text_positions[i]];
        if (!(index >= 0 && index < (float)value_counts[i])) continue;
{% if layout.texts[0].source.is_one_hot %}
        input[text_columns[i].input_index + (uint32_t)index] = INT8_MAX;
{% else %}
        input[text_columns[i].input_index] = (int8_t)((int32_t)index - 127);
{% endif %}
    }
{% elif layout.numbers | length < input_size %}
    for (size_t i = 0; i < INPUT_SIZE; i++) input[i] = INT8_MIN;
{% endif %}
{% if layout.numbers | length == raw_size %}
    {{ encode_numbers }}(row, input);
{% elif layout.numbers %}
    static const uint32_t number_positions[] = {{ number_positions | initializer }};
    float numbers[{{ PREFIX }}_NUMBERS];
    for (size_t i = 0; i < {{ PREFIX }}_NUMBERS; i++) numbers[i] = row[number_positions[i]];
    {{ encode_numbers }}(numbers, input);
{% endif %}
{% if is_requantized %}
    for (size_t i = 0; i < INPUT_SIZE; i++) input[i] = quantized[input[i] + 128];
{% endif %}
}
{% else %}

typedef uint8_t raw_value;

static void encode_event(const raw_value *restrict row, int8_t *restrict input)
{
    for (size_t i = 0; i < INPUT_SIZE; i++) input[i] = (int8_t)(row[i] - 128);
}
{% endif %}
