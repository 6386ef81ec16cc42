/* Calls the exports of a Linux front end as `NativeTable` does, with each frame and each buffer in an
 * allocation of exactly its size. Writes each event with its sample, and finally the counters. */
#include <stddef.h>
#include <stdint.h>

/* Declared here, since the cross-compiler has no headers for the C library. */
void *calloc(size_t count, size_t size);
void free(void *memory);
_Noreturn void exit(int status);
long read(int descriptor, void *bytes, size_t size);
long write(int descriptor, const void *bytes, size_t size);

typedef struct {
    int64_t start, end, wire_bytes, time_ns, link;
} frame_record;

int tcc_table_start(void *memory, size_t memory_bytes, size_t bucket_count, size_t max_open, const void *random_bytes);
void tcc_table_set_output(void *counters, void *events, void *samples, size_t capacity);
size_t tcc_table_feed(const uint8_t *data, const void *frames, size_t count, int8_t *statuses, int32_t file_index);
int tcc_table_expire(uint64_t timestamp_ns);
int tcc_table_flush(void);

enum { FEED, EXPIRE, FLUSH };
enum { CAPACITY = 5, BUCKET_COUNT = 1 << 13, FINISHED_COUNT_INDEX = 1 };

static struct {
    size_t memory_bytes, max_open, counter_count, event_bytes, sample_bytes, key_bytes;
} sizes;
static int64_t *counters;
static uint8_t *events, *samples;

static int read_bytes(void *bytes, size_t size)
{
    for (long count; size; bytes = (char *)bytes + count, size -= count) {
        if ((count = read(0, bytes, size)) <= 0) return 0;
    }
    return 1;
}

static void *read_allocation(size_t size)
{
    void *bytes = calloc(size, 1);
    if (!read_bytes(bytes, size)) exit(2);
    return bytes;
}

static void write_bytes(const void *bytes, size_t size)
{
    if (write(1, bytes, size) != (long)size) exit(3);
}

static void write_events(void)
{
    for (int64_t i = 0; i < counters[FINISHED_COUNT_INDEX]; i++) {
        write_bytes(events + i * sizes.event_bytes, sizes.event_bytes);
        write_bytes(samples + i * sizes.sample_bytes, sizes.sample_bytes);
    }
    counters[FINISHED_COUNT_INDEX] = 0;
}

static void feed_frames(size_t count)
{
    frame_record *frames = read_allocation(count * sizeof *frames);
    int8_t *statuses = calloc(count, 1);
    const uint8_t *data = (const uint8_t *)frames; /* from which the frames' offsets count */
    for (frame_record *frame = frames; frame < frames + count; frame++) {
        const int64_t size = frame->end - frame->start;
        frame->start = (intptr_t)read_allocation(size) - (intptr_t)data;
        frame->end = frame->start + size;
    }
    for (size_t index = 0; index < count; write_events()) {
        index += tcc_table_feed(data, frames + index, count - index, statuses + index, 0);
    }
    for (size_t i = 0; i < count; i++) free((void *)((intptr_t)data + frames[i].start));
    free(statuses);
    free(frames);
}

int main(void)
{
    if (!read_bytes(&sizes, sizeof sizes)) exit(2);
    void *keys = read_allocation(sizes.key_bytes), *memory = calloc(sizes.memory_bytes, 1);
    if (!tcc_table_start(memory, sizes.memory_bytes, BUCKET_COUNT, sizes.max_open, keys)) exit(4);
    free(keys);
    counters = calloc(sizes.counter_count, sizeof *counters);
    events = calloc(CAPACITY, sizes.event_bytes);
    samples = calloc(CAPACITY, sizes.sample_bytes);
    tcc_table_set_output(counters, events, samples, CAPACITY);
    for (int64_t step[2]; read_bytes(step, sizeof step);) {
        if (step[0] == FEED) feed_frames(step[1]);
        for (int is_done = step[0] == FEED; !is_done; write_events()) {
            is_done = step[0] == EXPIRE ? tcc_table_expire(step[1]) : tcc_table_flush();
        }
    }
    write_bytes(counters, sizes.counter_count * sizeof *counters);
    exit(0);
}
