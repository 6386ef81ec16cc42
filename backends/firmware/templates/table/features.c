/* Every input is a level from 0 to 255, stored minus 128. All arithmetic is on integers, so the
 * levels and the cycle count are the same with any FPU or with none, and under -ffast-math. */

#include "{{ prefix }}_features.h"
{% if quantized %}

/* The model's input for each level. */
static const int8_t quantized[256] = {{ quantized | initializer }};
{% endif %}
{% for kind, columns in (("number", numbers), ("text", texts)) if columns %}

const char *const {{ prefix }}_{{ kind }}_names[{{ PREFIX }}_{{ kind | upper }}S] = {{ columns | map(attribute="source.name") | map("string_literal") | initializer }};
{% endfor %}
{% if numbers %}

/* A float's key is the bits of its magnitude, negated if it is negative. Keys compare as floats
 * do, and those of NaNs lie beyond the infinities'. */
#define INFINITY_KEY 0x7F800000

{% include "table/bins.c" if is_binned else "table/numbers.c" %}
{% endif %}
{% if texts %}

{% include "table/texts.c" %}
{% endif %}

void {{ prefix }}_prepare(const {{ prefix }}_row *row, int8_t *input)
{
{% if texts %}
    for (uint32_t i = 0; i < {{ PREFIX }}_INPUT_SIZE; i++) input[i] = INT8_MIN;
    encode_texts(row->texts, input);
{% endif %}
{% if numbers %}
    encode_numbers(row->numbers, input);
{% endif %}
{% if quantized %}
    for (uint32_t i = 0; i < {{ PREFIX }}_INPUT_SIZE; i++) input[i] = quantized[input[i] + 128];
{% endif %}
}
