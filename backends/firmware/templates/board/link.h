/* Requests and replies over the serial port.
 *
 * A frame is a kind, a sequence number, a body and a CRC-16, sent with SLIP (RFC 1055). Each
 * request gets any number of LINK_REPLY frames and then one LINK_DONE. The host sends nothing
 * until then, so no byte can be missed while the model runs. Corrupt frames are ignored. */
#ifndef TCC_BOARD_LINK
#define TCC_BOARD_LINK

#include <stddef.h>
#include <stdint.h>

#define LINK_REQUEST_BYTES {{ request_bytes }}u /* the largest body */

enum link_kind {
{% for kind in kinds %}
    LINK_{{ kind.name }} = {{ kind.value }},
{% endfor %}
};

enum link_status {
{% for status in statuses %}
    LINK_{{ status.name }} = {{ status.value }},
{% endfor %}
};

/* Handles a request, whose body is aligned to 4 bytes. Returns a link_status. */
typedef int link_handler(uint8_t kind, const uint8_t *body, size_t size);

/* Serves requests, and never returns. */
void link_serve(link_handler *handler);

/* For handlers: sends one LINK_REPLY frame. */
void link_reply(const void *body, size_t size);

/* For handlers: runs the model, and replies with the cycles since `start_cycles` and its output. */
int link_classify(const int8_t *input, uint32_t start_cycles);

/* In builds with a front end or preprocessing, commands.c handles the kinds from LINK_ADDON up. */
link_handler link_command;

#endif
