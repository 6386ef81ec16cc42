/* Numbers as decimal text. Each function returns the text's end, and may overwrite 8 bytes past it. */

typedef unsigned __int128 uint128_t;

static const uint64_t powers_of_10[] = {{ powers_of_10 | initializer }};
static const uint64_t ASCII_ZEROS = 0x3030303030303030;

/* Returns the 8 digits of `value`, which is below 10^8, one in each byte, the first in the lowest. */
static inline uint64_t split_digits(uint32_t value)
{
    const uint64_t quads = value / 10000 | (uint64_t)(value % 10000) << 32;
    const uint64_t hundreds = quads * 10486 >> 20 & 0x0000007F0000007F;
    const uint64_t pairs = hundreds | (quads - 100 * hundreds) << 16;
    const uint64_t tens = pairs * 103 >> 10 & 0x000F000F000F000F;
    return tens | (pairs - 10 * tens) << 8;
}

/* Writes the last `count` of `digits`. `count` is in [1, 8]. */
static inline char *write_digits(char *out, uint64_t digits, unsigned count)
{
    const uint64_t text = (digits | ASCII_ZEROS) >> 8 * (8 - count);
    __builtin_memcpy(out, &text, sizeof text);
    return out + count;
}

/* `value` is below 10^8. */
static inline char *write_small_integer(char *out, uint32_t value)
{
    const uint64_t digits = split_digits(value);
    return write_digits(out, digits, 8 - (unsigned)__builtin_ctzll(digits | 1ull << 56) / 8);
}

/* `value` is below 100. */
static inline char *write_digit_pair(char *out, uint32_t value)
{
    const uint32_t tens = value * 103 >> 10;
    out[0] = (char)('0' + tens);
    out += tens != 0;
    out[0] = (char)('0' + value - 10 * tens);
    return out + 1;
}

static inline char *write_unsigned(char *out, uint64_t value)
{
    if (value < 100) return write_digit_pair(out, (uint32_t)value);
    if (value < 100000000) return write_small_integer(out, (uint32_t)value);
    const uint64_t high = value / 100000000;
    if (high < 100) {
        out = write_digit_pair(out, (uint32_t)high);
    } else if (high < 100000000) {
        out = write_small_integer(out, (uint32_t)high);
    } else {
        out = write_small_integer(out, (uint32_t)(high / 100000000));
        out = write_digits(out, split_digits((uint32_t)(high % 100000000)), 8);
    }
    return write_digits(out, split_digits((uint32_t)(value % 100000000)), 8);
}

static inline char *write_integer(char *out, int64_t value)
{
    if (value >= 0) return write_unsigned(out, (uint64_t)value);
    *out = '-';
    return write_unsigned(out + 1, 0 - (uint64_t)value);
}

/* Appends `size` digits of a fraction. Moves `*end` past the last one that is not zero, if any. */
static inline char *append_decimals(char *out, uint32_t value, unsigned size, char **end)
{
    const uint64_t digits = split_digits(value);
    out = write_digits(out, digits, size);
    *end = value ? out - __builtin_clzll(digits | 1) / 8 : *end;
    return out;
}

/* Writes `fraction` with `count` digits, less its trailing zeros but for one in the first place. */
static inline char *write_fraction(char *out, uint64_t fraction, unsigned count)
{
    char *end = out + 1;
    if (count > 16) {
        out = append_decimals(out, (uint32_t)(fraction / 10000000000000000), count - 16, &end);
        fraction %= 10000000000000000, count = 16;
    }
    if (count > 8) {
        out = append_decimals(out, (uint32_t)(fraction / 100000000), count - 8, &end);
        fraction %= 100000000, count = 8;
    }
    append_decimals(out, (uint32_t)fraction, count, &end);
    return end;
}

/* Writes `significand` x 2^`exponent` as 18 digits and a decimal exponent. Slow, but rarely used. */
__attribute__((cold)) static char *write_scientific(char *out, uint64_t significand, int exponent)
{
    const uint64_t base = 100000000000000000;
    uint64_t high = significand, low = 0; /* the value is high + low / base */
    int decimal_exponent = exponent < 0 ? exponent : 0;
    const unsigned factor = exponent < 0 ? 5 : 2;
    for (int step = exponent < 0 ? -exponent : exponent; step > 0; step--) {
        high = high * factor + low * factor / base;
        low = low * factor % base;
        if (high >= 10 * base) {
            low = (high % 10 * base + low) / 10;
            high /= 10;
            decimal_exponent++;
        }
    }
    out = write_unsigned(out, high);
    *out = 'e';
    return write_integer(out + 1, decimal_exponent);
}

/* Writes text that parses to exactly `value`, or `null` if that is not finite. */
static inline char *write_float(char *out, double value)
{
    uint64_t bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    const int biased_exponent = (int)(bits >> 52 & 0x7FF);
    if (biased_exponent == 0x7FF) return (char *)__builtin_memcpy(out, "null", 4) + 4;
    if (bits >> 63) *out++ = '-';
    if (bits << 1 == 0) return (char *)__builtin_memcpy(out, "0.0", 4) + 3;

    /* The magnitude is significand / 2^shift, and its neighbours are at least 1 / 2^shift away. */
    uint64_t significand = bits & ((1ull << 52) - 1);
    if (biased_exponent == 0) return write_scientific(out, significand, -1074);
    const unsigned is_power_of_2 = significand == 0; /* its lower neighbour is twice as close */
    significand = (significand | 1ull << 52) << is_power_of_2;
    const int shift = 1075 - biased_exponent + (int)is_power_of_2;
    if (shift < 4 || shift > 63) return write_scientific(out, significand, -shift);

    /* ceil(shift x log10(2)) decimals always suffice. One fewer does if its error is under half the
       distance to a neighbour. The fraction, the remainder and both errors are in units of 2^-64. */
    const unsigned count = (unsigned)(shift * 1233 >> 12) + 1;
    const uint64_t scale = powers_of_10[count - 1], max_error = scale << (63 - shift);
    const uint128_t scaled = (uint128_t)(significand << (64 - shift)) * scale;
    const uint64_t digits = (uint64_t)(scaled >> 64), remainder = (uint64_t)scaled;
    const uint64_t last_digit = (uint64_t)(((uint128_t)remainder * 10 + (1ull << 63)) >> 64);
    const int is_short = remainder + (max_error - 1) < 2 * max_error - 1;
    out = write_unsigned(out, significand >> shift);
    *out = '.';
    return write_fraction(out + 1, digits * 10 + (__builtin_unpredictable(is_short) ? (remainder >> 63) * 10 : last_digit), count);
}
