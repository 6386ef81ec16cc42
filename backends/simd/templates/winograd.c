/* ---- Winograd's convolution along the lines, at the points 0, 1, -1, 2, -2 and infinity ---- */

/* Transform POINT_COUNT runs of `size` int16 inputs. A result's magnitude is at most 1280. */
STATIC_INLINE void transform_inputs(const int16_t *inputs, int16_t *points, ptrdiff_t size)
{
    NO_UNROLL
    for (ptrdiff_t start = 0; start < size; start += BLOCK_SIZE) {
        const ptrdiff_t i = start < size - BLOCK_SIZE ? start : size - BLOCK_SIZE;
        int16_block x[POINT_COUNT];
        UNROLL_FULL for (int p = 0; p < POINT_COUNT; p++)
            x[p] = *(const int16_block *)(inputs + p * size + i);
        const int16_block even1 = x[4] - 4 * x[2], odd1 = x[3] - 4 * x[1];
        const int16_block even2 = x[4] - x[2], odd2 = x[3] - x[1];
        const int16_block results[POINT_COUNT] = {
            4 * (x[0] - x[2]) + even2, even1 + odd1, even1 - odd1, even2 + 2 * odd2, even2 - 2 * odd2, x[5] - x[3] - 4 * odd2,
        };
        UNROLL_FULL for (int p = 0; p < POINT_COUNT; p++)
            *(int16_block *)(points + p * size + i) = results[p];
    }
}

/* Compute the sums of `line_count` lines from those of the points, which are `stride` blocks apart.
 * The weights have a factor of 24, which is removed modulo 2^32: this is exact below 2^28. */
STATIC_INLINE void transform_sums(const sum_block *points, int32_t stride, sum_block *lines, const int line_count)
{
    const uint32_t inverse_of_3 = 0xaaaaaaab;
    FOR_EACH_VECTOR(v) {
        uint32v x[POINT_COUNT];
        UNROLL_FULL for (int p = 0; p < POINT_COUNT; p++)
            x[p] = (uint32v)points[p * stride].vectors[v];
        UNROLL_FULL for (int y = 0; y < line_count; y++) {
            uint32v sum = y % 2 ? x[1] - x[2] + ((x[3] - x[4]) << y) : x[1] + x[2] + ((x[3] + x[4]) << y);
            if (y == 0 || y == line_count - 1)
                sum += x[y ? 5 : 0];
            lines[y].vectors[v] = (int32v)(sum * inverse_of_3) >> 3;
        }
    }
}

/* A Winograd position's output offset also holds the number of its lines that are needed. */
enum { LINE_COUNT_BITS = 3, MAX_TILE_LINES = POINT_COUNT - 1 };

STATIC_INLINE void requantize_points(const conv_layer *layer, int32_t block, const conv_chunk *chunk, const int32_t *outputs, const int tile_lines)
{
    _Alignas(64) sum_block sums[CHUNK_POSITIONS * MAX_TILE_LINES];
    int32_t offsets[CHUNK_POSITIONS * MAX_TILE_LINES], count = 0;
    const int32_t line_bytes = layer->columns.output_length * layer->filter_count;
    NO_UNROLL
    for (int32_t i = 0; i < chunk->position_count; i++) {
        transform_sums(chunk->sums + i, CHUNK_POSITIONS, sums + count, tile_lines);
        UNROLL_FULL for (int y = 0; y < tile_lines; y++)
            offsets[count + y] = (outputs[i] >> LINE_COUNT_BITS) + y * line_bytes;
        count += outputs[i] & ((1 << LINE_COUNT_BITS) - 1);
    }
    requantize_sums(layer, block, sums, offsets, count);
}

STATIC_INLINE void compute_winograd_chunk(const conv_layer *layer, int32_t block, const conv_chunk *chunk, const int32_t *outputs)
{
    conv_chunk point = *chunk;
    NO_UNROLL
    for (int p = 0; p < POINT_COUNT; p++, point.index++, point.sums += CHUNK_POSITIONS)
        multiply_chunk(layer, &point, 1);
    UNROLL_FULL for (int tile_lines = 2; tile_lines <= MAX_TILE_LINES; tile_lines++)
        if (layer->tile_lines == tile_lines)
            requantize_points(layer, block, chunk, outputs, tile_lines);
}
