/* Scales raw columns for a float device tier, many times faster than the nodes of its ONNX graph.
 * runtime/native/model.py calls it, and gives the results to the rest of that graph. */

#include <stddef.h>
#include <stdint.h>

enum { RAW_SIZE = {{ raw_size }}, INPUT_SIZE = {{ input_size }} };

{% include "inputs.c" %}

enum { SLOT_BITS = 11, LEVEL_WORDS = (INPUT_SIZE + 7) / 8 };

/* A direct-mapped cache of rows, so no input can make a lookup slow. */
typedef struct {
    uint64_t levels[LEVEL_WORDS];
    uint64_t number; /* counts the unique rows of all calls, from 1 */
} cached_row;

static cached_row *get_slot(const uint64_t *levels)
{
    static cached_row slots[1 << SLOT_BITS];
    const uint64_t multiplier = 0x9E3779B97F4A7C15;
    uint64_t hash = 0;
    for (size_t i = 0; i < LEVEL_WORDS; i++) hash = __builtin_rotateleft64(hash, 29) + levels[i] * multiplier;
    return &slots[(hash ^ hash >> 32) * multiplier >> (64 - SLOT_BITS)];
}

/* Writes the unique scaled rows to `inputs`, and returns their count. `inverse` gets each raw row's
 * index in `inputs`. A hash collision only repeats a row there. */
size_t tcc_scale_unique_rows(const raw_value *rows, size_t count, float *restrict inputs, size_t *restrict inverse)
{
    static uint64_t next_number = 1;
    const uint64_t first_number = next_number;
    uint64_t words[LEVEL_WORDS] = {0};
    int8_t *const levels = (int8_t *)words;
    for (size_t row = 0; row < count; row++, rows += RAW_SIZE) {
        if (row && !__builtin_memcmp(rows, rows - RAW_SIZE, RAW_SIZE * sizeof *rows)) {
            inverse[row] = inverse[row - 1];
            continue;
        }
        encode_event(rows, levels);
        cached_row *const slot = get_slot(words);
        if (slot->number < first_number || __builtin_memcmp(slot->levels, words, sizeof words)) {
            __builtin_memcpy(slot->levels, words, sizeof words);
            slot->number = next_number++;
            for (size_t i = 0; i < INPUT_SIZE; i++) *inputs++ = (float)(levels[i] + {{ 128 - zero_level }}) * {{ step }};
        }
        inverse[row] = slot->number - first_number;
    }
    return next_number - first_number;
}

/* device.onnx, without the nodes that scale its input. */
const size_t tcc_network_bytes = {{ network | length }};
const uint8_t tcc_network[] = {{ network | initializer }};
