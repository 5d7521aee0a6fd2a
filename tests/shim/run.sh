#!/usr/bin/env bash
# run.sh LAUNCH PRELOAD PROGRAM: one binary, with and without the shim.
set -euo pipefail
launch=$1 preload=$2 program=$3
# shellcheck source=tests/support/expect.sh
source "$(dirname "$0")/../support/expect.sh"

# shimmed RANKS [VARIABLE=VALUE...] PROGRAM [ARGUMENT...]
shimmed() {
  "$launch" "$1" env LD_PRELOAD="$preload" "${@:2}"
}

expect 0 'without_preload passed' "$launch" 2 "$program" without_preload
for scenario in gate pass_through communicators not_finite errors_return; do
  expect 0 "$scenario passed" shimmed 3 "$program" $scenario
done
expect 0 'gate passed' shimmed 1 "$program" gate
expect 0 'dithered passed' shimmed 3 PULSELOCO_DITHER=0.25 "$program" dithered
expect 0 'starve passed' shimmed 1 PULSELOCO_THREADS=1 "$program" starve
expect 0 'codec fast, algorithm split, mantissa_bits 2' shimmed 2 PULSELOCO_MANTISSA_BITS=2 \
  PULSELOCO_CODEC=fast PULSELOCO_ALGORITHM=split PULSELOCO_THREADS=2 PULSELOCO_LOG=info \
  "$program" gate 2

report=(shimmed 2 PULSELOCO_REPORT=1)
expect 0 'rank 1: calls: 2 gated, 0 lossless, 1 dense for NaN or Inf; density [45]\..*saved' \
  "${report[@]}" "$program" not_finite
expect 0 'calls: 0 gated, 3 lossless' "${report[@]}" PULSELOCO_LOSSLESS=1 "$program" lossless
expect 0 'calls: 0 gated, 2 lossless' "${report[@]}" "$program" lossless
expect 0 '3 calls on bound buffers were dense' "${report[@]}" "$program" communicators
expect 0 'nothing was ever bound' "${report[@]}" "$program" never_bind
expect 0 'refused: residual is NULL' shimmed 2 "$program" pass_through
expect 0 'PULSELOCO_MANTISA_BITS is not a variable' shimmed 1 PULSELOCO_MANTISA_BITS=0 "$program" gate
[[ $(shimmed 1 "$program" gate 2>&1) == 'gate passed' ]] # and otherwise it is silent

expect failure 'theta differs' shimmed 2 "$program" weights_differ
expect failure 'every rank must bind' shimmed 2 PULSELOCO_TIMEOUT_MS=500 "$program" only_one_binds
expect failure 'only some ranks have bound' shimmed 2 PULSELOCO_LOSSLESS=1 "$program" only_one_binds
expect failure 'nobody hung' shimmed 2 PULSELOCO_TIMEOUT_MS=500 "$program" one_is_late
expect failure 'workspace_limit of 100 bytes' shimmed 1 PULSELOCO_WORKSPACE_LIMIT=100 "$program" gate
expect failure 'GATE_SCALE is "2"; it must be unset when PULSELOCO_DITHER' shimmed 1 \
  PULSELOCO_DITHER=1 PULSELOCO_GATE_SCALE=2 "$program" gate
for setting in MANTISSA_BITS=24 GATE_SCALE=1,5 DITHER=3 DITHER=512 DITHER=on CODEC=tiny THREADS=2x \
  LOSSLESS=maybe ISA=z80; do
  expect failure "PULSELOCO_${setting%=*} is \"${setting#*=}\"" shimmed 1 "PULSELOCO_$setting" \
    "$program" gate
done
