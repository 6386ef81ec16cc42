/* The algorithm of the portable C below, in under two thirds of its compiled cycles.
 * At -O0 gcc cannot allocate these 11 registers. */
static void encode_numbers(const float *numbers, int8_t *input)
{
    const struct number_column *column = number_columns;
    uint32_t x, k, p, t, u, e;
    __asm__ volatile(
        "b      1f\n"
        "2:\n" /* at or above the last knot, or NaN */
        "ldrb   %[u], [%[column], %[last_value]]\n"
        "cmp    %[x], %[infinity]\n"
        "b      4f\n"
        "3:\n" /* below the first knot, or NaN */
        "ldrb   %[u], [%[p], %[value]]\n"
{% if has_negative_knots %}
        "rsb    %[x], %[x], #0\n"
{% else %}
        "bic    %[x], %[x], %[top_bit]\n"
{% endif %}
        "cmp    %[x], %[infinity]\n"
        "4:\n"
        "it     gt\n"
        "ldrbgt %[u], [%[column], %[missing_value]]\n"
        "b      5f\n"

        "1:\n" /* x = the number's key{{ "" if has_negative_knots else ", or any negative value for a negative number" }} */
        "ldr    %[t], [%[column], %[last_key]]\n"
        "ldr    %[x], [%[numbers]], #4\n"
{% if has_negative_knots %}
        "cmp    %[x], #0\n"
        "it     mi\n"
        "submi  %[x], %[top_bit], %[x]\n"
{% endif %}
        "cmp    %[x], %[t]\n"
        "bge    2b\n"

        "mov    %[p], %[column]\n" /* k = the knot's key, and p = its segment */
{% for bit in range(search_depth) | reverse %}
        "ldr    %[t], [%[p], #{{ 4 * 2 ** bit }}]\n"
        "cmp    %[x], %[t]\n"
        "it     ge\n"
        "addge  %[p], %[p], #{{ 4 * 2 ** bit }}\n"
{% endfor %}
        "ldr    %[k], [%[p]]\n"
        "ldr    %[t], [%[column], %[segments]]\n"
        "subs   %[p], %[p], %[column]\n"
        "add    %[p], %[t], %[p], lsl #1\n"
        "cmp    %[x], %[k]\n"
        "blt    3b\n"

{% if has_negative_knots %}
        "adds   %[t], %[x], %[k]\n" /* x - k = -k - -x: put the greater magnitude in x */
        "itt    lt\n"
        "sublt  %[x], %[x], %[t]\n"
        "sublt  %[k], %[k], %[t]\n"
        "eor    %[u], %[k], %[k], asr #31\n"
        "sub    %[u], %[u], %[k], asr #31\n"
        "lsrs   %[e], %[x], #23\n" /* x = the difference, and e = its exponent */
        "sub    %[t], %[e], %[u], lsr #23\n"
        "orr    %[x], %[top_bit], %[x], lsl #8\n"
        "orr    %[u], %[top_bit], %[u], lsl #8\n"
        "lsrs   %[u], %[u], #1\n"
        "adds   %[e], %[e], #1\n"
        "cmp    %[k], #0\n"
        "it     pl\n"
        "rsbpl  %[u], %[u], #0\n"
        "asr    %[k], %[u], %[t]\n"
        "add    %[x], %[k], %[x], lsr #1\n"
        "lsl    %[k], %[k], %[t]\n"
        "cmp    %[k], %[u]\n"
{% else %}
        "lsrs   %[e], %[x], #23\n" /* x = the difference, and e = its exponent */
        "sub    %[t], %[e], %[k], lsr #23\n"
        "orr    %[x], %[top_bit], %[x], lsl #8\n"
        "orr    %[k], %[top_bit], %[k], lsl #8\n"
        "lsr    %[u], %[k], %[t]\n"
        "lsl    %[t], %[u], %[t]\n"
        "cmp    %[t], %[k]\n"
        "sbc    %[x], %[x], %[u]\n"
{% endif %}
        "it     ne\n"
        "orrne  %[x], %[x], #1\n" /* the shift lost a bit */

        "clz    %[t], %[x]\n" /* normalize to bit 30, and round to 24 bits with ties to even */
        "lsl    %[x], %[x], %[t]\n"
        "subs   %[e], %[e], %[t]\n"
        "lsls   %[t], %[x], #24\n"
        "adcs   %[x], %[x], #0x7F\n"
        "rrx    %[x], %[x]\n"
        "bic    %[x], %[x], #0x7F\n"

        "ldr    %[t], [%[p]]\n" /* multiply, add half of the 24th bit, and truncate */
        "ldrsh  %[k], [%[p], %[shift]]\n"
        "ldrb   %[u], [%[p], %[value]]\n"
        "umull  %[p], %[x], %[x], %[t]\n"
        "lsrs   %[t], %[x], #30\n"
        "add    %[x], %[x], %[t], lsl #5\n"
        "adds   %[x], %[x], #0x20\n"
        "subs   %[k], %[k], %[e]\n"
        "usat   %[k], #5, %[k]\n"
        "lsr    %[x], %[x], %[k]\n"
        "add    %[u], %[u], %[x]\n"

        "5:\n"
{% if texts %}
        "ldr    %[t], [%[column], %[input_index]]\n"
        "strb   %[u], [%[input], %[t]]\n"
{% else %}
        "strb   %[u], [%[input]], #1\n"
{% endif %}
        "adds   %[column], %[column], %[column_bytes]\n"
        "cmp    %[column], %[end]\n"
        "bne    1b\n"
        : [x] "=&l"(x), [k] "=&l"(k), [p] "=&l"(p), [t] "=&l"(t), [u] "=&r"(u), [e] "=&r"(e),
          [column] "+&r"(column), [numbers] "+&r"(numbers), [input] "+&r"(input)
        : [end] "r"(number_columns + {{ PREFIX }}_NUMBERS), [top_bit] "r"(0x80000000u),
{% for field in ("last_key", "segments", "input_index", "last_value", "missing_value") %}
          [{{ field }}] "i"(__builtin_offsetof(struct number_column, {{ field }})),
{% endfor %}
{% for field in ("shift", "value") %}
          [{{ field }}] "i"(__builtin_offsetof(struct segment, {{ field }})),
{% endfor %}
          [column_bytes] "i"(sizeof *column), [infinity] "i"(INFINITY_KEY)
        : "cc", "memory");
}
