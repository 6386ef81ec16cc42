/* ---- Convolution, depthwise and dense layers ----
 *
 * The inputs are padded and converted to operands, and the positions of all the events form one
 * list. Each block of filters then passes over that list in chunks, so its weights stay in cache. */

STATIC_INLINE int is_winograd(const conv_layer *layer) { return sizeof(operand) > 1 && layer->method == CONV_WINOGRAD; }

STATIC_NOINLINE void compute_positions(const conv_layer *layer, const operand *const *windows, const int32_t *outputs, int32_t position_count)
{
    _Alignas(64) sum_block sums[POINT_COUNT * CHUNK_POSITIONS];
    const int32_t total_blocks = divide_up(layer->filter_count, BLOCK_SIZE);
    for (int32_t block = 0, block_count; block < total_blocks; block += block_count) {
        block_count = layer->method == CONV_DEPTHWISE ? 1 : min_s32(total_blocks - block, TILE_BLOCKS);
        for (int32_t first = 0; first < position_count; first += CHUNK_POSITIONS) {
            const conv_chunk chunk = {
                .windows = windows + first,
                .position_count = min_s32(position_count - first, CHUNK_POSITIONS),
                .first_channel = get_first_filter(block, layer->filter_count),
                .index = block * (is_winograd(layer) ? POINT_COUNT : 1),
                .sums = sums,
            };
            if (is_winograd(layer)) {
                compute_winograd_chunk(layer, block, &chunk, outputs + first);
                continue;
            }
            multiply_chunk(layer, &chunk, block_count);
            for (int32_t i = 0; i < block_count; i++)
                requantize_sums(layer, block + i, sums + i * CHUNK_POSITIONS, outputs + first, chunk.position_count);
        }
    }
}

typedef VECTOR(operand, 2 * BLOCK_SIZE) operand_double_block;

/* These two functions return the end of the `count` operands that they write, and may overrun it. */
STATIC_INLINE operand *fill_operands(operand *operands, int32_t value, int32_t count)
{
    NO_UNROLL
    for (int32_t i = 0; i < count; i += 2 * BLOCK_SIZE)
        *(operand_double_block *)(operands + i) = (operand_double_block){0} + (operand)(value + OPERAND_OFFSET);
    return operands + count;
}

STATIC_INLINE operand *convert_operands(operand *operands, const int8_t *input, int32_t count, int32_t repeat_count)
{
    if (repeat_count > 1) { /* a depthwise layer's depth multiplier */
        NO_UNROLL
        for (int32_t i = 0; i < count; i += repeat_count)
            fill_operands(operands + i, *input++, repeat_count);
        return operands + count;
    }
    NO_UNROLL
    for (int32_t i = 0; i < count; i += 2 * BLOCK_SIZE) {
        const int8_double_block bytes = *(const int8_double_block *)(input + i);
        *(operand_double_block *)(operands + i) = __builtin_convertvector(bytes, operand_double_block) + (operand)OPERAND_OFFSET;
    }
    return operands + count;
}

/* Write the first `line_count` lines of an event's padded input, and return their end. */
STATIC_INLINE operand *pad_input(const conv_layer *layer, const int8_t *input, operand *operands, int32_t line_count, int32_t repeat_count)
{
    const int32_t line_size = layer->line_size, zero_point = layer->input_zero_point;
    const int32_t input_size = layer->columns.input_length * layer->pixel_size;
    const int32_t left_size = layer->columns.pad * layer->pixel_size;
    const int32_t top_count = min_s32(layer->lines.pad, line_count);
    const int32_t input_count = min_s32(layer->lines.input_length, line_count - top_count);
    operands = fill_operands(operands, zero_point, top_count * line_size);
    if (input_size == line_size) {
        operands = convert_operands(operands, input, input_count * line_size, repeat_count);
    } else {
        for (int32_t y = 0; y < input_count; y++, input += layer->columns.input_length * layer->input_channels) {
            operands = fill_operands(operands, zero_point, left_size);
            operands = convert_operands(operands, input, input_size, repeat_count);
            operands = fill_operands(operands, zero_point, line_size - left_size - input_size);
        }
    }
    return fill_operands(operands, zero_point, (line_count - top_count - input_count) * line_size);
}

/* Return the number of an event's output lines that depend on more than its zero padding. */
STATIC_INLINE int32_t count_computed_lines(const conv_layer *layer, int32_t event)
{
    const constant_rows *const rows = &layer->constants;
    if (!rows->values)
        return layer->lines.output_length;
    const int32_t size = get_unpadded_size(rows->model_input + event * rows->model_input_size, rows->end);
    const int32_t end = max_s32(size, rows->min_unpadded_size) + rows->lookbehind;
    return min_s32(divide_up(max_s32(end, 1), rows->stride), layer->lines.output_length);
}

