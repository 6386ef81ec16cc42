/* Interpolates number columns with the FPU. The levels are those of table/numbers.c, which emulates
 * the same float32 operations. */

typedef float floats __attribute__((ext_vector_type(4)));
typedef int32_t integers __attribute__((ext_vector_type(4)));
typedef int8_t bytes __attribute__((ext_vector_type(4)));
typedef uint64_t words __attribute__((ext_vector_type(2)));

enum { COLUMNS = {{ PREFIX }}_NUMBERS, LANES = 4, GROUPS = {{ curves.knots | length }}, KNOTS = {{ curves.knots[0] | length }} };

/* Each lane is a column, whose knots are padded with its last one. */
static const floats knots[GROUPS][KNOTS] = {{ curves.knots | initializer }};

/* A segment starts at each knot, and a last one is for NaN. `value` is a level minus 128. */
static const struct __attribute__((aligned(16))) curve_segment {
    float start, slope;
    int32_t value;
} curve_segments[GROUPS * LANES][KNOTS + 1] = {{ curves.segments | initializer }};

/* Clamps four numbers to their knots, and returns the indices of their segments. */
static integers find_segments(floats *numbers, const floats *group_knots)
{
    const integers is_missing = *numbers != *numbers;
    *numbers = *numbers > group_knots[0] ? *numbers : group_knots[0]; /* which also replaces NaN */
    *numbers = *numbers < group_knots[KNOTS - 1] ? *numbers : group_knots[KNOTS - 1];
    integers indices = {0};
#pragma clang loop unroll(full)
    for (size_t i = 1; i < KNOTS; i++) indices -= *numbers >= group_knots[i];
    return (indices & ~is_missing) | (is_missing & KNOTS);
}

/* The previous row. Most columns of consecutive flows are equal, so their levels are reused. */
static struct {
    words numbers[GROUPS];
    bytes levels[GROUPS];
    int is_valid;
} previous;

/* Stores `numbers` in `previous`. Lists the groups that changed, and returns their count. */
static size_t find_changed_groups(const float *numbers, size_t *groups)
{
    size_t count = 0;
#pragma clang loop unroll_count(16)
    for (size_t group = 0; group < GROUPS; group++) {
        words bits = {0};
        __builtin_memcpy(&bits, numbers + group * LANES, (group < COLUMNS / LANES ? LANES : COLUMNS % LANES) * sizeof(float));
        const words difference = bits ^ previous.numbers[group];
        previous.numbers[group] = bits;
        groups[count] = group;
        count += (difference[0] | difference[1] | !previous.is_valid) != 0;
    }
    previous.is_valid = 1;
    return count;
}

/* Two loops with short dependency chains run faster than one. */
static void interpolate_numbers(const float *numbers, int8_t *input)
{
    size_t groups[GROUPS];
    floats x[GROUPS];
    integers indices[GROUPS];
    const size_t group_count = find_changed_groups(numbers, groups);
    for (size_t i = 0; i < group_count; i++) {
        x[i] = (floats)previous.numbers[groups[i]];
        indices[i] = find_segments(&x[i], knots[groups[i]]);
    }
    for (size_t i = 0; i < group_count; i++) {
        floats starts, slopes;
        integers values;
#pragma clang loop unroll(full)
        for (size_t lane = 0; lane < LANES; lane++) {
            const struct curve_segment *const segment = &curve_segments[groups[i] * LANES + lane][indices[i][lane]];
            starts[lane] = segment->start, slopes[lane] = segment->slope, values[lane] = segment->value;
        }
        values += __builtin_convertvector((x[i] - starts) * slopes, integers);
        previous.levels[groups[i]] = __builtin_convertvector(values, bytes);
    }
    const int8_t *const column_levels = (const int8_t *)previous.levels;
    for (size_t i = 0; i < COLUMNS; i++) input[{{ "i" if layout.numbers | length == input_size else "number_columns[i].input_index" }}] = column_levels[i];
}
