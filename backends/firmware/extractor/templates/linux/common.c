#include <stddef.h>
#include <stdint.h>

typedef uint32_t cell_id; /* a cell's offset in the table's memory, in words; 0 for none */

typedef struct {
    uint8_t address[16]; /* IPv4 uses the first four */
    uint16_t port;
} endpoint;

{% include "parser.c" %}

{% include "linux/hash.c" %}

{% include "clock.c" %}

{% include "duplicates.c" %}

{% include "linux/output.c" %}
