/* A number column is piecewise linear, and constant beyond its first and last knots. */

/* Aligns to a flash cache line, to minimize the lines that a search reads. */
#if defined(__GNUC__)
#define ALIGNED __attribute__((aligned(16)))
#else
#define ALIGNED
#endif

/* A segment starts at `value`, a level minus 128. Its slope is significand / 2^(shift - 125). */
static const struct segment {
    uint32_t significand;
    int16_t shift;
    int8_t value;
} segments[] ALIGNED = {
{% for column in numbers %}
    /* {{ column.source.name | comment }} */
{% for significand, shift, level in column.segments %}
    { {{- "%#010x" % significand }}, {{ shift }}, {{ level - 128 }}},
{% endfor %}
{% endfor %}
};

/* `knot_keys` is padded with `last_key` to the same length in every column. */
static const struct number_column {
    int32_t knot_keys[{{ 2 ** search_depth }}], last_key;
    const struct segment *segments;
    uint32_t input_index;
    int8_t last_value, missing_value;
} number_columns[{{ PREFIX }}_NUMBERS] ALIGNED = {
{% set first = namespace(segment=0) %}
{% for column in numbers %}
    /* {{ column.source.name | comment }}: {{ column.knots | join(", ") }} */
    { { {{- column.knot_keys | join(", ") }}}, {{ column.last_key }}, segments + {{ first.segment }}, {{ column.input_index }}, {{ column.source.levels[-1] - 128 }}, {{ column.source.missing - 128 }}},
{% set first.segment = first.segment + column.segments | length %}
{% endfor %}
};

/* A binary search finds the segment. Its value then rises by trunc((x - knot) * slope), with both
 * operations rounded as in float32.
 *
 * Zero and subnormals get a leading bit too. That is an error below 2^-126, which cannot change the
 * result, since every knot is 0 or at least 1e-28 in magnitude. */
#if defined(__thumb2__) && defined(__GNUC__) && defined(__OPTIMIZE__) && !defined({{ PREFIX }}_PORTABLE)

{% include "table/numbers_thumb2.c" %}

#else

{% include "table/get_key.c" %}

/* `value` must not be 0. */
static int32_t count_leading_zeros(uint32_t value)
{
    int32_t count = 0;
{% for bits in (16, 8, 4, 2, 1) %}
    if (!(value >> {{ 32 - bits }})) count += {{ bits }}, value <<= {{ bits }};
{% endfor %}
    return count;
}

static int32_t clamp_shift(int32_t shift) { return shift < 0 ? 0 : shift > 31 ? 31 : shift; }

static int32_t compute_rise(int32_t key, int32_t knot_key, const struct segment *segment)
{
    /* x + -knot is not negative, so the greater term also has the greater magnitude. */
    const int32_t greater = key > -knot_key ? key : -knot_key;
    const int32_t lesser = key > -knot_key ? -knot_key : key;
    const uint32_t lesser_bits = (uint32_t)(lesser < 0 ? -lesser : lesser);
    const int32_t exponent = greater >> 23;

    /* Leading bits at bit 29. Bit 0 of `aligned` records whether the shift lost anything. */
    const int32_t distance = clamp_shift(exponent - (int32_t)(lesser_bits >> 23));
    const uint32_t unaligned = (lesser_bits << 8 | 0x80000000u) >> 2;
    uint32_t aligned = unaligned >> distance;
    if (aligned << distance != unaligned) aligned |= 1;
    const uint32_t base = ((uint32_t)greater << 8 | 0x80000000u) >> 2;
    uint32_t difference = lesser < 0 ? base - aligned : base + aligned;

    /* Normalize to bit 30, and round to 24 bits with ties to even. */
    const int32_t zero_count = count_leading_zeros(difference | 1);
    difference = difference << zero_count >> 1;
    difference = (difference + 0x3F + (difference >> 7 & 1)) & ~0x7Fu;

    /* The product's leading bit is bit 29 or 30. Rounding it to 24 bits changes its integer part
     * only by a carry, so it is enough to add half of its last bit. */
    uint32_t product = (uint32_t)((uint64_t)difference * segment->significand >> 32);
    product += 0x20 + (product >> 25 & 0x20);
    return (int32_t)(product >> clamp_shift(segment->shift + zero_count - 2 - exponent));
}

static int8_t encode_number(int32_t key, const struct number_column *column)
{
    if (key > INFINITY_KEY || key < -INFINITY_KEY) return column->missing_value;
    if (key >= column->last_key) return column->last_value;
    uint32_t index = 0;
{% for bit in range(search_depth) | reverse %}
    if (key >= column->knot_keys[index + {{ 2 ** bit }}]) index += {{ 2 ** bit }};
{% endfor %}
    const struct segment *segment = column->segments + index;
    if (key < column->knot_keys[index]) return segment->value;
    return (int8_t)(segment->value + compute_rise(key, column->knot_keys[index], segment));
}

static void encode_numbers(const float *numbers, int8_t *input)
{
    for (uint32_t i = 0; i < {{ PREFIX }}_NUMBERS; i++)
        input[number_columns[i].input_index] = encode_number(get_key(numbers[i]), &number_columns[i]);
}

#endif
