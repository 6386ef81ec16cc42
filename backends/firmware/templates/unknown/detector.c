{% set width = detector.prototypes.shape[1] %}
{% set encoder = detector.encoder %}
/* ---- Unknown inputs: the distance from a feature vector's code to the nearest prototype ---- */

enum { CODE_WIDTH = {{ width }}, FEATURE_COUNT = {{ feature_count }}, OPERAND_COUNT = {{ operand_count }} };

{% if kernel_words is none %}
/* Element i of the code is a lookup in its own table, by the level of the input at a position. */
static const uint16_t code_positions[CODE_WIDTH] = {{ encoder.positions | initializer }};
static const uint32_t code_table_starts[CODE_WIDTH + 1] = {{ encoder.table_starts | initializer }};
static const int8_t code_tables[] = {{ encoder.tables | initializer }};
{% else %}
/* The code is a normalized projection. Each word holds four int8 weights, lowest byte first. */
static const uint32_t projection_kernel[] = {{ kernel_words | initializer }};
static const int32_t projection_offsets[CODE_WIDTH] = {{ encoder.offsets | initializer }};
{% endif %}

/* Each word holds four int8 elements. A bias is the prototype's squared norm plus its penalty. */
static const uint32_t prototypes[] = {{ prototype_words | initializer }};
static const int32_t prototype_biases[] = {{ detector.biases | initializer }};
/* The first prototype of each class, and the end of its range. */
const uint16_t {{ prefix }}_prototype_ranges[][2] = {{ ranges | initializer }};

uint32_t {{ prefix }}_distance;

{% if is_vectorized %}
static int16_t operands[OPERAND_COUNT];

static inline void set_operand(int32_t index, int32_t value) { operands[index] = (int16_t)value; }

/* The compiler vectorizes this loop. */
static inline int32_t unknown_multiply_row(const uint32_t *row, int32_t word_count)
{
    int32_t sum = 0;
    for (int32_t i = 0; i < 4 * word_count; i++) sum += ((const int8_t *)row)[i] * operands[i];
    return sum;
}
{% else %}
/* An int8 vector, widened. Each four elements are stored in the order 0, 2, 1, 3, as SXTB16 reads. */
static union {
    int16_t halfwords[OPERAND_COUNT];
    uint32_t words[OPERAND_COUNT / 2];
} {{ prefix }}_operand_arena;

static inline void set_operand(int32_t index, int32_t value)
{
    {{ prefix }}_operand_arena.halfwords[(index & ~3) | (index & 1) << 1 | (index & 2) >> 1] = (int16_t)value;
}

/* Returns `sum` plus the dot product of operands 4 * `index` to 4 * `index` + 3 with `word`. */
static inline int32_t accumulate_word(int32_t sum, uint32_t word, int32_t index)
{
#if defined(__ARM_FEATURE_DSP) && defined(__thumb2__) && defined(__ARMEL__) && defined(__GNUC__) \
    && !defined({{ PREFIX }}_PORTABLE)
    const uint32_t *const operands = {{ prefix }}_operand_arena.words + 2 * index;
    uint32_t even, odd;
    __asm__("sxtb16 %0, %1" : "=r"(even) : "r"(word));
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(odd) : "r"(word));
    __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(even), "r"(operands[0]));
    __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(odd), "r"(operands[1]));
    return sum;
#else
    const int16_t *const operands = {{ prefix }}_operand_arena.halfwords + 4 * index;
    return sum + (int8_t)word * operands[0] + (int8_t)(word >> 8) * operands[2]
        + (int8_t)(word >> 16) * operands[1] + (int8_t)(word >> 24) * operands[3];
#endif
}

