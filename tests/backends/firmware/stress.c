/* A stress test of the timing model and the support routines, with a model's signature. */
#include <stddef.h>
#include <stdint.h>

#define REPEAT_4(x) x x x x
#define ROW(n) n * 2654435761u, n * 40503u, n * 69069u + 1, n * 1103515245u + 12345,
#define ROWS(n) ROW(n##1) ROW(n##2) ROW(n##3) ROW(n##4) ROW(n##5) ROW(n##6) ROW(n##7) ROW(n##8)

static const uint32_t table[256] = {ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) ROWS(7) ROWS(8)};
static uint32_t stress_arena[80];
static uint32_t seed = 7;

__attribute__((noinline)) static uint32_t run_conditionals(const int8_t *input, uint32_t sum)
{
    for (int i = 0; i < 64; i++) {
        if (input[i] & 4) stress_arena[i] = sum;
        sum = sum * 3 + (input[i] < 0 ? table[(uint8_t)input[i]] : stress_arena[i & 7]);
    }
    return sum;
}

__attribute__((noinline)) static uint32_t read_unaligned(const int8_t *input, uint32_t sum)
{
    for (int i = 0; i < 60; i++) {
        uint32_t word;
        __builtin_memcpy(&word, input + i, 4);
        sum = (sum >> 1) + word;
    }
    return sum;
}

__attribute__((noinline)) static uint32_t run_wide_arithmetic(const int8_t *input, uint32_t sum)
{
    for (int i = 0; i < 64; i++) {
        int64_t product = (int64_t)(int32_t)table[i] * (int32_t)sum;
        uint64_t mixed = (uint64_t)(product >> i) ^ (uint64_t)product << i;
        mixed = mixed * (uint64_t)product + (mixed >> (input[i] & 63));
        int32_t divisor = input[i] ? input[i] * (i + 1) : 1, half = (int32_t)sum / 2;
        sum += (uint32_t)(mixed >> 32) + (uint32_t)mixed + (uint32_t)(half / divisor);
        sum += (uint32_t)(half % divisor) + sum / (table[i] >> (i & 31) | 1) + sum % (uint32_t)(i + 1);
        sum += (uint32_t)__builtin_clz(sum >> (i & 31) | 1);
    }
    return sum;
}

__attribute__((noinline)) static uint32_t update_sum(uint32_t sum) { return sum >> 1 ^ table[sum >> 24]; }

/* Its code is larger than the instruction cache. */
__attribute__((noinline)) static uint32_t overflow_code_cache(uint32_t sum)
{
    for (int i = 0; i < 4; i++) {
        REPEAT_4(REPEAT_4(REPEAT_4(sum = sum & 1 ? update_sum(sum) : sum * 5 + table[sum >> 24];)))
    }
    return sum;
}

void stress_run(const int8_t *input, int8_t *output)
{
    size_t size = 1 + (input[0] & 31);
    __builtin_memset(stress_arena, 0, sizeof stress_arena);
    __builtin_memset((char *)stress_arena + (input[1] & 7), input[2], size);
    __builtin_memcpy((char *)stress_arena + (input[3] & 7), input, size);
    __builtin_memmove((char *)stress_arena + (input[4] & 7), (char *)stress_arena + 4, size);
    uint32_t sums[4] = {run_conditionals(input, *(volatile uint32_t *)&seed)};
    sums[1] = read_unaligned(input, sums[0]);
    sums[2] = run_wide_arithmetic(input, sums[1]);
    sums[3] = overflow_code_cache(sums[2]);
    __builtin_memcpy(output, sums, sizeof sums);
}
