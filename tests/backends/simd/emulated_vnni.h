/* The instructions that the VNNI kernels have in assembly, from Intel's definitions. */

#include <stdint.h>

static __attribute__((noinline)) void emulate_vpdpbusd(void *sums, const void *inputs, const void *weights)
{
    for (int i = 0; i < 64; i++)
        ((uint32_t *)sums)[i / 4] += (uint32_t)(((const uint8_t *)inputs)[i] * ((const int8_t *)weights)[i]);
}

static __attribute__((noinline)) void emulate_vpmuldq(void *products, const void *a, const void *b)
{
    for (int i = 0; i < 8; i++)
        ((int64_t *)products)[i] = (int64_t)((const int32_t *)a)[2 * i] * ((const int32_t *)b)[2 * i];
}

#define DEFINE_PACK(name, source_type, result_type, limit)                                      \
    static __attribute__((noinline)) void name(void *results, const void *a, const void *b)     \
    {                                                                                           \
        const int count = 16 / sizeof(source_type); /* from each operand, for each 128 bits */  \
        for (int i = 0; i < 8 * count; i++) {                                                   \
            const source_type x = ((const source_type *)(i / count % 2 ? b : a))[i / count / 2 * count + i % count]; \
            ((result_type *)results)[i] = x > limit ? limit : x < -limit ? -limit - 1 : x;      \
        }                                                                                       \
    }

DEFINE_PACK(emulate_vpackssdw, int32_t, int16_t, INT16_MAX)
DEFINE_PACK(emulate_vpacksswb, int16_t, int8_t, INT8_MAX)
