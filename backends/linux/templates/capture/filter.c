/* Applies a BPF program to a batch of frames, with libpcap's interpreter. */

#include "frames.h"

typedef struct {
    int64_t timestamp[2];
    uint32_t captured_bytes, wire_bytes;
} pcap_header; /* struct pcap_pkthdr on a 64-bit system */

/* pcap_offline_filter */
typedef int filter_function(const void *program, const pcap_header *header, const uint8_t *frame);

/* Removes the frames of the type `link` that `program` rejects. Returns the number of frames left. */
int64_t tcc_filter_frames(const uint8_t *data, frame_record *records, int64_t count, int64_t link,
                          filter_function *is_match, const void *program)
{
    int64_t kept_count = 0;
    for (int64_t i = 0; i < count; i++) {
        const frame_record record = records[i];
        const pcap_header header = {.captured_bytes = (uint32_t)(record.end - record.start), .wire_bytes = (uint32_t)record.wire_bytes};
        if (record.link != link || is_match(program, &header, data + record.start)) records[kept_count++] = record;
    }
    return kept_count;
}
