/* ---- A convolution's sums for a chunk of positions, and their requantization ---- */

enum { CHUNK_POSITIONS = 48, MAX_TILE_POSITIONS = 12 };

typedef struct {
    const operand *const *windows;
    ptrdiff_t position_count;
    ptrdiff_t first_channel; /* of a depthwise block */
    ptrdiff_t index;         /* of the first block and point */
    sum_block *sums;         /* (blocks, CHUNK_POSITIONS) */
} conv_chunk;

typedef VECTOR(int8_t, LANE_COUNT * STEP_SIZE) int8_weights;

STATIC_INLINE ptrdiff_t count_vector_bytes(conv_method method)
{
    return method == CONV_DEPTHWISE ? sizeof(int32v) : method == CONV_DENSE ? sizeof(int8_weights) : sizeof(weight_vector);
}

STATIC_INLINE weight_vector load_weights(const int8_t *weights, conv_method method)
{
    return method == CONV_DENSE ? __builtin_convertvector(*(const int8_weights *)weights, weight_vector) : *(const weight_vector *)weights;
}

/* The constants of the first block of a tile. Any other blocks have the same steps. */
typedef struct {
    const int32_t *steps, *biases;
    const int8_t *weights;
    ptrdiff_t step_count;
} block_constants;

/* Compute `position_count` positions from `first`, for `block_count` blocks. */
STATIC_INLINE void multiply_tile(block_constants block, conv_chunk chunk, ptrdiff_t first,
                                 const int position_count, const int block_count, const conv_method method)
{
    const int vector_count = block_count * BLOCK_VECTORS;
    const ptrdiff_t vector_bytes = count_vector_bytes(method);
    const ptrdiff_t step_bytes = BLOCK_VECTORS * vector_bytes, block_bytes = block.step_count * step_bytes;
    const operand *windows[MAX_TILE_POSITIONS];
    uint32v sums[MAX_TILE_POSITIONS][TILE_BLOCKS * BLOCK_VECTORS];
    UNROLL_FULL for (int p = 0; p < position_count; p++) {
        windows[p] = chunk.windows[first + p] + (method == CONV_DEPTHWISE ? chunk.first_channel : 0);
        UNROLL_FULL for (int v = 0; v < vector_count; v++)
            sums[p][v] = (uint32v)load_vector(block.biases, v);
    }
    const int8_t *weights = block.weights;
    const int32_t *step = block.steps, *const end = step + block.step_count;
    NO_UNROLL
    do {
        const ptrdiff_t offset = *step;
        const int8_t *addresses[TILE_BLOCKS * BLOCK_VECTORS];
        UNROLL_FULL for (int v = 0; v < vector_count; v++)
            addresses[v] = weights + v / BLOCK_VECTORS * block_bytes + v % BLOCK_VECTORS * vector_bytes;
        if (method == CONV_DEPTHWISE) {
            int32v w[BLOCK_VECTORS];
            FOR_EACH_VECTOR(v)
                w[v] = *(const int32v *)addresses[v];
            UNROLL_FULL for (int p = 0; p < position_count; p++)
                FOR_EACH_VECTOR(v)
                    sums[p][v] = accumulate_lanes(sums[p][v], ((const operand_vector *)(windows[p] + offset))[v], w[v]);
        } else {
            weight_vector w[TILE_BLOCKS * BLOCK_VECTORS];
            UNROLL_FULL for (int v = 0; v < vector_count; v++)
                w[v] = load_weights(addresses[v], method);
            UNROLL_FULL for (int p = 0; p < position_count; p++) {
                const step_inputs x = load_step_inputs(windows[p] + offset);
                UNROLL_FULL for (int v = 0; v < vector_count; v++)
                    sums[p][v] = accumulate_step(sums[p][v], x, w[v]);
            }
        }
        weights += step_bytes;
    } while (++step != end);
    sum_block *const results = chunk.sums + first;
    UNROLL_FULL for (int p = 0; p < position_count; p++)
        UNROLL_FULL for (int v = 0; v < vector_count; v++)
            results[v / BLOCK_VECTORS * CHUNK_POSITIONS + p].vectors[v % BLOCK_VECTORS] = (int32v)sums[p][v];
}

