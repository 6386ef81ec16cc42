{% from "records.j2" import declare_record %}
/* Reads a packet socket's TPACKET_V3 ring, as the kernel's packet_mmap document describes it. */

#include "frames.h"

#define BLOCK_BYTES {{ ring.BLOCK_BYTES }}

enum { STATUS_KERNEL = 0, STATUS_USER = 1, STATUS_VLAN_VALID = 1 << 4, VLAN_TAG_BYTES = 4 };

typedef struct {
    uint32_t version, private_offset, status, frame_count, first_offset;
} block_header; /* the start of struct tpacket_block_desc */

typedef struct {
    uint32_t next_offset, seconds, nanoseconds, captured_bytes, wire_bytes, status;
    uint16_t link_offset, network_offset;
} frame_header; /* the start of struct tpacket3_hdr */

{{ declare_record("ring_state", ring.RING_STATE) }}

static inline block_header *get_block(uint8_t *ring, const ring_state *state)
{
    return (block_header *)(void *)(ring + state->block_index * BLOCK_BYTES);
}

/* Returns the state's next frame, or NULL if the kernel still owns its block. Releases the blocks
 * that have been read. */
static inline const frame_header *find_next_frame(uint8_t *ring, ring_state *state)
{
    for (;;) {
        block_header *block = get_block(ring, state);
        if (state->frame_index == 0) {
            if (!(__atomic_load_n(&block->status, __ATOMIC_ACQUIRE) & STATUS_USER)) return NULL;
            state->frame_offset = block->first_offset;
        }
        if (state->frame_index < block->frame_count) {
            return (const frame_header *)(const void *)((const uint8_t *)block + state->frame_offset);
        }
        __atomic_store_n(&block->status, STATUS_KERNEL, __ATOMIC_RELEASE);
        state->block_index = (state->block_index + 1) % state->block_count;
        state->frame_index = 0;
    }
}

static inline int64_t get_time_ns(const frame_header *frame)
{
    return frame->seconds * SECOND_NS + frame->nanoseconds;
}

/* Returns the time of a ring's next frame for merging, or INT64_MAX if it has none. A frame from
 * after `now_ns` precedes a backward step of the clock, so it comes first. */
static inline int64_t get_merge_time(uint8_t *ring, ring_state *state, int64_t now_ns)
{
    const frame_header *frame = find_next_frame(ring, state);
    if (frame == NULL) return INT64_MAX;
    return get_time_ns(frame) > now_ns + {{ frames.JITTER_NS }} ? 0 : get_time_ns(frame);
}

/* Copies frames from `ring_count` rings to `data` in time order, and returns their number.
 *
 * An empty ring may still receive frames from after `complete_ns` that the kernel has not released,
 * so no later frame of another ring is copied meanwhile. */
int64_t tcc_read_rings(uint8_t *const *rings, ring_state *states, int64_t ring_count, int64_t now_ns, int64_t complete_ns,
                       uint8_t *data, int64_t size, frame_record *records, int64_t max_count)
{
    for (int64_t i = 0; i < ring_count; i++) states[i].next_ns = get_merge_time(rings[i], &states[i], now_ns);
    int64_t count = 0;
    for (int64_t start = 0; count < max_count; count++) {
        int64_t oldest = 0, has_empty_ring = 0;
        for (int64_t i = 0; i < ring_count; i++) {
            has_empty_ring |= states[i].next_ns == INT64_MAX;
            if (states[i].next_ns < states[oldest].next_ns) oldest = i;
        }
        ring_state *state = &states[oldest];
        if (state->next_ns == INT64_MAX || (has_empty_ring && state->next_ns > complete_ns)) break;
        const frame_header *frame = find_next_frame(rings[oldest], state);
        if (start + frame->captured_bytes > size) break;
        __builtin_memcpy(data + start, (const uint8_t *)frame + frame->link_offset, frame->captured_bytes);
        /* The kernel strips a VLAN tag. tcpdump, which records training data, restores it. */
        const int64_t tag_bytes = frame->status & STATUS_VLAN_VALID ? VLAN_TAG_BYTES : 0;
        records[count] = (frame_record){.start = start, .end = start + frame->captured_bytes, .wire_bytes = frame->wire_bytes + tag_bytes,
                                        .time_ns = get_time_ns(frame), .link = state->link};
        start += frame->captured_bytes;
        state->frame_offset += frame->next_offset;
        state->frame_index++;
        state->next_ns = get_merge_time(rings[oldest], state, now_ns);
    }
    return count;
}
