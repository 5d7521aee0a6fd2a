/* Times pulse_select and pulse_apply, or a replay of many rounds, against the fused step, in
 * processor time. */
#ifndef BENCH_HALVES_H
#define BENCH_HALVES_H

#include "contenders.h"

/* Collective. Prints a table of its own if `speaks`. Returns false if validation fails. */
bool time_halves(arena *field, bool speaks);

#endif
