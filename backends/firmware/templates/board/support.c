/* The few routines that a compiler may call, so that linking needs no C library.
 * Leave this file out of a project that has one. Unused routines are dropped by the linker. */

#include <stddef.h>
#include <stdint.h>

/* Stops a compiler from recognising a loop below and turning it into a call to itself. */
#define OPTIMIZATION_BARRIER() __asm__ volatile("")

typedef uint32_t __attribute__((may_alias)) word;

void *memcpy(void *restrict dest, const void *restrict src, size_t size)
{
    uint8_t *out = dest;
    const uint8_t *in = src;
    if ((((uintptr_t)out | (uintptr_t)in) & 3) == 0) {
        for (; size >= 4; size -= 4, out += 4, in += 4) {
            *(word *)out = *(const word *)in;
            OPTIMIZATION_BARRIER();
        }
    }
    while (size--) {
        *out++ = *in++;
        OPTIMIZATION_BARRIER();
    }
    return dest;
}

void *memmove(void *dest, const void *src, size_t size)
{
    uint8_t *out = dest;
    const uint8_t *in = src;
    for (size_t count = 0; count < size; count++) {
        size_t index = (uintptr_t)out < (uintptr_t)in ? count : size - 1 - count;
        out[index] = in[index];
        OPTIMIZATION_BARRIER();
    }
    return dest;
}

void *memset(void *dest, int value, size_t size)
{
    uint8_t *out = dest;
    if (((uintptr_t)out & 3) == 0) {
        for (; size >= 4; size -= 4, out += 4) {
            *(word *)out = (uint8_t)value * 0x01010101u;
            OPTIMIZATION_BARRIER();
        }
    }
    while (size--) {
        *out++ = (uint8_t)value;
        OPTIMIZATION_BARRIER();
    }
    return dest;
}

int memcmp(const void *left, const void *right, size_t size)
{
    const uint8_t *a = left, *b = right;
    for (; size; size--, a++, b++) {
        if (*a != *b) return *a - *b;
        OPTIMIZATION_BARRIER();
    }
    return 0;
}

/* The rest is Arm's run-time ABI, which clang calls. gcc has it in libgcc. */
#ifdef __clang__

#define DEFINE_ALIGNED_ALIASES(name)                               \
    extern __typeof__(name) name##4 __attribute__((alias(#name))); \
    extern __typeof__(name) name##8 __attribute__((alias(#name)))

/* Calls through a volatile pointer, or clang would replace the call with a recursive one. */
#define CALL(function, ...)                          \
    __typeof__(function) *volatile call = function; \
    call(__VA_ARGS__)

void __aeabi_memcpy(void *dest, const void *src, size_t size) { CALL(memcpy, dest, src, size); }
void __aeabi_memmove(void *dest, const void *src, size_t size) { CALL(memmove, dest, src, size); }
void __aeabi_memset(void *dest, size_t size, int value) { CALL(memset, dest, value, size); }
void __aeabi_memclr(void *dest, size_t size) { CALL(memset, dest, 0, size); }
DEFINE_ALIGNED_ALIASES(__aeabi_memcpy);
DEFINE_ALIGNED_ALIASES(__aeabi_memmove);
DEFINE_ALIGNED_ALIASES(__aeabi_memset);
DEFINE_ALIGNED_ALIASES(__aeabi_memclr);

static inline uint32_t get_high_word(uint64_t x) { return (uint32_t)(x >> 32); }
static inline uint64_t join_words(uint32_t hi, uint32_t lo) { return (uint64_t)hi << 32 | lo; }

uint64_t __aeabi_lmul(uint64_t a, uint64_t b)
{
    uint32_t a0 = (uint16_t)a, a1 = (uint32_t)a >> 16, b0 = (uint16_t)b, b1 = (uint32_t)b >> 16;
    uint32_t low = a0 * b0, middle = a1 * b0 + (low >> 16), cross = a0 * b1 + (uint16_t)middle;
    uint32_t top = a1 * b1 + (middle >> 16) + (cross >> 16);
    return join_words(top + get_high_word(a) * (uint32_t)b + (uint32_t)a * get_high_word(b),
                      cross << 16 | (uint16_t)low);
}

uint64_t __aeabi_llsl(uint64_t x, int shift)
{
    if (shift >= 32) return join_words((uint32_t)x << (shift - 32), 0);
    return join_words(get_high_word(x) << shift | (uint32_t)x >> 1 >> (31 - shift), (uint32_t)x << shift);
}

uint64_t __aeabi_llsr(uint64_t x, int shift)
{
    if (shift >= 32) return get_high_word(x) >> (shift - 32);
    return join_words(get_high_word(x) >> shift, get_high_word(x) << 1 << (31 - shift) | (uint32_t)x >> shift);
}

uint64_t __aeabi_lasr(uint64_t x, int shift)
{
    int32_t top = (int32_t)get_high_word(x);
    if (shift >= 32) return join_words((uint32_t)(top >> 31), (uint32_t)(top >> (shift - 32)));
    return join_words((uint32_t)(top >> shift), get_high_word(x) << 1 << (31 - shift) | (uint32_t)x >> shift);
}

int __clzsi2(uint32_t x)
{
    int zeros = 32;
    for (; x; x >>= 1, zeros--) OPTIMIZATION_BARRIER();
    return zeros;
}

/* Returns the quotient in r0 and the remainder in r1, the registers of a 64-bit result. */
uint64_t __aeabi_uidivmod(uint32_t n, uint32_t d)
{
    uint32_t quotient = 0, bit = 1;
    for (; d && d <= n >> 1; d <<= 1) bit <<= 1;
    for (; bit; bit >>= 1, d >>= 1) {
        if (n >= d) n -= d, quotient |= bit;
    }
    return join_words(n, quotient);
}

uint64_t __aeabi_idivmod(int32_t n, int32_t d)
{
    uint64_t result = __aeabi_uidivmod(n < 0 ? -(uint32_t)n : (uint32_t)n,
                                       d < 0 ? -(uint32_t)d : (uint32_t)d);
    return join_words(n < 0 ? -get_high_word(result) : get_high_word(result),
                      (n ^ d) < 0 ? -(uint32_t)result : (uint32_t)result);
}

uint32_t __aeabi_uidiv(uint32_t n, uint32_t d) { return (uint32_t)__aeabi_uidivmod(n, d); }
int32_t __aeabi_idiv(int32_t n, int32_t d) { return (int32_t)__aeabi_idivmod(n, d); }

#endif
