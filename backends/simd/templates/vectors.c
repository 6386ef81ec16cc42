/* ---- Blocks of channels, and requantization ---- */

typedef VECTOR(int8_t, BLOCK_SIZE) int8_block;
typedef VECTOR(int16_t, BLOCK_SIZE) int16_block;
typedef VECTOR(uint16_t, BLOCK_SIZE) uint16_block;
typedef VECTOR(int32_t, BLOCK_SIZE) int32_block;
typedef VECTOR(int8_t, 2 * BLOCK_SIZE) int8_double_block;

#define FOR_EACH_VECTOR(v) UNROLL_FULL for (int v = 0; v < BLOCK_VECTORS; v++)
#define CLAMP(x, low, high) \
    __builtin_elementwise_min(__builtin_elementwise_max(x, (__typeof__(x)){0} + (low)), (__typeof__(x)){0} + (high))

typedef struct {
    int32v vectors[BLOCK_VECTORS];
} sum_block;

STATIC_INLINE int32v load_vector(const int32_t *values, int index) { return ((const int32v *)values)[index]; }

STATIC_INLINE int32v load_int8_vector(const int8_t *values, int index)
{
    typedef VECTOR(int8_t, LANE_COUNT) int8v;
    return __builtin_convertvector(((const int8v *)values)[index], int32v);
}

/* The last block overlaps the one before it, so that only a layer of few filters overruns a pixel. */
STATIC_INLINE int32_t get_first_filter(int32_t block, int32_t filter_count)
{
    return max_s32(min_s32(block * BLOCK_SIZE, filter_count - BLOCK_SIZE), 0);
}

STATIC_INLINE int32_t divide_up(int32_t dividend, int32_t divisor) { return (dividend + divisor - 1) / divisor; }

/* Multiply vector `v` of a block by its factors. The right shift rounds ties away from zero. */
STATIC_INLINE int32v rescale(int32v x, const rescale_block *factors, int v)
{
    const int32v shift = load_vector(factors->right_shift, v);
    const int32v mask = (int32v)((((uint32v){0} + 1) << (uint32v)shift) - 1);
    x = (int32v)((uint32v)x << (uint32v)load_vector(factors->left_shift, v));
    x = multiply_high(x, load_vector(factors->multiplier, v));
    return (x >> shift) - ((x & mask) > (mask >> 1) - (x >> 31)); /* true is -1 */
}

/* As `rescale`, where there is only a right shift, and negative results are clamped. */
STATIC_INLINE int32v rescale_rectified(int32v x, const rescale_block *factors, int v)
{
    return multiply_and_shift(x, load_vector(factors->multiplier, v), load_vector(factors->right_shift, v));
}

/* Add the zero point, and clamp to the range. Each narrowing is one saturating instruction. */
STATIC_INLINE int8_block saturate(sum_block sums, output_range range)
{
    int32_block words;
    __builtin_memcpy(&words, &sums, sizeof words);
    int16_block halves = __builtin_convertvector(CLAMP(words, INT16_MIN, INT16_MAX), int16_block);
    halves = __builtin_elementwise_add_sat(halves, (int16_block){0} + (int16_t)range.zero_point);
    const int8_block bytes = __builtin_convertvector(CLAMP(halves, INT8_MIN, INT8_MAX), int8_block);
    return CLAMP(bytes, (int8_t)range.low, (int8_t)range.high);
}

/* Copy exactly `size` bytes, without a call for a short copy. */
STATIC_INLINE void copy_bytes(int8_t *destination, const int8_t *source, int32_t size)
{
    enum { CHUNK_BYTES = sizeof(int8_double_block) };
    if (size < CHUNK_BYTES || size > 16 * CHUNK_BYTES) {
        __builtin_memcpy(destination, source, (size_t)size);
        return;
    }
    NO_UNROLL
    for (int32_t i = 0; i < size - CHUNK_BYTES; i += CHUNK_BYTES)
        __builtin_memcpy(destination + i, source + i, CHUNK_BYTES);
    __builtin_memcpy(destination + size - CHUNK_BYTES, source + size - CHUNK_BYTES, CHUNK_BYTES);
}

/* Return `size` without the trailing zero bytes (-128 as int8) of `input`. */
STATIC_INLINE int32_t get_unpadded_size(const int8_t *input, int32_t size)
{
    for (uint64_t word; size >= 8; size -= 8) {
        __builtin_memcpy(&word, input + size - 8, sizeof word);
        if (word != 0x8080808080808080)
            return size - __builtin_clzll(word ^ 0x8080808080808080) / 8;
    }
    while (size > 0 && input[size - 1] == INT8_MIN)
        size--;
    return size;
}
