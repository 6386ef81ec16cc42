/* Detects the running CPU's best instruction set. */

#include "layers.h"

#if defined(__x86_64__)
#include <cpuid.h>

static int has_bits(uint32_t value, uint32_t bits) { return (value & bits) == bits; }

static int detect_isa(unsigned long hwcap)
{
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 }; /* the registers that the operating system saves */
    uint32_t eax, ebx, ecx, edx, state;
    (void)hwcap;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has_bits(ecx, bit_OSXSAVE | bit_AVX))
        return {{ ISAS.x86_64.index("sse2") }};
    __asm__ volatile("xgetbv" : "=a"(state), "=d"(edx) : "c"(0));
    if (!has_bits(state, YMM_STATE) || !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !has_bits(ebx, bit_AVX2))
        return {{ ISAS.x86_64.index("sse2") }};
    const int has_avx512 = has_bits(state, ZMM_STATE) && has_bits(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    return has_avx512 && has_bits(ecx, bit_AVX512VNNI) ? {{ ISAS.x86_64.index("avx512vnni") }} : {{ ISAS.x86_64.index("avx2") }};
}
#elif defined(__aarch64__)
static int detect_isa(unsigned long hwcap)
{
    enum { HWCAP_ASIMDDP = 1 << 20 };
    return hwcap & HWCAP_ASIMDDP ? {{ ISAS.aarch64.index("dotprod") }} : {{ ISAS.aarch64.index("neon") }};
}
#else
static int detect_isa(unsigned long hwcap)
{
    (void)hwcap;
    return 0;
}
#endif

/* Return the index of the best instruction set up to `max_isa`. `hwcap` is Linux's AT_HWCAP. */
__attribute__((weak)) int tcc_cpu_select_isa(int max_isa, unsigned long hwcap)
{
    return min_s32(detect_isa(hwcap), max_isa);
}
