/* Makes a library of models a program that needs no C library and no dynamic linker.
 *
 * For each of MODELS it reads ROW_COUNT inputs, and writes the index of the instruction set and
 * the outputs. */

#include <stddef.h>
#include <stdint.h>

#include "models.h"

#if defined(__x86_64__)
enum { READ = 0, WRITE = 1, EXIT = 60 };
__asm__(".globl _start\n_start: mov %rsp, %rdi\ncall start");

static long call_kernel(long number, long a, void *b, long c)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}
#else
enum { READ = 63, WRITE = 64, EXIT = 93 };
__asm__(".globl _start\n_start: mov x0, sp\nbl start");

static long call_kernel(long number, long a, void *b, long c)
{
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a;
    register long x1 __asm__("x1") = (long)b, x2 __asm__("x2") = c;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
}
#endif

void *memcpy(void *destination, const void *source, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((char *)destination)[i] = ((const char *)source)[i];
    return destination;
}

void *memset(void *destination, int value, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((char *)destination)[i] = (char)value;
    return destination;
}

static void transfer(long number, long descriptor, int8_t *data, long size)
{
    for (long count; size; data += count, size -= count)
        if ((count = call_kernel(number, descriptor, data, size)) <= 0)
            call_kernel(EXIT, 1, NULL, 0);
}

/* Every relocation of a library without undefined symbols is relative. */
static void apply_relocations(void)
{
    enum { DT_RELA = 7, DT_RELASZ = 8 };
    extern __attribute__((visibility("hidden"))) char __ehdr_start[];
    extern __attribute__((visibility("hidden"))) long _DYNAMIC[];
    long base = (long)__ehdr_start, *entries = NULL, size = 0;
    for (long *tag = _DYNAMIC; *tag; tag += 2) {
        entries = *tag == DT_RELA ? (long *)(base + tag[1]) : entries;
        size = *tag == DT_RELASZ ? tag[1] : size;
    }
    for (long i = 0; i < size / 8; i += 3)
        *(volatile long *)(base + entries[i]) = base + entries[i + 2];
}

static unsigned long find_hwcap(unsigned long *stack)
{
    enum { AT_HWCAP = 16 };
    for (stack += stack[0] + 2; *stack++;) /* skips the arguments and the environment */
        ;
    while (*stack != AT_HWCAP)
        stack += 2;
    return stack[1];
}

#define RUN_MODEL(symbol, input_size, output_size)                               \
    {                                                                            \
        int symbol##_select_isa(int max_isa, unsigned long hwcap);               \
        void symbol(const int8_t *inputs, int8_t *outputs, size_t count);        \
        static int8_t inputs[ROW_COUNT * input_size], outputs[1 + ROW_COUNT * output_size]; \
        transfer(READ, 0, inputs, sizeof inputs);                                \
        outputs[0] = (int8_t)symbol##_select_isa(INT8_MAX, find_hwcap(stack));   \
        symbol(inputs, outputs + 1, ROW_COUNT);                                  \
        transfer(WRITE, 1, outputs, sizeof outputs);                             \
    }

__attribute__((visibility("hidden"))) void start(unsigned long *stack)
{
    apply_relocations();
    MODELS
    call_kernel(EXIT, 0, NULL, 0);
}