STATIC_INLINE void copy_constant_rows(const conv_layer *layer, int32_t event, int32_t first_line)
{
    const int32_t height = layer->lines.output_length, line_bytes = layer->columns.output_length * layer->filter_count;
    for (int32_t y = first_line; y < height; y++) {
        const int32_t row = max_s32(y - height + layer->constants.row_count, 0);
        copy_bytes(layer->output + (event * height + y) * line_bytes, layer->constants.values + row * line_bytes, line_bytes);
    }
}

typedef struct {
    const operand **windows;
    int32_t *outputs, count;
} position_list;

/* Append the positions of an event's first `line_count` lines, whose tiles are `tile_size` apart. */
STATIC_INLINE void list_positions(const conv_layer *layer, position_list *list, int32_t event, int32_t line_count,
                                  const operand *window, ptrdiff_t tile_size)
{
    const int32_t column_count = layer->columns.output_length, line_bytes = column_count * layer->filter_count;
    const int32_t tile_count = divide_up(line_count, layer->tile_lines), bits = is_winograd(layer) ? LINE_COUNT_BITS : 0;
    /* A sequence is one run of positions, and an image has a run for each tile. */
    const int is_sequence = column_count == 1;
    const int32_t run_count = is_sequence ? 1 : tile_count, run_size = is_sequence ? tile_count : column_count;
    const ptrdiff_t window_stride = is_sequence ? tile_size : layer->columns.stride * layer->pixel_size;
    const int32_t tile_stride = layer->tile_lines * line_bytes << bits, stride = is_sequence ? tile_stride : layer->filter_count << bits;
    int32_t output = (event * layer->lines.output_length * line_bytes << bits) + (bits ? layer->tile_lines : 0);
    for (int32_t run = 0; run < run_count; run++, window += tile_size, output += tile_stride, list->count += run_size) {
        NO_UNROLL
        for (int32_t i = 0; i < run_size; i++) {
            list->windows[list->count + i] = window + i * window_stride;
            list->outputs[list->count + i] = output + i * stride;
        }
    }
    NO_UNROLL
    for (int32_t x = 1; bits && x <= column_count; x++) /* the last tile may have fewer lines */
        list->outputs[list->count - x] -= tile_count * layer->tile_lines - line_count;
}

STATIC_NOINLINE void compute_events(const conv_layer *restrict layer, int32_t event_count)
{
    const window_axis lines = layer->lines, columns = layer->columns;
    const int32_t tile_lines = layer->tile_lines, max_tiles = divide_up(lines.output_length, tile_lines);
    const int32_t stride_size = lines.stride * layer->line_size, repeat_count = layer->pixel_size / layer->input_channels;
    const int32_t tile_size = is_winograd(layer) ? POINT_COUNT * stride_size : stride_size;
    const int32_t list_size = (event_count * max_tiles * columns.output_length / SLACK_BYTES + 2) * SLACK_BYTES;
    position_list list = {layer->scratch, (int32_t *)((const operand **)layer->scratch + list_size), 0};
    operand *const operands = (operand *)(list.outputs + list_size), *end = operands;
    int32_t line_counts[MAX_EVENTS];
    for (int32_t event = 0; event < event_count; event++) {
        const int8_t *const input = layer->input + event * lines.input_length * columns.input_length * layer->input_channels;
        const int32_t line_count = line_counts[event] = count_computed_lines(layer, event);
        list_positions(layer, &list, event, line_count, end, tile_size);
        if (is_winograd(layer)) {
            const int32_t tile_count = divide_up(line_count, tile_lines);
            operand *const padded = operands + event_count * max_tiles * tile_size;
            pad_input(layer, input, padded, ((tile_count - 1) * tile_lines + POINT_COUNT) * lines.stride, 1);
            for (int32_t tile = 0; tile < tile_count; tile++, end += tile_size)
                transform_inputs((const int16_t *)padded + tile * tile_lines * stride_size, (int16_t *)end, stride_size);
        } else {
            end = pad_input(layer, input, end, (line_count - 1) * lines.stride + lines.size, repeat_count);
        }
    }
    for (int i = 0; i < MAX_TILE_POSITIONS; i++)
        list.windows[list.count + i] = operands;
    compute_positions(layer, list.windows, list.outputs, list.count);
    for (int32_t event = 0; event < event_count && layer->constants.values; event++)
        copy_constant_rows(layer, event, line_counts[event]);
}

KERNEL(run_conv)(const conv_layer *restrict layer, int32_t event_count)
{
    if (event_count == 1 && layer->method == CONV_DENSE) {
        pad_input(layer, layer->input, layer->scratch, layer->lines.size, 1);
        compute_dense_event(layer, layer->scratch);
    } else {
        compute_events(layer, event_count);
    }
}
