/* ---- Pools. A pixel's last vector overruns into the next pixel, which is written later. ---- */

STATIC_INLINE void compute_maxima(const pool_layer *layer, const int8_t *input, int8_t *output, int32_t line_count, int32_t column_count)
{
    const ptrdiff_t channels = layer->channels, line_bytes = layer->columns.input_length * channels;
    NO_UNROLL
    for (ptrdiff_t c = 0; c < channels; c += 2 * BLOCK_SIZE) {
        int8_double_block maxima = (int8_double_block){0} + (int8_t)layer->range.low;
        NO_UNROLL
        for (ptrdiff_t x = 0; x < column_count; x++) {
            NO_UNROLL
            for (ptrdiff_t y = 0; y < line_count; y++)
                maxima = __builtin_elementwise_max(maxima, *(const int8_double_block *)(input + y * line_bytes + x * channels + c));
        }
        *(int8_double_block *)(output + c) = __builtin_elementwise_min(maxima, (int8_double_block){0} + (int8_t)layer->range.high);
    }
}

/* Return sums / count, with ties rounded away from zero. */
STATIC_INLINE int32v divide_rounded(int32v sums, int32_t count)
{
    typedef VECTOR(float, LANE_COUNT) floatv;
    const int32v signs = sums >> 31, dividends = sums + ((count / 2 ^ signs) - signs);
    if (count >= 1 << 16) /* a float quotient truncates correctly only for dividends below 2^24 */
        return dividends / count;
    return __builtin_convertvector(__builtin_convertvector(dividends, floatv) / (float)count, int32v);
}

STATIC_INLINE void compute_averages(const pool_layer *layer, const int8_t *input, int8_t *output, int32_t line_count, int32_t column_count)
{
    const ptrdiff_t channels = layer->channels, line_bytes = layer->columns.input_length * channels;
    const int32_t count = line_count * column_count;
    NO_UNROLL
    for (ptrdiff_t c = 0; c < channels; c += BLOCK_SIZE) {
        sum_block sums = {0};
        NO_UNROLL
        for (ptrdiff_t x = 0; x < column_count; x++) {
            NO_UNROLL
            for (ptrdiff_t y = 0; y < line_count; y++)
                FOR_EACH_VECTOR(v)
                    sums.vectors[v] += load_int8_vector(input + y * line_bytes + x * channels + c, v);
        }
        FOR_EACH_VECTOR(v) {
            if (layer->mean_rescale)
                sums.vectors[v] = rescale(sums.vectors[v] - count * layer->input_zero_point, layer->mean_rescale, v);
            else
                sums.vectors[v] = divide_rounded(sums.vectors[v], count);
        }
        *(int8_block *)(output + c) = saturate(sums, layer->range);
    }
}

STATIC_INLINE void pool_windows(const pool_layer *shared_layer, int32_t event_count, const int is_max)
{
    const pool_layer layer = *shared_layer; /* a copy, which no store to the output can alias */
    const window_axis lines = layer.lines, columns = layer.columns;
    int8_t *output = layer.output;
    for (int32_t event = 0; event < event_count; event++) {
        for (int32_t y = 0; y < lines.output_length; y++) {
            const int32_t top = y * lines.stride - lines.pad, first_line = max_s32(top, 0);
            const int32_t line_count = min_s32(top + lines.size, lines.input_length) - first_line;
            for (int32_t x = 0; x < columns.output_length; x++, output += layer.channels) {
                const int32_t left = x * columns.stride - columns.pad, first_column = max_s32(left, 0);
                const int32_t column_count = min_s32(left + columns.size, columns.input_length) - first_column;
                const int32_t pixel = (event * lines.input_length + first_line) * columns.input_length + first_column;
                (is_max ? compute_maxima : compute_averages)(&layer, layer.input + pixel * layer.channels, output, line_count, column_count);
            }
        }
    }
}

KERNEL(run_max_pool)(const pool_layer *layer, int32_t event_count) { pool_windows(layer, event_count, 1); }
KERNEL(run_average_pool)(const pool_layer *layer, int32_t event_count) { pool_windows(layer, event_count, 0); }
