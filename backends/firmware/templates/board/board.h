/* The firmware's board interface. To port the firmware, implement these four functions. */
#ifndef TCC_BOARD_PORT
#define TCC_BOARD_PORT

#include <stdint.h>

/* Sets up clocks, caches and the serial port. Returns the core's clock in hertz. */
uint32_t board_start(void);

/* Both block until the serial port is ready. */
uint8_t board_receive(void);
void board_send(uint8_t byte);

/* A free-running count of core cycles, or always 0 if there is none. */
uint32_t board_cycles(void);

#endif
