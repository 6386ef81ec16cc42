/* The record that describes a session or a flow. */
#ifndef TCC_LINES_EVENT_H
#define TCC_LINES_EVENT_H

#include <stddef.h>
#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "text is assembled in little-endian words");

{% set offsets = event_offsets %}
enum { EVENT_BYTES = {{ event_bytes }} };
enum { VERSION_OFFSET = {{ offsets.version }}, PROTOCOL_OFFSET = {{ offsets.protocol }} };
enum { OPENER_OFFSET = {{ offsets.opener }}, OPENING_HEADER_OFFSET = {{ offsets.opening_header }} };

/* `side` is 0 for the source and 1 for the destination. */
static inline const uint8_t *get_address(const uint8_t *event, size_t side)
{
    return event + (side ? {{ offsets.destination }} : {{ offsets.source }});
}

static inline uint16_t get_port(const uint8_t *event, size_t side)
{
    uint16_t port;
    __builtin_memcpy(&port, event + (side ? {{ offsets.destination_port }} : {{ offsets.source_port }}), sizeof port);
    return port;
}

static inline uint32_t read_be16(const uint8_t *bytes)
{
    return (uint32_t)bytes[0] << 8 | bytes[1];
}

#endif
