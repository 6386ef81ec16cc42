{% from "records.j2" import declare_record %}
/* The record that locates a frame in a buffer, and unaligned reads. */

#include <stddef.h>
#include <stdint.h>

#define SECOND_NS INT64_C({{ frames.SECOND_NS }})

{{ declare_record("frame_record", frames.FRAME) }}

static inline uint32_t read_le32(const uint8_t *bytes)
{
    return (uint32_t)bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}
