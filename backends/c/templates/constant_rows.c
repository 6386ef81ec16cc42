/* ---- Skipping zero padding ---- */

/* Copy the precomputed output for lines that depend only on padding. Row 0 of the `row_count`
 * stored rows repeats, and the other rows end the tensor. */
STATIC_NOINLINE void copy_constant_rows(int8_t *out, int32_t line, int32_t band, int32_t height,
                                        int32_t line_bytes, const int8_t *rows, int32_t row_count)
{
    NO_UNROLL
    for (int32_t y = max_s32(line, 0); y < min_s32(line + band, height); y++)
        copy_bytes(out + (y - line) * line_bytes, rows + max_s32(y - height + row_count, 0) * line_bytes, line_bytes);
}
