/* The conformance suite for an instruction set that is emulated, where Criterion cannot run. */
#include <stdio.h>

#include "emulated/packets.h"
#include "support/conformance.h"
#include "support/update_trial.h"
#include "support/upkeep_trial.h"

int main(int argc, char **argv) {
    const char *why = "name one instruction set";
    const pl_kernels *kernels = argc == 2 ? pl_kernels_find(argv[1], &why) : NULL;
    if (!kernels) {
        fprintf(stderr, "%s: %s\n", argv[0], why);
        return 1;
    }
    bool passed = kernels_match_scalar(kernels) && packets_match_scalar(kernels) &&
                  rounds_match_definition(argv[1], 30) && updates_match_definition(argv[1], 24) &&
                  digests_match_definition(kernels);
    return passed ? 0 : 1;
}
