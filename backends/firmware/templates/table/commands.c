/* Classifies a row of raw columns: each number as a float, then each text in a fixed-size slot. */

#include "../{{ prefix }}.h"
#include "../{{ prefix }}_features.h"
#include "board.h"
#include "link.h"

#define ROW_BYTES {{ row_bytes }}u
{% if has_flow_commands %}

link_handler link_flow_command; /* in flow_commands.c */
{% endif %}

__attribute__((noinline)) void prepare_request_row(const uint8_t *body, int8_t *input)
{
{% if texts %}
    static {{ prefix }}_row row;
{% if numbers %}
    __builtin_memcpy(row.numbers, __builtin_assume_aligned(body, 4), sizeof row.numbers);
{% endif %}
{# A text that fills its slot is longer than any known value, and differs before the slot ends. #}
{% for column in texts %}
    row.texts[{{ PREFIX }}_TEXT_{{ column.symbol }}] = (const char *)body + {{ column.slot_start }}; /* {{ column.slot_bytes }} bytes */
{% endfor %}
    {{ prefix }}_prepare(&row, input);
{% else %}
    {{ prefix }}_prepare((const void *)body, input); /* the body has a row's layout and alignment */
{% endif %}
}

int link_command(uint8_t kind, const uint8_t *body, size_t size)
{
    static int8_t input[{{ PREFIX }}_INPUT_SIZE] __attribute__((aligned(4)));
    if (kind != LINK_ADDON) return {{ "link_flow_command(kind, body, size)" if has_flow_commands else "LINK_UNKNOWN" }};
    if (size != ROW_BYTES) return LINK_BAD_SIZE;
    const uint32_t start_cycles = board_cycles();
    prepare_request_row(body, input);
    return link_classify(input, start_cycles);
}
