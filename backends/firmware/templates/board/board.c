{% set is_f7 = chip.series == "F7" %}
{% set uart = chip.uart %}
/* {{ chip.name }} at {{ clocks.mhz }} MHz, with the virtual COM port on {{ uart.name }}. */

#include "board.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define BIT(number) (1u << (number))

#define RCC_CR        REGISTER(0x40023800)
#define RCC_PLLCFGR   REGISTER(0x40023804)
#define RCC_CFGR      REGISTER(0x40023808)
#define RCC_AHB1ENR   REGISTER(0x40023830)
#define RCC_APB1ENR   REGISTER(0x40023840)
#define RCC_APB2ENR   REGISTER(0x40023844)
#define FLASH_ACR     REGISTER(0x40023C00)
#define PWR_CR        REGISTER(0x40007000)
{% if is_f7 %}
#define PWR_CSR       REGISTER(0x40007004)
{% endif %}
{% for name, address in chip.uart_registers.items() %}
#define UART_{{ "%-8s" % name }} REGISTER({{ "0x%08X" % address }})
{% endfor %}
{% if is_f7 %}
#define SCB_CCR       REGISTER(0xE000ED14)
#define SCB_CCSIDR    REGISTER(0xE000ED80)
#define SCB_CSSELR    REGISTER(0xE000ED84)
#define MPU_CTRL      REGISTER(0xE000ED94)
#define MPU_RNR       REGISTER(0xE000ED98)
#define MPU_RBAR      REGISTER(0xE000ED9C)
#define MPU_RASR      REGISTER(0xE000EDA0)
#define SCB_ICIALLU   REGISTER(0xE000EF50)
#define SCB_DCISW     REGISTER(0xE000EF60)
#define DWT_LAR       REGISTER(0xE0001FB0)
{% endif %}
#define DWT_CTRL      REGISTER(0xE0001000)
#define DWT_CYCCNT    REGISTER(0xE0001004)
#define DEMCR         REGISTER(0xE000EDFC)

#define BAUD {{ baud }}u
#define RESET_HZ 16000000u /* the internal oscillator, which also feeds the PLL */
#define PLL_HZ {{ clocks.mhz }}000000u
#define WAIT_STATES {{ clocks.wait_states }}u

/* Completes earlier writes, such as enabling a peripheral's clock before its first use. */
static void synchronize_memory(void) { __asm__ volatile("dsb\n\tisb" ::: "memory"); }

/* Returns 0 on a timeout, of some tens of milliseconds. A PLL locks in under 1 ms. */
static int wait_for_bits(const volatile uint32_t *status, uint32_t mask, uint32_t value)
{
    for (uint32_t attempts = 50000; attempts; attempts--) {
        if ((*status & mask) == value) return 1;
    }
    return 0;
}

/* Returns 0, with the core still on the internal oscillator, if any step does not complete. */
static int switch_to_pll(void)
{
    RCC_APB1ENR |= BIT(28); /* PWREN */
    (void)RCC_APB1ENR;
    PWR_CR = (PWR_CR & ~(3u << 14)) | {{ chip.max_vos }}u << 14; /* VOS: the highest core voltage */

    /* 16 MHz / M * N / P. Bit 29 is reserved, and set at reset. */
    const uint32_t m = 16, n = {{ clocks.n }}, p = {{ clocks.p }}, q = {{ clocks.q }};
    RCC_PLLCFGR = BIT(29) | q << 24 | (p / 2 - 1) << 16 | n << 6 | m;
    RCC_CR |= BIT(24);                                       /* PLLON */
    if (!wait_for_bits(&RCC_CR, BIT(25), BIT(25))) return 0; /* PLLRDY */
{% if clocks.mhz > 180 %}

    /* Above 180 MHz the regulator must be in over-drive. */
    PWR_CR |= BIT(16);                                        /* ODEN */
    if (!wait_for_bits(&PWR_CSR, BIT(16), BIT(16))) return 0; /* ODRDY */
    PWR_CR |= BIT(17);                                        /* ODSWEN */
    if (!wait_for_bits(&PWR_CSR, BIT(17), BIT(17))) return 0; /* ODSWRDY */
{% endif %}

    FLASH_ACR |= WAIT_STATES;
    if (!wait_for_bits(&FLASH_ACR, 15, WAIT_STATES)) return 0;

{% set divider_codes = {1: 0, 2: 4, 4: 5} %}
    /* APB2 / {{ clocks.bus_dividers[1] }} and APB1 / {{ clocks.bus_dividers[0] }}, before the switch. */
    RCC_CFGR = {{ divider_codes[clocks.bus_dividers[1]] }}u << 13 | {{ divider_codes[clocks.bus_dividers[0]] }}u << 10;
    RCC_CFGR |= 2;                                            /* SW: the PLL */
    if (wait_for_bits(&RCC_CFGR, 3u << 2, 2u << 2)) return 1; /* SWS */
    RCC_CFGR = 0;
    return 0;
}

