/* Runs the model on each record of standard input. Buffers are exactly sized for ASan. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

int main(void)
{
    int8_t *input = malloc(MODEL_INPUT_SIZE), *output = malloc(MODEL_OUTPUT_SIZE);
    while (fread(input, MODEL_INPUT_SIZE, 1, stdin) == 1) {
        model_run(input, output);
        fwrite(output, MODEL_OUTPUT_SIZE, 1, stdout);
    }
    free(input);
    free(output);
    return 0;
}
