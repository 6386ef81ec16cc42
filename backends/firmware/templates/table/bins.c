/* A number's level is its bin, counted from 1. These are the keys at which the bins start. */
static const int32_t bin_keys[] = {
{% for column in numbers %}
    /* {{ column.source.name | comment }} */
{% for keys in column.start_keys | batch(8) %}
    {{ keys | join(", ") }},
{% endfor %}
{% endfor %}
};

static const struct number_column {
    uint16_t input_index;
    uint8_t bin_count;
    int8_t missing_value;
} number_columns[{{ PREFIX }}_NUMBERS] = {
{% for column in numbers %}
    { {{- column.input_index }}, {{ column.start_keys | length }}, {{ column.source.missing - 128 }}}, /* {{ column.source.name | comment }} */
{% endfor %}
};

{% include "table/get_key.c" %}

static void encode_numbers(const float *numbers, int8_t *input)
{
    const int32_t *first_bin = bin_keys;
#if defined(__clang__)
#pragma clang loop unroll(disable)
#endif
    for (uint32_t i = 0; i < {{ PREFIX }}_NUMBERS; i++) {
        const struct number_column *column = &number_columns[i];
        const int32_t key = get_key(numbers[i]);
        /* A binary search, whose number of steps does not depend on the key. */
        const int32_t *bin = first_bin;
        for (uint32_t count = column->bin_count; count > 1; count -= count / 2) {
            const int32_t *middle = bin + count / 2;
            if (key >= *middle) bin = middle;
        }
        const int is_missing = key > INFINITY_KEY || key < -INFINITY_KEY;
        input[column->input_index] = is_missing ? column->missing_value : (int8_t)(bin - first_bin - 127);
        first_bin += column->bin_count;
    }
}