{% if is_f7 %}
/* The M7 reads normal memory speculatively, which can hang the bus where nothing is connected.
 * One 4 GB region forbids 0x60000000 to 0xDFFFFFFF, the external memories. Its other subregions are
 * disabled, so flash, RAM and the peripherals keep the default memory map. */
static void configure_mpu(void)
{
    MPU_CTRL = 0;
    MPU_RNR = 0;
    MPU_RBAR = 0;
    MPU_RASR = BIT(28) | BIT(18) | 0x87u << 8 | 31u << 1 | BIT(0); /* XN, S, SRD, SIZE, ENABLE */
    MPU_CTRL = BIT(2) | BIT(0);                                    /* PRIVDEFENA, ENABLE */
    synchronize_memory();
}

{% endif %}
static void enable_caches(void)
{
{% if is_f7 %}
    /* Code runs from flash over the AXI bus, through the core's caches. Both need invalidating. */
    SCB_ICIALLU = 0;
    SCB_CSSELR = 0; /* the data cache */
    synchronize_memory();
    const uint32_t cache_geometry = SCB_CCSIDR;
    for (uint32_t set = 0; set <= (cache_geometry >> 13 & 0x7FFF); set++) {
        for (uint32_t way = 0; way <= (cache_geometry >> 3 & 0x3FF); way++) SCB_DCISW = way << 30 | set << 5;
    }
    synchronize_memory();
    SCB_CCR |= BIT(17) | BIT(16); /* IC, DC */
{% else %}
    FLASH_ACR |= BIT(10) | BIT(9) | BIT(8); /* DCEN, ICEN, PRFTEN */
{% endif %}
    synchronize_memory();
}

static void configure_uart_pin(char port, uint32_t pin)
{
    const uint32_t index = (uint32_t)(port - 'A');
    volatile uint32_t *gpio = &REGISTER(0x40020000 + 0x400 * index);
    enum { MODER = 0, PUPDR = 3, AFR = 8 };

    RCC_AHB1ENR |= BIT(index);
    (void)RCC_AHB1ENR;
    gpio[AFR + pin / 8] = (gpio[AFR + pin / 8] & ~(15u << pin % 8 * 4)) | 7u << pin % 8 * 4;
    gpio[PUPDR] = (gpio[PUPDR] & ~(3u << pin * 2)) | 1u << pin * 2; /* pulled up: idle */
    gpio[MODER] = (gpio[MODER] & ~(3u << pin * 2)) | 2u << pin * 2; /* alternate function */
}

static void enable_uart(uint32_t bus_hz)
{
    RCC_APB{{ uart.bus }}ENR |= BIT({{ uart.enable_bit }}); /* {{ uart.name }}EN */
    configure_uart_pin('{{ uart.tx_pin[0] }}', {{ uart.tx_pin[1] }});
    configure_uart_pin('{{ uart.rx_pin[0] }}', {{ uart.rx_pin[1] }});
    UART_BRR = (bus_hz + BAUD / 2) / BAUD;
{% if is_f7 %}
    UART_CR3 = BIT(12); /* OVRDIS: an overrun would otherwise stop reception until cleared */
{% endif %}
    UART_CR1 = BIT({{ 0 if is_f7 else 13 }}) | BIT(3) | BIT(2); /* UE, TE, RE */
}

uint32_t board_start(void)
{
{% if is_f7 %}
    configure_mpu();
{% endif %}
    const int is_on_pll = switch_to_pll();
    enable_caches();
    enable_uart(is_on_pll ? PLL_HZ / {{ clocks.bus_dividers[uart.bus - 1] }} : RESET_HZ);

    DEMCR |= BIT(24); /* TRCENA */
{% if is_f7 %}
    DWT_LAR = 0xC5ACCE55; /* unlocks the DWT */
{% endif %}
    DWT_CTRL |= BIT(0); /* CYCCNTENA */
    return is_on_pll ? PLL_HZ : RESET_HZ;
}

{% if not is_f7 %}
/* Reading the status and then the data also clears an overrun. */
{% endif %}
uint8_t board_receive(void)
{
    while (!(UART_STATUS & BIT(5))) {} /* RXNE */
    return (uint8_t)UART_RECEIVE;
}

void board_send(uint8_t byte)
{
    while (!(UART_STATUS & BIT(7))) {} /* TXE */
    UART_TRANSMIT = byte;
}

uint32_t board_cycles(void) { return DWT_CYCCNT; }
