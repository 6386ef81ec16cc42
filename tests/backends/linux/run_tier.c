/* Runs a library's single model on EVENTS int8 rows from stdin, and writes their probabilities. */

#include <stddef.h>
#include <stdint.h>

long read(int descriptor, void *data, size_t size);
long write(int descriptor, const void *data, size_t size);
unsigned long getauxval(unsigned long type);
void _exit(int status);

int tcc_subgraph1_select_isa(int max_isa, unsigned long hwcap);
void tcc_run_tier(const void *batch, size_t start, size_t end);

enum { AT_HWCAP = 16, DOTPROD = 1 };

void _start(void)
{
    static int8_t inputs[EVENTS][INPUT_SIZE];
    static float probabilities[EVENTS][CLASSES];
    const struct {
        void *inputs, *thresholds, *logits, *probabilities, *handoff, *distances;
        size_t event_count, is_quantized;
    } batch = {inputs, NULL, NULL, probabilities, NULL, NULL, EVENTS, 1};

    if (read(0, inputs, sizeof inputs) != sizeof inputs) _exit(1);
    tcc_subgraph1_select_isa(DOTPROD, getauxval(AT_HWCAP));
    tcc_run_tier(&batch, 0, EVENTS);
    _exit(write(1, probabilities, sizeof probabilities) != sizeof probabilities);
}
