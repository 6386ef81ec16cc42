#if defined(__GNUC__)
#define STATIC_INLINE static inline __attribute__((always_inline, unused))
#define STATIC_NOINLINE static __attribute__((noinline, unused))
#else
#define STATIC_INLINE static inline
#define STATIC_NOINLINE static
#endif

/* Assembly kernels are naked and take their arguments in r0 to r3, so the compiler must not
 * instrument them: no tracing, profiling, coverage or stack protector. */
#if HAS_DSP
#if __has_attribute(no_stack_protector)
#define NO_STACK_PROTECTOR no_stack_protector
#else
#define NO_STACK_PROTECTOR optimize("no-stack-protector") /* gcc before 11 */
#endif
#if defined(__clang__)
#define NO_IPA noinline, no_sanitize("coverage")
#elif __has_attribute(no_sanitize_coverage)
#define NO_IPA noipa, no_sanitize_coverage
#else
#define NO_IPA noipa
#endif
#define STATIC_NAKED static __attribute__((naked, NO_IPA, NO_STACK_PROTECTOR, \
                                           no_instrument_function, no_profile_instrument_function))
#define UNUSED __attribute__((unused))
#define FLASH_LINE_ALIGNED __attribute__((aligned(16)))
#else /* the same functions have a portable C body */
#define STATIC_NAKED static
#define UNUSED
#define FLASH_LINE_ALIGNED
#endif

STATIC_INLINE int32_t min_s32(int32_t a, int32_t b) { return a < b ? a : b; }
STATIC_INLINE int32_t max_s32(int32_t a, int32_t b) { return a > b ? a : b; }

/* ---- Unaligned word access ---- */

#if defined(__ARM_FEATURE_UNALIGNED) && defined(__ARMEL__) && defined(__GNUC__)
#define HAS_WORD_ACCESS 1
#else
#define HAS_WORD_ACCESS HAS_DSP
#endif

#if HAS_WORD_ACCESS
STATIC_INLINE uint32_t load_word(const int8_t *src)
{
    uint32_t word;
    __builtin_memcpy(&word, src, 4);
    return word;
}

STATIC_INLINE void store_word(int8_t *dst, uint32_t word) { __builtin_memcpy(dst, &word, 4); }
#else
STATIC_INLINE uint32_t load_word(const int8_t *src)
{
    const uint8_t *byte = (const uint8_t *)src;
    return byte[0] | (uint32_t)byte[1] << 8 | (uint32_t)byte[2] << 16 | (uint32_t)byte[3] << 24;
}
#endif

/* Makes the compiler issue these loads back to back, so that they pipeline. Disabled at -O0, where
 * gcc may run out of registers. */
#if HAS_WORD_ACCESS && defined(__OPTIMIZE__)
#define GROUP_LOADS(...) __asm__ volatile("" : : __VA_ARGS__)
#else
#define GROUP_LOADS(...)
#endif

#if HAS_DSP
/* Sign-extend bytes 0 and 2 (even) or 1 and 3 (odd) to halfwords, optionally adding to `sums`. */
{% for parity, rotation in (("even", ""), ("odd", ", ror #8")) %}
STATIC_INLINE uint32_t extend_{{ parity }}_bytes(uint32_t word)
{
    __asm__("sxtb16 %0, %1{{ rotation }}" : "=r"(word) : "r"(word));
    return word;
}

STATIC_INLINE uint32_t add_{{ parity }}_bytes(uint32_t sums, uint32_t word)
{
    __asm__("sxtab16 %0, %1, %2{{ rotation }}" : "=r"(sums) : "r"(sums), "r"(word));
    return sums;
}

{% endfor %}
/* Return (halfword * factor >> 16) + addend, for a signed halfword of `word`. */
{% for half, mnemonic in (("low", "smlawb"), ("high", "smlawt")) %}
STATIC_INLINE int32_t scale_{{ half }}_half(uint32_t word, int32_t factor, int32_t addend)
{
    __asm__("{{ mnemonic }} %0, %1, %2, %3" : "=r"(addend) : "r"(factor), "r"(word), "r"(addend));
    return addend;
}

{% endfor %}
STATIC_INLINE uint32_t max_s8x4(uint32_t a, uint32_t b)
{
    uint32_t result;
    __asm__("ssub8 %0, %1, %2\n\tsel %0, %1, %2" : "=&r"(result) : "r"(a), "r"(b) : "cc");
    return result;
}
#else
STATIC_INLINE uint32_t extend_even_bytes(uint32_t word)
{
    return (uint16_t)(int8_t)word | (uint32_t)(int8_t)(word >> 16) << 16;
}

STATIC_INLINE uint32_t extend_odd_bytes(uint32_t word) { return extend_even_bytes(word >> 8); }
#endif

STATIC_INLINE int32_t get_low_half(uint32_t word) { return (int16_t)word; }
STATIC_INLINE int32_t get_high_half(uint32_t word) { return (int16_t)(word >> 16); }

/* Add or subtract each halfword, modulo 2^16. */
{% for verb, mnemonic, operator in (("add", "sadd16", "+"), ("subtract", "ssub16", "-")) %}
STATIC_INLINE uint32_t {{ verb }}_halves(uint32_t a, uint32_t b)
{
#if HAS_DSP
    __asm__("{{ mnemonic }} %0, %1, %2" : "=r"(a) : "r"(a), "r"(b));
    return a;
#else
    return ((a {{ operator }} b) & 0xffff) | ((a >> 16) {{ operator }} (b >> 16)) << 16;
#endif
}

