/* What a warm select and apply of the standard workload cost on a GPU, by the emulator's counts.
 * Apply takes this site's update twice, as in a round of two sites. It prints the counts, and fails
 * if one is over its limit. The argument, if there is one, is the number of elements. */
#include <stdio.h>
#include <stdlib.h>

#include "emulator/emulator.h"
#include "updaters.h"

enum {
    /* Bytes for each element. Select checks 4, reads 12 and writes 8. Apply reads 12 and writes 12.
     */
    TRAFFIC = 24,
    ENTRY_BYTES = 6,
    TABLE_BYTES = 8192,
    MOST_LAUNCHES = 7,
    MOST_WAITS = 4
};

static emulator_counts before;

static void start_counting(bool is_warm) {
    EXPECT_CUDA(cudaStreamSynchronize(own_stream));
    emulator_count_accesses(is_warm);
    before = emulator_count();
}

/* The lower bounds fail a counter that has gone blind. An offload's copies count as traffic too,
 * and it launches a kernel for each piece. */
static void expect_within(const char *call, const twins *both, double needed_on_bus) {
    const emulator_counts now = emulator_count();
    const double count = (double)both->host.buffers.count;
    const double moved = (double)(now.global.traffic_bytes - before.global.traffic_bytes);
    const double on_bus = (double)(now.bus_bytes - before.bus_bytes);
    const size_t launches = now.launches - before.launches;
    const size_t waits = now.host_waits - before.host_waits;
    printf("  %-7s%9zu%7zu%18.2f%15.3f\n", call, launches, waits, moved / count, on_bus / count);
    EXPECT(now.allocations == before.allocations);
    EXPECT(on_bus >= 0.95 * needed_on_bus && on_bus <= 1.02 * needed_on_bus + TABLE_BYTES);
    EXPECT(waits >= 1 && waits <= MOST_WAITS);
    EXPECT(both->pinned || (launches >= 1 && launches <= MOST_LAUNCHES));
    EXPECT(both->pinned || (moved >= 0.95 * TRAFFIC * count && moved <= 1.1 * TRAFFIC * count));
}

static void measure(size_t count, float dither, bool offloads) {
    twins *both = make_twins(count, offloads, NULL);
    const cut_trainer *device = &both->device;
    const double array_bytes = offloads ? (double)count * sizeof(float) : 0;
    pulse_rule rule = PULSE_RULE_INIT;
    rule.dither = dither;
    printf("%s%s\n", dither ? "dither=1" : "the gate", offloads ? ", offloaded" : "");
    for (int is_warm = 0; is_warm < 2; is_warm++) {
        send_twin(both);
        pulse_selection made = {0};
        start_counting(is_warm);
        EXPECT_OK(pulse_select(device->updater, device->shards, CUT_SHARDS, &rule, &made));
        if (is_warm)
            expect_within("select", both, 3 * array_bytes + (double)made.update.size);

        const pulse_update updates[] = {made.update, made.update};
        const pulse_step step = {updates, 2, NULL, 2, 0.7F, 0.9F, 0, 1};
        start_counting(is_warm);
        EXPECT_OK(pulse_apply(device->updater, device->shards, CUT_SHARDS, &step, 1));
        if (is_warm)
            expect_within("apply", both,
                          4 * array_bytes + 2.0 * ENTRY_BYTES * (double)made.entries);
        emulator_count_accesses(false);
    }
    free_twins(both);
}

int main(int argc, char **argv) {
    const size_t count = argc > 1 ? strtoull(argv[1], NULL, 10) : 1 << 19;
    if (count < 1 << 16 || count > 1 << 25) {
        fputs("usage: update_costs [ELEMENTS], from 65536 to 2^25, which is one window\n", stderr);
        return 2;
    }
    if (!emulator_count_accesses(false)) {
        puts("SKIP: only a build with GCC counts accesses");
        return 77;
    }
    take_gpu(0);
    printf("%zu elements\n  call    launches  waits  traffic/element   PCIe/element\n", count);
    measure(count, 0, false);
    measure(count, 1, false);
    measure(count, 1, true);
    leave_gpu();
    return failed_expectations() > 0;
}
