/* Trials of what must hold of a run's time, requests and bytes. They print their figures. */
#ifndef PACE_H
#define PACE_H

#include "run/trial.h"

/* The longest run has this many rounds. With 0, it and the largest run are left out. */
void try_paces(size_t rounds);

/* simulation.c: runs a trial, and names it if it fails. */
void try_trial(const trial *plan, void (*examine)(const trial *plan));

#endif