{% endfor %}
/* Return `sum` plus the product of the signed low halfwords and that of the high halfwords. */
STATIC_INLINE uint32_t add_half_products(uint32_t sum, uint32_t a, uint32_t b)
{
#if HAS_DSP
    __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
#else
    return sum + (uint32_t)(get_low_half(a) * get_low_half(b)) + (uint32_t)(get_high_half(a) * get_high_half(b));
#endif
}

/* Copy in ascending order, so the buffers may overlap if `dst` < `src`. */
STATIC_NOINLINE void copy_bytes(int8_t *dst, const int8_t *src, int32_t size)
{
#if HAS_WORD_ACCESS
    NO_UNROLL
    for (; size >= 16; size -= 16, dst += 16, src += 16) {
        const uint32_t a = load_word(src), b = load_word(src + 4), c = load_word(src + 8);
        const uint32_t d = load_word(src + 12);
        GROUP_LOADS("r"(a), "r"(b), "r"(c), "r"(d));
        store_word(dst, a), store_word(dst + 4, b), store_word(dst + 8, c), store_word(dst + 12, d);
    }
    NO_UNROLL
    for (; size >= 4; size -= 4, dst += 4, src += 4)
        store_word(dst, load_word(src));
#endif
    NO_UNROLL
    for (int32_t i = 0; i < size; i++)
        dst[i] = src[i];
}

STATIC_NOINLINE void fill_bytes(int8_t *dst, int8_t value, int32_t size)
{
#if HAS_WORD_ACCESS
    const uint32_t word = (uint8_t)value * 0x01010101u;
    NO_UNROLL
    for (; size >= 16; size -= 16, dst += 16)
        store_word(dst, word), store_word(dst + 4, word), store_word(dst + 8, word), store_word(dst + 12, word);
#endif
    NO_UNROLL
    for (int32_t i = 0; i < size; i++)
        dst[i] = value;
}

/* Return the input's size without trailing zero bytes (-128 as int8), but at least `min_size`. */
STATIC_INLINE int32_t get_unpadded_size(const int8_t *input, int32_t size, int32_t min_size)
{
    while (size >= 4 && load_word(input + size - 4) == 0x80808080u)
        size -= 4;
    while (size > 0 && input[size - 1] == -128)
        size--;
    return max_s32(size, min_size);
}

/* ---- TFLite requantization ---- */

/* A filter's output is (sum + bias) * multiplier / 2^32 / 2^(shift + 1), rounded twice. */
typedef struct {
    int32_t bias;
    uint32_t multiplier;
    int32_t shift;
} requant_params;

/* Return x * multiplier / 2^32, with ties rounded up. */
STATIC_INLINE int32_t multiply_high(int32_t x, uint32_t multiplier)
{
#if HAS_DSP
    if (multiplier >> 31) { /* SMMLAR reads it as multiplier - 2^32, so add x to compensate */
        __asm__("smmlar %0, %1, %2, %1" : "=r"(x) : "r"(x), "r"(multiplier));
        return x;
    }
#endif
    return (int32_t)(((int64_t)x * (int32_t)(multiplier >> 1) + 0x40000000) >> 31);
}

STATIC_INLINE int32_t rescale(int32_t x, uint32_t multiplier, int32_t shift)
{
    if (shift < 0)
        return multiply_high((int32_t)((uint32_t)x << (-1 - shift)), multiplier);
    x = multiply_high(x, multiplier);
    return (((x + (x >> 31)) >> shift) + 1) >> 1; /* ties round away from zero */
}

STATIC_INLINE int8_t saturate(int32_t x, int32_t zero_point, int32_t low, int32_t high)
{
    return (int8_t)(min_s32(max_s32(x, low - zero_point), high - zero_point) + zero_point);
}

/* Add the bias modulo 2^32, as the assembly kernels do, and rescale. */
STATIC_INLINE int32_t requantize_sum(uint32_t sum, const requant_params *params)
{
    return rescale((int32_t)(sum + (uint32_t)params->bias), params->multiplier, params->shift);
}

/* ---- Line buffers ---- */

/* A layer's buffer holds lines [first, end) of its output tensor. */
typedef struct {
    int32_t first, end;
} line_range;

/* Discard the lines before `first_needed`, and move the rest to the start of `buffer`. */
STATIC_INLINE void discard_lines(line_range *range, int8_t *buffer, int32_t line_bytes, int32_t first_needed)
{
    first_needed = min_s32(first_needed, range->end);
    if (first_needed <= range->first)
        return;
    if (first_needed < range->end)
        copy_bytes(buffer, buffer + (first_needed - range->first) * line_bytes, (range->end - first_needed) * line_bytes);
    range->first = first_needed;
}

/* Fill the lines of a band that lie outside [0, height) with `zero_point`. */
STATIC_INLINE void pad_band(int8_t *out, int32_t line, int32_t band, int32_t height,
                            int32_t line_bytes, int8_t zero_point)
{
    const int32_t valid_lines = max_s32(height - line, 0);
    if (line < 0)
        fill_bytes(out, zero_point, min_s32(-line, band) * line_bytes);
    if (valid_lines < band)
        fill_bytes(out + valid_lines * line_bytes, zero_point, (band - valid_lines) * line_bytes);
}
