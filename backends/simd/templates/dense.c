/* ---- A dense layer on one event, which is limited by reading each weight from the L2 cache ---- */

enum { DENSE_BLOCKS = 4 };

/* Compute `block_count` blocks from `first_block`. They share each load of the inputs. */
STATIC_INLINE void compute_dense_blocks(const conv_layer *layer, const operand *window, int32_t first_block, const int block_count)
{
    const ptrdiff_t vector_bytes = count_vector_bytes(CONV_DENSE), step_bytes = BLOCK_VECTORS * vector_bytes;
    const int32_t *const first_steps = layer->first_steps + first_block;
    const int8_t *weights[DENSE_BLOCKS];
    uint32v sums[DENSE_BLOCKS][BLOCK_VECTORS];
    UNROLL_FULL for (int b = 0; b < block_count; b++) {
        weights[b] = layer->weights + first_steps[b] * step_bytes;
        FOR_EACH_VECTOR(v)
            sums[b][v] = (uint32v)load_vector(layer->biases + (first_block + b) * BLOCK_SIZE, v);
    }
    NO_UNROLL
    for (ptrdiff_t i = 0; i < layer->common_step_count; i++) {
        const step_inputs x = load_step_inputs(window + layer->steps[i]);
        UNROLL_FULL for (int b = 0; b < block_count; b++)
            FOR_EACH_VECTOR(v)
                sums[b][v] = accumulate_step(sums[b][v], x, load_weights(weights[b] + i * step_bytes + v * vector_bytes, CONV_DENSE));
    }
    UNROLL_FULL for (int b = 0; b < block_count; b++) {
        NO_UNROLL
        for (ptrdiff_t i = first_steps[b] + layer->common_step_count; IS_SATURATING && i < first_steps[b + 1]; i++) {
            const step_inputs x = load_step_inputs(window + layer->steps[i]);
            FOR_EACH_VECTOR(v)
                sums[b][v] = accumulate_step(sums[b][v], x, load_weights(layer->weights + i * step_bytes + v * vector_bytes, CONV_DENSE));
        }
        const rescale_block *const factors = layer->rescales + first_block + b;
        sum_block x;
        FOR_EACH_VECTOR(v)
            x.vectors[v] = layer->is_rectified ? rescale_rectified((int32v)sums[b][v], factors, v) : rescale((int32v)sums[b][v], factors, v);
        *(int8_block *)(layer->output + get_first_filter(first_block + b, layer->filter_count)) = saturate(x, layer->range);
    }
}

STATIC_NOINLINE void compute_dense_event(const conv_layer *restrict layer, const operand *window)
{
    const int32_t total_blocks = divide_up(layer->filter_count, BLOCK_SIZE);
    int32_t block = 0;
    for (; block + DENSE_BLOCKS <= total_blocks; block += DENSE_BLOCKS)
        compute_dense_blocks(layer, window, block, DENSE_BLOCKS);
    if (block + 2 <= total_blocks)
        compute_dense_blocks(layer, window, block, 2);
    if (total_blocks % 2)
        compute_dense_blocks(layer, window, total_blocks - 1, 1);
}
