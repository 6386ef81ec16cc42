/* Feeds the firmware's flow front end the records on standard input, each frame in a buffer of
 * exactly its size, and writes every verdict. The preprocessing and the model are stubs. */
#include <stdio.h>
#include <stdlib.h>

#include "m_features.h"
#include "m_flows.h"

void m_prepare(const m_row *row, int8_t *input) { input[0] = row->numbers[0] > row->numbers[1]; }

void m_run(const int8_t *input, int8_t *output)
{
    for (int i = 0; i < M_OUTPUT_SIZE; i++) output[i] = i == input[0];
}

static void write_verdict(const m_verdict *verdict, void *file)
{
    const m_flow *flow = verdict->flow;
    const int64_t numbers[] = {
        flow->number,     (int64_t)flow->start_ns, (int64_t)flow->last_ns, flow->packet_count,
        flow->ip_version, flow->protocol,          flow->source.port,      flow->destination.port,
        verdict->label,   verdict->rejected,
    };
    fwrite(numbers, sizeof numbers, 1, file);
    fwrite(flow->source.address, 16, 1, file);
    fwrite(flow->destination.address, 16, 1, file);
    fwrite(flow->features, sizeof flow->features, 1, file);
}

int main(void)
{
    struct { int64_t size, wire_size, time_ns, link; } record;
    m_flows_start(write_verdict, stdout);
    while (fread(&record, sizeof record, 1, stdin) == 1) {
        if (record.link < 0) {
            m_flows_flush();
            continue;
        }
        uint8_t *frame = malloc(record.size);
        if (fread(frame, 1, record.size, stdin) != (size_t)record.size) return 1;
        m_flows_tick(record.time_ns);
        m_flows_feed_truncated(record.link, frame, record.size, record.wire_size, record.time_ns);
        free(frame);
    }
    return 0;
}
