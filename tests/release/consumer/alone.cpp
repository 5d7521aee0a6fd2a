// The headers' initialisers and linkage, from C++.
#include <pulseloco_run.h>
#include <pulseloco_sync.h>
#include <pulseloco_update.h>

#include <cstdio>

int main() {
    pulse_transport transport = PULSE_TRANSPORT_INIT;
    transport.ranks = 1;
    const pulse_config config = PULSE_CONFIG_INIT;
    pulse_stats stats = PULSE_STATS_INIT;
    pulse_comm *comm = nullptr;
    pulse_sync *sync = nullptr;
    pulse_updater *updater = nullptr;
    const pulse_rule rule = PULSE_RULE_INIT;
    pulse_selection selection;
    const pulse_run_config run_config = PULSE_RUN_CONFIG_INIT;
    const pulse_run_model model = PULSE_RUN_MODEL_INIT;
    pulse_run *run = nullptr;
    float values[] = {0, 3, 0};
    const bool works =
        pulse_comm_from_transport(&transport, &config, &comm) == PULSE_OK &&
        pulse_allreduce(values, values, nullptr, nullptr, 3, PULSE_SUM, comm) == PULSE_OK &&
        pulse_comm_get_stats(comm, &stats) == PULSE_OK && pulse_sync_create(1, &sync) == PULSE_OK &&
        pulse_updater_create(1, &updater) == PULSE_OK &&
        pulse_run_join("", "a", &run_config, &model, nullptr, &run) == PULSE_ERROR_ARGUMENT &&
        pulse_select(updater, nullptr, 0, &rule, &selection) == PULSE_OK;
    std::puts(works && stats.entries_sent == 1 ? "summed in C++" : pulse_last_error());
    pulse_updater_destroy(updater);
    pulse_sync_destroy(sync);
    pulse_comm_destroy(comm);
    return works ? 0 : 1;
}
