/* Start-up code. No interrupt is used, so the vector table has only the core's exceptions. */

#include <stdint.h>

extern uint32_t stack_top[], data_image[], data_start[], data_end[], zero_start[], zero_end[];

int main(void);

void on_reset(void)
{
#ifdef __ARM_FP
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* CPACR: turns the FPU on */
    __asm__ volatile("dsb\n\tisb" ::: "memory");
#endif
    const uint32_t *source = data_image;
    for (volatile uint32_t *word = data_start; word != data_end; word++) *word = *source++;
    for (volatile uint32_t *word = zero_start; word != zero_end; word++) *word = 0;
    main();
}

/* Halts, so that a debugger can inspect the fault. */
static void handle_fault(void)
{
    for (;;) {}
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[15])(void);
} vectors = {
    stack_top,
    {on_reset, handle_fault, handle_fault, handle_fault, handle_fault, handle_fault, 0, 0, 0, 0,
     handle_fault, handle_fault, 0, handle_fault, handle_fault},
};