/* The last full tile may extend past the chunk's positions, into further valid windows. */
STATIC_INLINE void multiply_tiles(const conv_layer *layer, conv_chunk chunk, const int block_count, const conv_method method)
{
    const ptrdiff_t first_step = layer->first_steps[chunk.index];
    const block_constants block = {
        .steps = layer->steps + first_step,
        .biases = layer->biases + chunk.index * BLOCK_SIZE,
        .weights = layer->weights + first_step * BLOCK_VECTORS * count_vector_bytes(method),
        .step_count = layer->first_steps[chunk.index + 1] - first_step,
    };
    ptrdiff_t first = 0;
    NO_UNROLL
    for (; first < chunk.position_count - MAX_TAIL_POSITIONS; first += TILE_POSITIONS(block_count))
        multiply_tile(block, chunk, first, TILE_POSITIONS(block_count), block_count, method);
    NO_UNROLL
    for (; first < chunk.position_count - 1; first += 2)
        multiply_tile(block, chunk, first, 2, block_count, method);
    if (first < chunk.position_count)
        multiply_tile(block, chunk, first, 1, block_count, method);
}

STATIC_NOINLINE void multiply_chunk(const conv_layer *restrict layer, const conv_chunk *restrict chunk, int32_t block_count)
{
    if (layer->method == CONV_DEPTHWISE)
        multiply_tiles(layer, *chunk, 1, CONV_DEPTHWISE);
    else if (sizeof(operand) > 1 && layer->method == CONV_DENSE)
        multiply_tiles(layer, *chunk, 1, CONV_DENSE);
    else if (TILE_BLOCKS == 1 || block_count == 1)
        multiply_tiles(layer, *chunk, 1, CONV_DIRECT);
    else if (block_count == 2)
        multiply_tiles(layer, *chunk, 2, CONV_DIRECT);
    else if (block_count == 3)
        multiply_tiles(layer, *chunk, 3, CONV_DIRECT);
    else
        multiply_tiles(layer, *chunk, TILE_BLOCKS, CONV_DIRECT);
}

STATIC_INLINE void store_sums(const conv_layer *layer, int32_t block, const sum_block *sums,
                              const int32_t *offsets, int32_t count, const int is_rectified)
{
    const rescale_block factors = layer->rescales[block];
    const output_range range = layer->range;
    int8_t *const output = layer->output + get_first_filter(block, layer->filter_count);
    ptrdiff_t i = 0;
{% if isa.lane_count > 4 %}
    enum { REGISTER_BLOCKS = sizeof(int8_register) / BLOCK_SIZE }; /* these are narrowed together */
    NO_UNROLL
    for (; i + REGISTER_BLOCKS <= count; i += REGISTER_BLOCKS) {
        int32v x[4];
        UNROLL_FULL for (int v = 0; v < 4; v++)
            x[v] = (is_rectified ? rescale_rectified : rescale)(sums[i + v / BLOCK_VECTORS].vectors[v % BLOCK_VECTORS], &factors, v % BLOCK_VECTORS);
        const int8_register packed = pack_vectors(x, (int16_t)range.zero_point), bytes = CLAMP(packed, (int8_t)range.low, (int8_t)range.high);
        UNROLL_FULL for (int b = 0; b < REGISTER_BLOCKS; b++)
            *(int8_block *)(output + offsets[i + b]) = ((const int8_block *)&bytes)[b];
    }
{% endif %}
    NO_UNROLL
    for (; i < count; i++) {
        sum_block x = sums[i];
        FOR_EACH_VECTOR(v)
            x.vectors[v] = (is_rectified ? rescale_rectified : rescale)(x.vectors[v], &factors, v);
        *(int8_block *)(output + offsets[i]) = saturate(x, range);
    }
}

/* Requantize the sums of `count` pixels, and store them at `offsets` in the output. */
STATIC_NOINLINE void requantize_sums(const conv_layer *layer, int32_t block, const sum_block *sums, const int32_t *offsets, int32_t count)
{
    if (layer->is_rectified)
        store_sums(layer, block, sums, offsets, count, 1);
    else
        store_sums(layer, block, sums, offsets, count, 0);
}
