/* Formats columns as lines of text, in a layout that the caller describes.
 *
 * A block of lines grows one column at a time, so that each loop handles one kind of value. A value
 * that the whole block shares, as most of a scan's do, is formatted once. */

#include "event.h"
#include "numbers.h"

enum { BLOCK_ROWS = {{ lines.BLOCK_ROWS }}, COPY_BYTES = {{ lines.COPY_BYTES }}, COMMUNITY_ID_BYTES = {{ lines.COMMUNITY_ID_BYTES }} };
enum { {% for kind in lines.ColumnKind %}{{ kind.name }}{{ ", " if not loop.last }}{% endfor %} };

/* A literal, followed by the row's value in a column. */
typedef struct {
    size_t literal_size, kind;
    const uint8_t *mask; /* the rows that have this segment, or NULL for all */
    const uint8_t *values;
    ptrdiff_t stride;
    size_t item_size; /* a number of 1 or 2 bytes is unsigned, and one of 4 or 8 is signed */
    size_t parameter; /* the side of an address, or the number of texts */
    const char *texts;
    const uint64_t *text_offsets;
} segment;

/* Each octet's digits and a dot, in ASCII. */
static const uint32_t octet_texts[256] = {{ octet_texts | initializer }};

/* Reads and writes up to COPY_BYTES past the end. */
static inline char *write_text(char *out, const char *text, size_t size)
{
    __builtin_memcpy(out, text, COPY_BYTES);
    for (size_t offset = COPY_BYTES; offset < size; offset += COPY_BYTES) {
        __builtin_memcpy(out + offset, text + offset, COPY_BYTES);
        __asm__(""); /* or the loop would become a call to memcpy */
    }
    return out + size;
}

static inline char *write_ipv4(char *out, const uint8_t *address)
{
#pragma clang loop unroll(full)
    for (size_t index = 0; index < 4; index++) {
        const unsigned octet = address[index];
        __builtin_memcpy(out, &octet_texts[octet], 4);
        out += 2 + (octet >= 10) + (octet >= 100);
    }
    return out - 1;
}

/* Follows RFC 5952: the first longest run of two or more zero groups becomes `::`. */
static char *write_ipv6(char *out, const uint8_t *address)
{
    size_t gap_start = 8, gap_size = 1, run_size = 0;
    for (size_t index = 0; index < 8; index++) {
        run_size = read_be16(address + 2 * index) ? 0 : run_size + 1;
        if (run_size > gap_size) gap_size = run_size, gap_start = index + 1 - run_size;
    }
    for (size_t index = 0; index < 8; index++) {
        if (index == gap_start) {
            *out++ = ':';
            index += gap_size - 1;
            if (index == 7) *out++ = ':';
            continue;
        }
        if (index) *out++ = ':';
        const uint32_t group = read_be16(address + 2 * index);
        for (int shift = (31 - __builtin_clz(group | 1)) & ~3; shift >= 0; shift -= 4) {
            *out++ = "0123456789abcdef"[group >> shift & 15];
        }
    }
    return out;
}

static inline char *write_address(char *out, const uint8_t *event, size_t side)
{
    const uint8_t *address = get_address(event, side);
    return event[VERSION_OFFSET] == 4 ? write_ipv4(out, address) : write_ipv6(out, address);
}

/* Writes the address, and the port unless it is 0. */
static inline char *write_endpoint(char *out, const uint8_t *event, size_t side)
{
    const uint16_t port = get_port(event, side);
    const int has_brackets = port && event[VERSION_OFFSET] != 4;
    if (has_brackets) *out++ = '[';
    out = write_address(out, event, side);
    if (has_brackets) *out++ = ']';
    if (!port) return out;
    *out = ':';
    return write_small_integer(out + 1, port);
}

static inline char *write_padded(char *out, uint32_t value, unsigned digit_count, char suffix)
{
    out = write_digits(out, split_digits(value), digit_count);
    *out = suffix;
    return out + 1;
}

