/* ---- Additions, multiplications, lookups and copies ---- */

/* Return vector `v` of an input at `offset`, minus its zero point. */
STATIC_INLINE int32v load_centered(const binary_layer *layer, int index, int32_t offset, int v)
{
    return load_int8_vector(layer->inputs[index] + offset, v) - layer->input_zero_points[index];
}

/* Rescale a term of a sum to the common scale. The input with the larger scale is only halved. */
STATIC_INLINE int32v rescale_term(int32v x, const rescale_block *factors)
{
    if (factors->multiplier[0] == 1 << 30 && !factors->left_shift[0] && !factors->right_shift[0])
        return x * (1 << {{ ADD_HEADROOM_BITS - 1 }});
    return rescale(x * (1 << {{ ADD_HEADROOM_BITS }}), factors, 0);
}

STATIC_INLINE void combine_inputs(const binary_layer *shared_layer, int32_t event_count, const int is_sum)
{
    const binary_layer layer = *shared_layer; /* copies, which no store to the output can alias */
    const rescale_block factors[] = {layer.rescales[0], layer.rescales[is_sum], layer.rescales[is_sum * (layer.constants ? 1 : 2)]};
    for (int32_t start = 0; start < event_count * layer.pixel_count * layer.channels; start += layer.channels) {
        for (int32_t c = 0; c < layer.channels; c += BLOCK_SIZE) {
            sum_block results;
            FOR_EACH_VECTOR(v) {
                const int32v a = load_centered(&layer, 0, start + c, v);
                const int32v b = layer.constants ? load_vector(layer.constants + c, v) : load_centered(&layer, 1, start + c, v);
                const int32v x = is_sum ? rescale_term(a, &factors[1]) + (layer.constants ? b : rescale_term(b, &factors[2])) : a * b;
                results.vectors[v] = layer.is_rectified ? rescale_rectified(x, &factors[0], 0) : rescale(x, &factors[0], 0);
            }
            *(int8_block *)(layer.output + start + c) = saturate(results, layer.range);
        }
    }
}

KERNEL(run_add)(const binary_layer *layer, int32_t event_count) { combine_inputs(layer, event_count, 1); }
KERNEL(run_multiply)(const binary_layer *layer, int32_t event_count) { combine_inputs(layer, event_count, 0); }

KERNEL(run_lookup)(const lookup_layer *shared_layer, int32_t event_count)
{
    const lookup_layer layer = *shared_layer;
    const int8_t *input = layer.input;
    int8_t *output = layer.output;
    if (!layer.row_ranges) { /* an activation */
        for (int32_t i = 0; i < event_count * layer.code_count; i++)
            output[i] = layer.table[input[i] + 128];
        return;
    }
    for (int32_t event = 0; event < event_count; event++) {
        for (int32_t i = 0; i < layer.code_count; i++, input += layer.code_bytes, output += layer.width) {
            const int32_t code = input[0] + 128 + (layer.code_bytes > 1 ? (input[1] + 128) * 256 : 0);
            const int8_t *const row = layer.table + min_s32(layer.row_ranges[2 * i] + code, layer.row_ranges[2 * i + 1]) * layer.width;
            int32_t c = 0;
            NO_UNROLL
            do
                *(int8_double_block *)(output + c) = *(const int8_double_block *)(row + c);
            while ((c += 2 * BLOCK_SIZE) < layer.width);
        }
    }
}

KERNEL(run_copy)(const copy_layer *shared_layer, int32_t event_count)
{
    const copy_layer layer = *shared_layer;
    const int32_t *const from = layer.input_strides, *const to = layer.output_strides;
    for (int32_t y = 0; y < layer.line_count; y++)
        for (int32_t x = 0; x < layer.column_count; x++)
            for (int32_t event = 0; event < event_count; event++)
                copy_bytes(layer.output + event * to[0] + y * to[1] + x * to[2], layer.input + event * from[0] + y * from[1] + x * from[2], layer.size);
}

KERNEL(run_fill)(const fill_layer *layer, int32_t event_count)
{
    __builtin_memset(layer->output, layer->value, (size_t)(event_count * layer->size));
}