#if defined(__GNUC__)
__attribute__((noinline))
#endif
static int32_t unknown_multiply_row(const uint32_t *row, int32_t word_count)
{
    int32_t sum = 0, index = 0;
#if defined(__clang__)
#pragma clang loop unroll(disable)
#endif
    for (; index + 4 <= word_count; index += 4) {
        sum = accumulate_word(sum, row[index], index);
        sum = accumulate_word(sum, row[index + 1], index + 1);
        sum = accumulate_word(sum, row[index + 2], index + 2);
        sum = accumulate_word(sum, row[index + 3], index + 3);
    }
#if defined(__clang__)
#pragma clang loop unroll(disable)
#endif
    for (; index < word_count; index++) sum = accumulate_word(sum, row[index], index);
    return sum;
}
{% endif %}

/* Writes the code of `features` to the operands, and returns its squared norm. */
static inline int32_t encode_features(const int8_t *features)
{
    int32_t squared_norm = 0;
{% if kernel_words is none %}
    for (int32_t i = 0; i < CODE_WIDTH; i++) {
        const uint32_t index = code_table_starts[i] + (uint32_t)(features[code_positions[i]] + 128);
        const uint32_t end = code_table_starts[i + 1];
        const int32_t value = code_tables[index < end ? index : end - 1];
{% else %}
    enum { ROW_WORDS = (FEATURE_COUNT + 3) / 4 };
    static int32_t sums[CODE_WIDTH];
    int32_t max_magnitude = 0, sum_of_squares = 0, norm = 0;
    for (int32_t i = 0; i < FEATURE_COUNT; i++) set_operand(i, features[i]);
    for (int32_t i = 0; i < CODE_WIDTH; i++) {
        sums[i] = projection_offsets[i] + unknown_multiply_row(projection_kernel + i * ROW_WORDS, ROW_WORDS);
        const int32_t magnitude = sums[i] < 0 ? -sums[i] : sums[i];
        if (magnitude > max_magnitude) max_magnitude = magnitude;
    }
    const int32_t divisor = max_magnitude / {{ max_component }} + 1;
    for (int32_t i = 0; i < CODE_WIDTH; i++) {
        sums[i] /= divisor;
        sum_of_squares += sums[i] * sums[i];
    }
    for (int32_t bit = 1 << 14; bit; bit >>= 1) { /* the integer square root */
        if ((norm | bit) * (norm | bit) <= sum_of_squares) norm |= bit;
    }
    for (int32_t i = 0; i < CODE_WIDTH; i++) {
        const int32_t value = sums[i] * {{ code_norm }} / (norm ? norm : 1);
{% endif %}
        set_operand(i, value);
        squared_norm += value * value;
    }
    return squared_norm;
}

/* Sets the distance of `features`, to the prototypes of the class with the first highest score. */
#if defined(__GNUC__)
__attribute__((noinline))
#endif
static void unknown_measure_distance(const int8_t *features, const int8_t *scores)
{
    int32_t best = 0, nearest = INT32_MAX;
{% if detector.group_count > 1 %}
    for (int32_t i = 1; i < {{ detector.group_count }}; i++) {
        if (scores[i] > scores[best]) best = i;
    }
{% else %}
    (void)scores;
{% endif %}
    const int32_t squared_norm = encode_features(features);
    /* Volatile, so that the build can patch the ranges to measure the worst case. */
    const volatile uint16_t *const range = {{ prefix }}_prototype_ranges[best];
    for (int32_t i = range[0], end = range[1]; i < end; i++) {
        const int32_t product = unknown_multiply_row(prototypes + i * (CODE_WIDTH / 4), CODE_WIDTH / 4);
        if (prototype_biases[i] - 2 * product < nearest) nearest = prototype_biases[i] - 2 * product;
    }
    {{ prefix }}_distance = (uint32_t)(nearest + squared_norm);
}

uint32_t {{ prefix }}_get_distance(void) { return {{ prefix }}_distance; }

int {{ prefix }}_is_unknown(void) { return {{ prefix }}_distance > {{ PREFIX }}_UNKNOWN_THRESHOLD; }