/* Writes a quoted ISO 8601 time. The date follows Howard Hinnant's `civil_from_days`. */
static char *write_timestamp(char *out, int64_t time_ns)
{
    const int64_t epoch_us = 719468 * INT64_C(86400000000); /* 1970, from 1 March of year 0 */
    const uint64_t time_us = (uint64_t)(time_ns / 1000 - (time_ns % 1000 < 0) + epoch_us);
    const uint32_t days = (uint32_t)(time_us / 86400000000), second = time_us / 1000000 % 86400;
    const uint32_t era_day = days % 146097;
    const uint32_t era_year = (era_day - era_day / 1460 + era_day / 36524 - era_day / 146096) / 365;
    const uint32_t year_day = era_day - (365 * era_year + era_year / 4 - era_year / 100);
    const uint32_t march_month = (5 * year_day + 2) / 153;
    *out++ = '"';
    out = write_padded(out, days / 146097 * 400 + era_year + (march_month >= 10), 4, '-');
    out = write_padded(out, (march_month + 2) % 12 + 1, 2, '-');
    out = write_padded(out, year_day - (153 * march_month + 2) / 5 + 1, 2, 'T');
    write_padded(out, second / 3600 * 1000000 + second / 60 % 60 * 1000 + second % 60, 8, '.');
    out[2] = out[5] = ':';
    out = write_padded(out + 9, time_us % 1000000, 6, '+');
    return (char *)__builtin_memcpy(out, "0000\"", 5) + 5;
}

/* The unfinished lines of a block. */
typedef struct {
    size_t first_row, row_count;
    char *ends[BLOCK_ROWS];
    char *shared_text, *shared_end; /* that every line is yet to be given */
    int64_t values[BLOCK_ROWS];     /* of the current segment: numbers, or the bits of floats */
    struct {
        int64_t bits;
        const char *text; /* or NULL */
        size_t size;
    } floats[BLOCK_ROWS]; /* each line's latest, since a single packet's start is also its end */
} block;

static inline const uint8_t *get_item(const block *lines, const segment *part, size_t index)
{
    return part->values + (ptrdiff_t)(lines->first_row + index) * part->stride;
}

#define LOAD_NUMBERS(type)                                                      \
    for (size_t index = 0; index < count; index++, item += stride) {            \
        type value;                                                             \
        __builtin_memcpy(&value, item, sizeof value);                           \
        difference |= (values[index] = value) ^ values[0];                      \
    }

/* Returns whether all the numbers are equal. */
static int load_numbers(int64_t *restrict values, const uint8_t *item, ptrdiff_t stride, size_t item_size, size_t count)
{
    int64_t difference = 0;
    switch (item_size) {
    case 1: LOAD_NUMBERS(uint8_t) break;
    case 2: LOAD_NUMBERS(uint16_t) break;
    case 4: LOAD_NUMBERS(int32_t) break;
    default: LOAD_NUMBERS(int64_t)
    }
    return !difference;
}

static int have_same_endpoint(const block *lines, const segment *part)
{
    const uint8_t *first = get_item(lines, part, 0);
    const size_t side = part->parameter;
    for (size_t index = 1; index < lines->row_count; index++) {
        const uint8_t *event = get_item(lines, part, index);
        if (event[VERSION_OFFSET] != first[VERSION_OFFSET] || __builtin_memcmp(get_address(event, side), get_address(first, side), 16)) return 0;
        if (part->kind == ENDPOINT && get_port(event, side) != get_port(first, side)) return 0;
    }
    return 1;
}

/* Loads the segment's numbers, if it has any. Returns whether every line has the same value. */
static int load_values(block *lines, const segment *part)
{
    switch (part->kind) {
    case NONE: return 1;
    case COMMUNITY_ID: return 0;
    case ADDRESS:
    case ENDPOINT: return have_same_endpoint(lines, part);
    default: return load_numbers(lines->values, get_item(lines, part, 0), part->stride, part->item_size, lines->row_count);
    }
}

static inline char *write_line_float(char *out, block *lines, size_t index)
{
    const int64_t bits = lines->values[index];
    if (lines->floats[index].text && lines->floats[index].bits == bits) {
        __builtin_memmove(out, lines->floats[index].text, COPY_BYTES);
        return out + lines->floats[index].size;
    }
    double value;
    __builtin_memcpy(&value, &bits, sizeof value);
    char *end = write_float(out, value);
    lines->floats[index].bits = bits;
    lines->floats[index].text = out;
    lines->floats[index].size = (size_t)(end - out);
    return end;
}

