{% set PREFIX = prefix | upper %}
/* Classifies the inputs that arrive over the serial port. */

#include "../{{ prefix }}.h"
#include "board.h"
#include "link.h"

/* The protocol's version, a checksum of the build's sources, and the sizes that a host needs. */
const uint32_t firmware_identity[] = {
    {{ version }}, {{ "%#010x" % checksum }}, {{ PREFIX }}_INPUT_SIZE, {{ PREFIX }}_OUTPUT_SIZE, LINK_REQUEST_BYTES,
};

static uint32_t clock_hz;

int link_classify(const int8_t *input, uint32_t start_cycles)
{
    static struct {
        uint32_t cycles;
        int8_t output[{{ PREFIX }}_OUTPUT_SIZE];
    } response;

    {{ entry }}(input, response.output);
    response.cycles = board_cycles() - start_cycles;
    link_reply(&response, sizeof response.cycles + {{ PREFIX ~ "_SENT_SIZE(response.output)" if has_exits else "sizeof response.output" }});
{% if has_detector %}
    const uint32_t distance = {{ prefix }}_get_distance();
    link_reply(&distance, sizeof distance);
{% endif %}
    return LINK_OK;
}

static int handle_request(uint8_t kind, const uint8_t *body, size_t size)
{
    switch (kind) {
    case LINK_HELLO:
        link_reply(firmware_identity, sizeof firmware_identity);
        link_reply(&clock_hz, sizeof clock_hz);
        return LINK_OK;
    case LINK_CLASSIFY:
        if (size != {{ PREFIX }}_INPUT_SIZE) return LINK_BAD_SIZE;
        return link_classify((const int8_t *)body, board_cycles());
    default:
        return {{ "kind >= LINK_ADDON ? link_command(kind, body, size) : " if has_commands }}LINK_UNKNOWN;
    }
}

int main(void)
{
    clock_hz = board_start();
    link_serve(handle_request);
    return 0;
}
