{% from "header_macros.j2" import emit_header %}
/* Converts a row of raw columns to the input of {{ prefix }}, exactly as in training. */
{% call emit_header(PREFIX ~ "_FEATURES_H_INCLUDED", ("<stdint.h>", '"%s.h"' % prefix)) %}
{% for kind, columns in (("NUMBER", numbers), ("TEXT", texts)) if columns %}
enum {
{% for column in columns %}
    {{ PREFIX }}_{{ kind }}_{{ column.symbol }}, /* {{ column.source.name | comment }} */
{% endfor %}
    {{ PREFIX }}_{{ kind }}S
};

/* For matching columns by name at run time. */
extern const char *const {{ prefix }}_{{ kind | lower }}_names[{{ PREFIX }}_{{ kind }}S];

{% endfor %}
typedef struct {
{% if numbers %}
    float numbers[{{ PREFIX }}_NUMBERS]; /* NaN if missing */
{% endif %}
{% if texts %}
    const char *texts[{{ PREFIX }}_TEXTS]; /* UTF-8, or NULL if missing */
{% endif %}
} {{ prefix }}_row;

/* Writes {{ PREFIX }}_INPUT_SIZE bytes, ready for {{ prefix }}_run. */
void {{ prefix }}_prepare(const {{ prefix }}_row *row, int8_t *input);
{% endcall %}