/* Appends the segment's first `count` values at `ends`. Returns 0 if a text's index is out of range. */
static int append_values(block *lines, const segment *restrict part, char **restrict ends, size_t count)
{
    const int64_t *values = lines->values;
    switch (part->kind) {
    case INTEGER:
        for (size_t i = 0; i < count; i++) ends[i] = write_integer(ends[i], values[i]);
        break;
    case FLOAT:
        for (size_t i = 0; i < count; i++) ends[i] = write_line_float(ends[i], lines, i);
        break;
    case TEXT:
        for (size_t i = 0; i < count; i++) {
            if ((uint64_t)values[i] >= part->parameter) return 0;
            const uint64_t *offsets = part->text_offsets + values[i];
            ends[i] = write_text(ends[i], part->texts + offsets[0], offsets[1] - offsets[0]);
        }
        break;
    case ADDRESS:
        for (size_t i = 0; i < count; i++) ends[i] = write_address(ends[i], get_item(lines, part, i), part->parameter);
        break;
    case ENDPOINT:
        for (size_t i = 0; i < count; i++) ends[i] = write_endpoint(ends[i], get_item(lines, part, i), part->parameter);
        break;
    case TIMESTAMP:
        for (size_t i = 0; i < count; i++) ends[i] = write_timestamp(ends[i], values[i]);
        break;
    case COMMUNITY_ID: /* a quoted ID, or `null` */
        for (size_t i = 0; i < count; i++) {
            const char *text = (const char *)get_item(lines, part, i);
            ends[i] = write_text(ends[i], text, text[0] == '"' ? COMMUNITY_ID_BYTES : 4);
        }
        break;
    }
    return 1;
}

static void append_shared_text(block *restrict lines)
{
    const char *text = lines->shared_text;
    const size_t size = (size_t)(lines->shared_end - text);
    for (size_t i = 0; i < lines->row_count; i++) lines->ends[i] = write_text(lines->ends[i], text, size);
    lines->shared_end = lines->shared_text;
}

static int append_segment(block *lines, const segment *part, const char *literal)
{
    lines->shared_end = write_text(lines->shared_end, literal, part->literal_size);
    if (load_values(lines, part)) {
        const int is_valid = append_values(lines, part, &lines->shared_end, 1);
        lines->floats[0].text = NULL; /* the shared text is temporary */
        return is_valid;
    }
    append_shared_text(lines);
    return append_values(lines, part, lines->ends, lines->row_count);
}

/* Appends the segment to every line, and then removes it from those outside its mask. */
static int append_masked_segment(block *lines, const segment *part, const char *literal)
{
    char *previous_ends[BLOCK_ROWS];
    append_shared_text(lines);
    __builtin_memcpy(previous_ends, lines->ends, sizeof previous_ends);
    if (!append_segment(lines, part, literal)) return 0;
    append_shared_text(lines);
    for (size_t i = 0; i < lines->row_count; i++) {
        if (!part->mask[lines->first_row + i]) lines->ends[i] = previous_ends[i], lines->floats[i].text = NULL;
    }
    return 1;
}

/* Writes `row_count` lines to `buffer`, and each one's end offset to `ends`. Returns 0 if a text's
 * index is out of range. `scratch` holds BLOCK_ROWS + 1 lines of `line_bytes`. Each of those lines,
 * `literals` and the texts have COPY_BYTES of padding. */
int tcc_format_lines(const segment *segments, size_t segment_count, const char *literals, size_t row_count, char *scratch, size_t line_bytes, char *buffer, int64_t *ends)
{
    block lines = {.shared_text = scratch + BLOCK_ROWS * line_bytes};
    size_t size = 0;
    for (; lines.first_row < row_count; lines.first_row += BLOCK_ROWS) {
        lines.row_count = row_count - lines.first_row < BLOCK_ROWS ? row_count - lines.first_row : BLOCK_ROWS;
        lines.shared_end = lines.shared_text;
        for (size_t i = 0; i < lines.row_count; i++) lines.ends[i] = scratch + i * line_bytes, lines.floats[i].text = NULL;
        const char *literal = literals;
        for (const segment *part = segments; part < segments + segment_count; literal += part++->literal_size) {
            if (!(part->mask ? append_masked_segment : append_segment)(&lines, part, literal)) return 0;
        }
        append_shared_text(&lines);
        for (size_t i = 0; i < lines.row_count; i++) {
            const char *line = scratch + i * line_bytes;
            /* An unversioned memcpy would bind to glibc's oldest, which has no AVX. */
            __builtin_memmove(buffer + size, line, (size_t)(lines.ends[i] - line));
            *ends++ = (int64_t)(size += (size_t)(lines.ends[i] - line));
        }
    }
    return 1;
}
