/* trainer CHAIN: publishes from memory each 40,000 BF16 weights that it reads, as "embed". */
#include <stdio.h>

#include "pulseloco_sync.h"

enum {
    COUNT = 40000
};

int main(int argc, char **argv) {
    static uint16_t weights[2][COUNT];
    const pulse_tensor snapshot = {"embed", weights[0], COUNT, PULSE_BF16};
    const pulse_tensor next = {"embed", weights[1], COUNT, PULSE_BF16};
    pulse_sync *sync;
    pulse_status status = pulse_sync_create(1, &sync);
    while (argc == 2 && status == PULSE_OK && fread(weights[1], sizeof weights[1], 1, stdin) == 1)
        status =
            pulse_chain_publish(sync, argv[1], &snapshot, &next, 1, PULSE_ANY_STEP, NULL, NULL);
    pulse_sync_destroy(sync);
    return (int)status;
}
