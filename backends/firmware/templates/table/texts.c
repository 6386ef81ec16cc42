{% set is_one_hot = texts[0].source.is_one_hot %}
{% if is_one_hot %}
/* A text column has an input for each value seen in training, and other text matches none.
{% else %}
/* A text's level is its index, from 1, among the values seen in training. Other text has level 0.
{% endif %}
 * Each column has a perfect hash function, so a text is compared with one value only. */
static const char *const text_values[] = {
{% for column in texts %}
    /* {{ column.source.name | comment }} */
{% for value in column.source.values %}
    {{ value | string_literal }},
{% endfor %}
{% endfor %}
};

/* For each hash, the index of a value within its column. */
static const uint16_t hash_buckets[] = {{ texts | sum("buckets", []) | initializer }};

static const struct text_column {
    uint32_t input_index, first_value, first_bucket, max_length, multiplier, shift;
} text_columns[{{ PREFIX }}_TEXTS] = {
{% set first = namespace(value=0, bucket=0) %}
{% for column in texts %}
    { {{- column.input_index }}, {{ first.value }}, {{ first.bucket }}, {{ column.slot_bytes - 1 }}, {{ "%#010x" % column.hash_multiplier }}, {{ column.hash_shift }}},
{% set first.value = first.value + column.source.values | length %}
{% set first.bucket = first.bucket + column.buckets | length %}
{% endfor %}
};

/* Reads at most max_length + 1 bytes of `text`. */
static void encode_text(const char *text, const struct text_column *column, int8_t *input)
{
    uint32_t hash = 0;
    for (uint32_t i = 0; text[i]; i++) {
        if (i == column->max_length) return;
        hash = ((hash >> 16 | hash << 16) + (uint8_t)text[i]) * column->multiplier;
    }
    const uint32_t index = hash_buckets[column->first_bucket + (hash >> column->shift)];
    for (const char *value = text_values[column->first_value + index]; *value == *text; value++) {
        if (!*text++) {
{% if is_one_hot %}
            input[column->input_index + index] = INT8_MAX;
{% else %}
            input[column->input_index] = (int8_t)((int32_t)index - 127);
{% endif %}
            return;
        }
    }
}

static void encode_texts(const char *const *texts, int8_t *input)
{
#if defined(__clang__)
#pragma clang loop unroll(disable)
#endif
    for (uint32_t i = 0; i < {{ PREFIX }}_TEXTS; i++) {
        if (texts[i]) encode_text(texts[i], &text_columns[i], input);
    }
}
